"""Sets of characters, and the automata of their bytes. A set is an int with one bit for each code point."""

from __future__ import annotations

import functools
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from . import dfa
from .dfa import Dfa

# For each length of UTF-8 above one byte: the bits of its first byte, and its first and last code points.
UTF8_FORMS = {2: (0xC0, 0x80, 0x7FF), 3: (0xE0, 0x800, 0xFFFF), 4: (0xF0, 0x10000, sys.maxunicode)}
# The characters that a JSON string holds only as an escape, and that have a short one.
JSON_ESCAPED = '"\\\b\f\n\r\t'


def span(first: int, last: int) -> int:
    return (1 << last + 1) - (1 << first)


def among(text: str) -> int:
    return sum(1 << ord(character) for character in set(text))


ALL, SURROGATES = span(0, sys.maxunicode), span(0xD800, 0xDFFF)


@functools.cache
def matching(one: str, flags: int = 0) -> int:
    """What `one`, a regex of one character, matches in Python's `re`."""
    member = np.zeros(sys.maxunicode + 1, bool)
    for first, last in runs(re.compile(f"{one}+", flags)):
        member[first : last + 1] = True
    return int.from_bytes(np.packbits(member, bitorder="little").tobytes(), "little")


def runs(repeated: Any) -> Iterator[tuple[int, int]]:
    """The first and last code point of each run of characters that a compiled regex matches."""
    return ((run.start(), run.end() - 1) for run in repeated.finditer(_in_order()))


@functools.cache
def _in_order() -> str:
    """Each character stands at the index of its code point."""
    return np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


@functools.lru_cache(256)
def in_utf8(members: int) -> Dfa:
    """One of these characters."""
    members &= ~SURROGATES

    # After the first byte, a state is the number of bytes to come, and the set of the values that they may spell.
    def moves(state: tuple[int, int] | None) -> Iterator[tuple[int, tuple[int, int]]]:
        if state is None:
            ascii_members = members & span(0, 127)
            yield from ((byte, (0, 1)) for byte in range(128) if ascii_members >> byte & 1)
            for length, (lead, first, last) in UTF8_FORMS.items():
                yield from _split(members & span(first, last), lead, length - 1)
        elif state[0]:
            yield from _split(state[1], 0x80, state[0] - 1)

    return dfa.explore(None, moves, lambda state: state == (0, 1))


def _split(values: int, byte: int, to_come: int) -> Iterator[tuple[int, tuple[int, int]]]:
    width = 64**to_come
    mask = span(0, width - 1)
    while values:
        if values & mask:
            yield byte, (to_come, values & mask)
        values, byte = values >> width, byte + 1


@functools.lru_cache(256)
def in_json(members: int) -> Dfa:
    """One of these characters in a JSON string. Each has one spelling, so that such automata can be subtracted."""
    escapes = [json.dumps(each)[1:-1].encode() for each in JSON_ESCAPED if members & among(each)]
    plain = in_utf8(members & ~(span(0, 0x1F) | among(JSON_ESCAPED)))
    return dfa.minimise(dfa.union([plain, dfa.texts(escapes)])) if escapes else plain


def encode(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{text!r:.60} is not valid Unicode, at character {error.start + 1}") from None
