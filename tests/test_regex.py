"""The automata of regexes and patterns, which rest on `re`'s private parser, against `re` itself.

This file needs only numpy, so it runs on a Python that torch does not support yet.
"""

import itertools
import json
import random
import re
import sys

import pytest
from regex_support import LETTERS, REGEXES, Language, random_pattern

from dlmfast.automata import regex

TEXTS = ["".join(letters) for length in range(3) for letters in itertools.product(LETTERS, repeat=length)]


def since(version, *values):
    return pytest.param(*values, marks=pytest.mark.skipif(sys.version_info < version, reason="newer syntax"))


def found(pattern, text, surely=True):
    return regex.json_string(pattern, surely).accepts(json.dumps(text, ensure_ascii=False)[1:-1].encode())


@pytest.mark.parametrize("pattern", [*REGEXES, since((3, 14), r"a+\z")])
def test_a_regex_matches_what_re_does(pattern):
    language = Language("regex", pattern)
    assert list(filter(language.accepts, TEXTS)) == list(filter(re.compile(pattern).fullmatch, TEXTS))
    assert all(re.fullmatch(pattern, text) for text in language.samples(30))


PATTERNS = [
    *("a", "^a|b$", r"^[^a]\n?$", "(?i)^(a|b)+", "(^|b)a($|b)", "a?^b", "^a{2,40}$"),
    *(
        "^(?!^[ab]$)a?b?$",
        "(?=.b)a",
        "^(?=.{1,3}$)(?!.*bb)[ab]+",
        "^(a(?!b))?[ab]$",
        "^((?!ab).)*$",
        "^(?:(?!aa)[ab])+$",
    ),
]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_json_string_holds_a_match(pattern):
    for text in ("".join(letters) for length in range(5) for letters in itertools.product('abA"é', repeat=length)):
        assert found(pattern, text) == found(pattern, text, surely=False) == bool(re.search(pattern, text)), text


@pytest.mark.parametrize(
    ("pattern", "everywhere", "somewhere", "nowhere"),
    [
        ("^.$", "a\t😀", "\r\u2028\u2029", "\n"),
        (r"^\S$", "aé", "\ufeff\x85", " \xa0\u3000"),
        (r"^\s$", " \xa0\u3000", "\ufeff\x85", "a"),
        (r"^\w$", "a_1", "é", "-"),
        (r"^[\s\S]$", "\r\ufeff\x85", "", ""),
        ("^a$", "a", ["a\n"], ""),
        (r"^(?<x>[\w-.])[^]$", ["-\n", ".a"], "", [",a"]),
        (r"^(\u{1F600}|\ud83d\ude01|\cJ|[]|[[])$", "😀😁\n[", "", "u"),
    ],
)
def test_patterns_are_read_as_ecma_262_and_python_both_do(pattern, everywhere, somewhere, nowhere):
    for texts, expected in ((everywhere, (True, True)), (somewhere, (False, True)), (nowhere, (False, False))):
        for text in texts:
            assert (found(pattern, text), found(pattern, text, surely=False)) == expected, text


def test_a_pattern_beside_lengths_allows_the_strings_that_meet_both():
    generator = random.Random(0)
    texts = ["".join(letters) for length in range(7) for letters in itertools.product("ab", repeat=length)]
    for _ in range(40):
        pattern = generator.choice(["^{}$", "^{}$", "^{}", "{}$", "{}"]).format(random_pattern(generator, 1))
        least, most = generator.randint(0, 4), generator.choice([4, 5, 500])
        string = {"type": ["string", "null"], "pattern": pattern, "minLength": least, "maxLength": most}
        language = Language("json_schema", string)
        for text in texts:
            assert language.accepts(f'"{text}"') == bool(least <= len(text) <= most and re.search(pattern, text)), (
                string
            )


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("(", "is invalid"),
        ("(?=a)a", "lookahead"),
        ("(?<!a)b", "lookbehind"),
        ("a(?!)", "lookahead"),
        (r"(a)\1", "backreference"),
        ("(a)?(?(1)b|c)", "conditional group"),
        (r"a\B", "word boundary"),
        ("a$b", "anchor"),
        since((3, 11), "(?>a)", "atomic group"),
        since((3, 11), "a*+", "possessive"),
    ],
)
def test_what_an_automaton_cannot_do_is_refused(pattern, cause):
    with pytest.raises(ValueError, match=cause):
        regex.whole_text(pattern)
