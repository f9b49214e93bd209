"""Regexes that use each kind of node of `re`'s parser, and characters that tell them apart."""

REGEXES = [
    *(
        "",
        "a|ab",
        "a*?b??",
        "^a$|^(b|ab)$",
        r"\Aa+\Z",
        "(?i)k[^i]",
        "(?i:a)b",
        "(?s).",
        ".{1,2}",
        "a{,2}",
        "a{",
        "[]a]#",
    ),
    *(
        r"\w\W?",
        r"\d|\S\s",
        r"(?a)\w(?u:\w)?",
        r"[^\Wa]",
        "(?x) a b # comment",
        "(?P<name>é|日)+",
        r"a[^\s\S]*|b[^\s\S]",
    ),
]
LETTERS = ["a", "b", "A", "k", "\u212a", "\u0131", "é", "\u0301", "日", "٣", "\x1c", " ", "\n", "{", "]", "#", "😀"]


def random_pattern(generator, depth):
    atoms = [generator.choice(["a", "b", "[ab]", "ab"]) for _ in range(generator.randint(1, 3))]
    if depth:
        atoms[0] = "|".join(random_pattern(generator, depth - 1) for _ in range(generator.randint(1, 2)))
    return "".join(f"({atom}){generator.choice(['', '', '*', '+', '?', '{2}', '{1,3}'])}" for atom in atoms)
