"""Regexes that use each kind of node of `re`'s parser, characters that tell them apart, and an automaton's matches."""

import random

from dlmfast.automata import compiler
from dlmfast.automata.automaton import from_bytes

BYTES = [bytes([byte]) for byte in range(256)]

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


class Language:
    """The compiler runs in this process here, which is quicker. test_constraints.py goes through its child process."""

    def __init__(self, kind, value):
        self.dfa, self.warnings = compiler.fit({kind: value}, lambda dfa: dfa)

    def accepts(self, text):
        return self.dfa.accepts(text.encode())

    def samples(self, count):
        """Random walks that choose evenly among next states, so that they reach rare branches, and then go home."""
        lengths, states, _ = from_bytes(self.dfa, BYTES).allowances()[:, ::-1].tolist()
        distance, generator = dict(zip(states, lengths, strict=True)), random.Random(0)
        for _ in range(count):
            state, text, patience = 0, bytearray(), generator.randrange(80)
            while True:
                row = self.dfa.table[state].tolist()
                targets = sorted(set(row) & distance.keys())
                if len(text) >= patience:
                    targets = [target for target in targets if distance[target] < distance[state]]
                if not targets or (self.dfa.final[state] and generator.random() < 0.2):
                    break
                state = generator.choice(targets)
                text.append(generator.choice([byte for byte, target in enumerate(row) if target == state]))
            if self.dfa.accepts(text):  # the walk does not read the counter
                yield text.decode()
