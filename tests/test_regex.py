"""The translation of regexes, which rests on `re`'s private parser, read back by `re` itself.

This file needs only numpy, so it runs on a Python that torch and outlines-core do not support yet.
"""

import itertools
import json
import math
import random
import re
import sys

import pytest
from regex_support import LETTERS, REGEXES, random_pattern

from dlmfast.automata import regex

TEXTS = ["".join(letters) for length in range(3) for letters in itertools.product(LETTERS, repeat=length)]


def since(version, *values):
    return pytest.param(*values, marks=pytest.mark.skipif(sys.version_info < version, reason="newer syntax"))


def read_back(translated):
    """The translation differs from `re`'s syntax only in its escapes."""
    return re.compile(re.sub(r"\\x\{(\w+)\}", lambda found: f"\\U{found[1]:0>8}", translated))


@pytest.mark.parametrize("pattern", [*REGEXES, since((3, 14), r"a+\z")])
def test_a_translation_matches_what_the_regex_does(pattern):
    translated = read_back(regex.whole_text(pattern))
    assert list(filter(translated.fullmatch, TEXTS)) == list(filter(re.compile(pattern).fullmatch, TEXTS))


@pytest.mark.parametrize("pattern", ["a", "^a|b$", r"^[^a]\n?$", "(?i)^(a|b)+"])
def test_a_json_string_holds_a_match(pattern):
    translated = read_back(regex.json_string(pattern))
    for text in (text for text in TEXTS if "\x1c" not in text and not text.endswith("\n")):
        assert bool(translated.fullmatch(json.dumps(text, ensure_ascii=False)[1:-1])) == bool(re.search(pattern, text))


def test_narrowed_repeats_keep_to_the_pattern_and_the_lengths():
    generator, written = random.Random(1), 0
    texts = ["".join(letters) for length in range(7) for letters in itertools.product("ab", repeat=length)]
    for _ in range(60):
        pattern = f"^{random_pattern(generator, 0)}$"
        least, most = generator.randint(0, 4), generator.choice([4, 5, math.inf])
        if (translated := regex.json_string(pattern, least, most)) is not None:
            allowed = list(filter(read_back(translated).fullmatch, texts))
            assert all(least <= len(text) <= most and re.search(pattern, text) for text in allowed), pattern
            written += bool(allowed)
    assert written > 45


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
