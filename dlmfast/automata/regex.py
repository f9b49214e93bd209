"""Respells a regex of Python's `re` in the dialect that outlines-core compiles, with the same matches.

The two dialects disagree on what `\\w`, `\\s` and a case-insensitive letter match, so every set of characters is
written out as the ranges that `re` itself accepts. A result of None stands for a regex that matches nothing.
"""

from __future__ import annotations

import functools
import json
import math
import re
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from .lengths import REPEATS, narrow, parser, width

CATEGORIES = {"DIGIT": r"\d", "NOT_DIGIT": r"\D", "SPACE": r"\s", "NOT_SPACE": r"\S", "WORD": r"\w", "NOT_WORD": r"\W"}
UNSUPPORTED = {
    "ASSERT": "a lookahead or lookbehind",
    "ASSERT_NOT": "a lookahead or lookbehind",
    "FAILURE": "a lookahead or lookbehind",
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive quantifier",
    "AT": r"a word boundary (\b, \B), or an anchor (^, $) that is not at an end",
}
# The characters that a JSON string holds only as an escape, and that have a short one.
JSON_ESCAPED = '"\\\b\f\n\r\t'


def literal(text: str) -> str:
    if found := re.search(r"[\ud800-\udfff]", text):
        raise ValueError(f"{text!r:.60} is not valid Unicode, at character {found.start() + 1}")
    return "".join(each if each.isascii() and each.isalnum() else _escape(ord(each)) for each in text)


def either(options: Iterable[str | None]) -> str | None:
    possible = [option for option in options if option is not None]
    return f"(?:{'|'.join(possible)})" if possible else None


def whole_text(pattern: str) -> str | None:
    """The texts that `re.fullmatch` accepts."""
    return _Translator(pattern, in_json=False).translate("")


def json_string(pattern: str, least: int = 0, most: float = math.inf) -> str | None:
    """The JSON strings, without their quotes, in whose value `re.search` finds the pattern, as JSON Schema asks.

    Their values have from `least` to `most` characters.
    """
    translator = _Translator(pattern, in_json=True)
    any_length = translator.translate(f"{_characters('.', re.DOTALL, True)}*")
    nodes = list(translator.parsed)
    if least <= width(nodes)[0] and most == math.inf:
        return any_length
    # Text of limited length on both sides of a match would need too many states, so only one side gets any.
    anything = list(parser.parse("(?s:.*)"))
    if not _has_anchor(nodes, "AT_END"):
        nodes = nodes + anything
    elif not _has_anchor(nodes, "AT_BEGINNING"):
        nodes = anything + nodes
    narrowed = narrow(nodes, least, most)
    return None if narrowed is None else translator.sequence(narrowed, translator.parsed.state.flags, "", "")


class _Translator:
    def __init__(self, pattern: str, in_json: bool) -> None:
        self.name, self.in_json = f"{'pattern' if in_json else 'regex'} {pattern!r:.80}", in_json
        try:
            self.parsed = parser.parse(pattern)
        except (re.error, OverflowError, ValueError) as error:
            raise ValueError(f"the {self.name} is invalid: {error}") from error

    def translate(self, padding: str) -> str | None:
        return self.sequence(list(self.parsed), self.parsed.state.flags, padding, padding)

    def sequence(self, nodes: list[Any], flags: int, before: str | None, after: str | None) -> str | None:
        """`before` and `after` are what may stand beside nodes at an end of the pattern, and None elsewhere."""
        while before is not None and nodes and _is_anchor(nodes[0], "AT_BEGINNING"):
            nodes, before = nodes[1:], ""
        while after is not None and nodes and _is_anchor(nodes[-1], "AT_END"):
            nodes, after = nodes[:-1], ""
        if not nodes:
            return before or after or ""
        last = len(nodes) - 1
        parts = [
            self.node(str(kind), value, flags, before if i == 0 else None, after if i == last else None)
            for i, (kind, value) in enumerate(nodes)
        ]
        return None if None in parts else "".join(map(str, parts))

    def node(self, kind: str, value: Any, flags: int, before: str | None, after: str | None) -> str | None:
        if kind == "BRANCH":
            return either(self.sequence(list(branch), flags, before, after) for branch in value[1])
        if kind == "SUBPATTERN":
            _, added, removed, inner = value
            removed |= re.ASCII if added & re.UNICODE else 0
            return self.sequence(list(inner), (flags | added) & ~removed, before, after)
        if kind in UNSUPPORTED:
            raise ValueError(f"the {self.name} has {UNSUPPORTED[kind]}, which is not supported")

        # Whether a repeat is greedy or lazy, its full matches are the same.
        body = self.repeat(flags, *value) if kind in REPEATS else self.one_character(kind, value, flags)
        return None if body is None else f"{before or ''}{body}{after or ''}"

    def repeat(self, flags: int, least: int, most: int, inner: Any) -> str | None:
        body = self.sequence(list(inner), flags, None, None)
        if body is None:
            return None if least else ""
        return f"(?:{body}){{{least},{'' if most == parser.MAXREPEAT else most}}}"

    def one_character(self, kind: str, value: Any, flags: int) -> str | None:
        if kind == "LITERAL" and not flags & re.IGNORECASE:
            return literal(json.dumps(chr(value), ensure_ascii=False)[1:-1] if self.in_json else chr(value))
        if kind == "ANY":
            return _characters(".", flags & re.DOTALL, self.in_json)
        items = {"IN": value, "LITERAL": [(kind, value)], "NOT_LITERAL": [("NEGATE", None), ("LITERAL", value)]}[kind]
        members = "".join(_set_member(str(item), argument) for item, argument in items)
        return _characters(f"[{members}]", flags & (re.IGNORECASE | re.ASCII), self.in_json)


def _is_anchor(node: Any, name: str) -> bool:
    return str(node[0]) == "AT" and str(node[1]) in (name, f"{name}_STRING")


def _has_anchor(nodes: list[Any], name: str) -> bool:
    """Whether the anchor stands anywhere in the nodes, their groups or their alternatives."""
    groups = [value[3] for kind, value in nodes if str(kind) == "SUBPATTERN"]
    groups += [branch for kind, value in nodes if str(kind) == "BRANCH" for branch in value[1]]
    return any(_is_anchor(node, name) for node in nodes) or any(_has_anchor(list(group), name) for group in groups)


def _set_member(kind: str, value: Any) -> str:
    if kind == "NEGATE":
        return "^"
    if kind == "CATEGORY":
        return CATEGORIES[str(value).removeprefix("CATEGORY_")]
    return "-".join(f"\\U{code:08x}" for code in (value if kind == "RANGE" else [value]))


@functools.cache
def _characters(one: str, flags: int, in_json: bool) -> str | None:
    """What `one`, a regex of one character, matches."""
    member = _members(one, flags)
    member[0xD800:0xE000] = False  # surrogates, which UTF-8 cannot hold
    escapes = []
    if in_json:
        # Validators read \d and \w as ASCII (JavaScript's) or as Unicode (Python's). Take what both accept.
        member &= _members(one, flags | re.ASCII)
        escapes = [literal(json.dumps(each)[1:-1]) for each in JSON_ESCAPED if member[ord(each)]]
        member[[*range(0x20), *map(ord, JSON_ESCAPED)]] = False
    bounds = np.flatnonzero(np.diff(member, prepend=False, append=False)).reshape(-1, 2)
    ranges = "".join(f"{_escape(first)}-{_escape(stop - 1)}" for first, stop in bounds.tolist())
    return either([f"[{ranges}]" if ranges else None, *escapes])


def _members(one: str, flags: int) -> np.ndarray:
    member = np.zeros(sys.maxunicode + 1, bool)
    for run in re.finditer(f"{one}+", _all_characters(), flags):
        member[run.start() : run.end()] = True
    return member


@functools.cache
def _all_characters() -> str:
    """Each character stands at the index of its code point."""
    return np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


def _escape(code: int) -> str:
    return f"\\x{{{code:x}}}"
