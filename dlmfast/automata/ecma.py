"""ECMA-262's regexes, which JSON Schema's patterns are: what they spell, and match, otherwise than Python's."""

from __future__ import annotations

import functools
import re

from . import characters
from .characters import ALL, among, span

_LINE_ENDS = among("\n\r\u2028\u2029")
DOT = ALL & ~_LINE_ENDS
CATEGORIES = {
    "DIGIT": span(0x30, 0x39),
    "WORD": span(0x30, 0x39) | span(0x41, 0x5A) | span(0x61, 0x7A) | among("_"),
    "SPACE": _LINE_ENDS | among("\t\v\f \xa0\u1680\u202f\u205f\u3000\ufeff") | span(0x2000, 0x200A),
}

_PIECE = re.compile(
    r"""\\[pP]\{[\w= -]+\} | \\u\{[0-9a-fA-F]{1,6}\} | \\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}
    | \\c[a-zA-Z] | \\. | \(\?<[\w$]+> | .""",
    re.VERBOSE | re.DOTALL,
)
_SET_ESCAPE = re.compile(r"\\([dDsSwW]|[pP]\{)")
# An empty set, or its negation. If a "]" follows that closes nothing, the author meant the first one as a member.
_EMPTY_SET = re.compile(r"\[(\^?)\](?!(\\.|[^\[\\])*\])")
_OPENING = re.compile(r"\[\^?\]?")


def respell(pattern: str) -> str:
    """The pattern in Python's syntax. What only Python's has, such as `(?i)`, stays as it is."""
    pieces, at, in_set, previous = [], 0, False, ""
    while at < len(pattern):
        found = (not in_set and (_EMPTY_SET.match(pattern, at) or _OPENING.match(pattern, at))) or _PIECE.match(
            pattern, at
        )
        assert found
        piece, at = found[0], found.end()
        if found.re is _EMPTY_SET:
            piece = r"[\s\S]" if found[1] else r"[^\s\S]"
        elif found.re is _OPENING or piece == "]":
            in_set = piece != "]"
        elif piece.startswith("\\"):
            piece = _escape(piece, in_set)
        elif piece.startswith("(?<"):
            piece = piece if in_set else "("
        elif in_set and (
            piece in "[&|~" or (piece == "-" and (_SET_ESCAPE.match(previous) or _SET_ESCAPE.match(pattern, at)))
        ):
            piece = f"\\{piece}"
        pieces.append(piece)
        previous = found[0]
    return "".join(pieces)


def _escape(piece: str, in_set: bool) -> str:
    letter, rest = piece[1:2], piece[2:]
    if letter == "k":
        raise NotImplementedError("a backreference")
    if not rest:
        unknown = letter.isascii() and letter.isalpha() and letter not in "AabBdDfNnrsStUuvwWxZz"
        return letter if unknown else piece.replace("z", "Z")
    if letter in "pP":
        return _property(piece) if in_set else f"[{_property(piece)}]"
    if letter == "c":
        return f"\\x{ord(rest) % 32:02x}"
    if rest.startswith("{"):
        return f"\\U{rest[1:-1]:0>8}"
    return f"\\U{0x10000 + (int(rest[:4], 16) - 0xD800 << 10) + int(rest[6:], 16) - 0xDC00:08x}"


@functools.cache
def _property(escape: str) -> str:
    """A Unicode property's characters, as the inside of a set."""
    import regex

    try:
        repeated = regex.compile(f"{escape}+")
    except regex.error:
        raise ValueError(f"{escape} is no Unicode property") from None
    return "".join(f"\\U{first:08x}-\\U{last:08x}" for first, last in characters.runs(repeated))
