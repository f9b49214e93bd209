"""Builds a transducer that splits English text into words as the Penn Treebank does, and writes it as OpenFst text.

    pip install pynini
    python scripts/penn_treebank.py ptb.txt

    "I can't," she said.   ->   `` I ca n't , '' she said .

Words are separated by one space. As in the Treebank, a full stop is a word of its own only at the end of the text.
"""

from __future__ import annotations

import argparse
import string
from collections.abc import Iterable
from pathlib import Path

import pynini
from pynini.lib import byte, pynutil

TEXT = byte.BYTE.star
CLITICS = ["'s", "'m", "'d", "'ll", "'re", "'ve", "n't", "'"]
# Written as one word, and split at the space.
FUSED = ["can not", "d' ye", "gim me", "gon na", "got ta", "lem me", "more 'n", "'t is", "'t was", "wan na"]
BRACKETS = {"(": "-LRB-", ")": "-RRB-", "[": "-LSB-", "]": "-RSB-", "{": "-LCB-", "}": "-RCB-"}
# Typographic quotes, dashes and the ellipsis, by their ASCII spelling.
PLAIN = {'"': "\u201c\u201d", "'": "\u2018\u2019", "--": "\u2013\u2014", "...": "\u2026"}


def any_of(strings: Iterable[str]) -> pynini.Fst:
    return pynini.union(*map(pynini.escape, strings))


def in_any_case(words: list[str]) -> list[str]:
    return sorted({form for word in words for form in (word, word.capitalize(), word.upper())})


def rewrite(change: pynini.Fst, left: pynini.FstLike = "", right: pynini.FstLike = "") -> pynini.Fst:
    return pynini.cdrewrite(change, left, right, TEXT).optimize()


def set_apart(words: pynini.Fst) -> pynini.Fst:
    return pynutil.insert(" ") + words + pynutil.insert(" ")


def build() -> pynini.Fst:
    word_start, word_end = pynini.union("[BOS]", " "), pynini.union("[EOS]", " ")
    not_digit = pynini.difference(byte.BYTE, any_of(string.digits).optimize())
    clitics = any_of(in_any_case(CLITICS))
    split_fused = pynini.string_map((each.replace(" ", ""), each) for each in in_any_case(FUSED))
    plain = pynini.string_map((old, new) for new, olds in PLAIN.items() for old in olds)
    brackets = pynini.string_map((pynini.escape(old), new) for old, new in BRACKETS.items())
    rules = [
        rewrite(pynini.cross(any_of("\t\n\r\f\v"), " ") | plain),
        rewrite(set_apart(any_of(["...", "--"]))),
        rewrite(pynutil.insert(" "), byte.ALNUM, "." + any_of("\"')]} ").star + "[EOS]"),
        rewrite(set_apart(pynini.cross('"', "``")), word_start | any_of("([{<")),
        rewrite(set_apart(pynini.cross('"', "''"))),
        rewrite(set_apart(any_of(";@#$%&?!<>") | brackets)),
        rewrite(set_apart(any_of(",:")), "", not_digit | "[EOS]"),
        rewrite(pynutil.insert(" "), byte.ALNUM, clitics + word_end),
        rewrite(split_fused, word_start, word_end),
        rewrite(pynutil.delete(" "), word_start),
        rewrite(pynutil.delete(" "), "", "[EOS]"),
    ]
    normaliser = rules[0]
    for rule in rules[1:]:
        normaliser = (normaliser @ rule).optimize()
    return normaliser


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="the file to write")
    output, fst = parser.parse_args().output, build()
    output.write_text(fst.print())
    print(f"{output}: {fst.num_states():,} states, {sum(map(fst.num_arcs, fst.states())):,} arcs")
