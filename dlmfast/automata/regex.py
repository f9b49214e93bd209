"""The automaton of a regex of Python's `re`, or of a JSON schema's pattern. Both are read by the parser of `re`."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import itertools
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from . import characters, dfa, ecma
from .characters import ALL, SURROGATES, span
from .dfa import EMPTY_TEXT, NOTHING, Dfa

parser = importlib.import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")

Node = tuple[Any, Any]  # a kind and its value, as the parser gives them
# What may follow a place in a pattern: if that place is the start of the text, and if it is not.
Rest = tuple[Dfa, Dfa]

CATEGORIES = {"DIGIT": r"\d", "NOT_DIGIT": r"\D", "SPACE": r"\s", "NOT_SPACE": r"\S", "WORD": r"\w", "NOT_WORD": r"\W"}
REPEATS = ("MAX_REPEAT", "MIN_REPEAT")  # greedy or lazy, the full matches are the same
ONE_CHARACTER = ("LITERAL", "NOT_LITERAL", "IN", "ANY")
ASSERTIONS = ("AT", "ASSERT", "ASSERT_NOT", "FAILURE")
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
# A repeat that holds a lookahead or an anchor is written out, up to this many times.
MOST_ASSERTING_REPEATS = 8


@functools.cache
def whole_text(pattern: str) -> Dfa:
    """The texts that `re.fullmatch` accepts."""
    try:
        parsed = parser.parse(pattern)
    except (re.error, OverflowError, ValueError) as error:
        raise ValueError(f"the regex {pattern!r:.80} is invalid: {error}") from error
    try:
        return _Python().sequence(list(parsed), parsed.state.flags, first=True, last=True)
    except NotImplementedError as error:
        raise ValueError(f"the regex {pattern!r:.80} has {error}, which is not supported") from None


@functools.cache
def json_string(pattern: str, surely: bool = True) -> Dfa:
    """The JSON strings, without their quotes, in whose value the pattern is found.

    Validators differ: some read `\\d`, `\\w`, `\\s`, `.` and `$` as ECMA-262 does, and some as Python does. These are
    the strings that all accept if `surely`, and else those that any accepts.
    """
    try:
        parsed = parser.parse(ecma.respell(pattern))
        return _Pattern(surely).search(list(parsed), parsed.state.flags)
    except (re.error, OverflowError, ValueError) as error:
        raise ValueError(f"the pattern {pattern!r:.80} is invalid: {getattr(error, 'msg', error)}") from error
    except NotImplementedError as error:
        raise ValueError(f"the pattern {pattern!r:.80} has {error}, which is not supported") from None
    except dfa.TooLarge as error:
        advice = "lower its counted repeats, or anchor it with ^ and $"
        raise ValueError(f"the pattern {pattern!r:.80} needs too many states: {error}; {advice}") from None


def counting(character: Dfa, most: int) -> Dfa:
    """Up to `most` characters, by the automaton's counter."""
    any_number = dfa.minimise(dfa.repeat(character))
    limit = any_number.limit.clip(max=min(most, dfa.NO_LIMIT - 1))
    return dataclasses.replace(any_number, limit=limit, counts=any_number.final)


class _Python:
    """Translates nodes without assertions. `first` and `last` say that they stand at that end of the whole regex."""

    def sequence(self, nodes: list[Node], flags: int, first: bool = False, last: bool = False) -> Dfa:
        while first and nodes and _anchor(nodes[0]) == "BEGINNING":
            nodes = nodes[1:]
        while last and nodes and _anchor(nodes[-1]) == "END":
            nodes = nodes[:-1]
        parts = []
        for literal, group in itertools.groupby(enumerate(nodes), lambda each: _is_literal(each[1], flags)):
            if literal:
                parts.append(self.texts([[node for _, node in group]]))
            else:
                parts += [self.node(node, flags, first and i == 0, last and i == len(nodes) - 1) for i, node in group]
        return parts[0] if len(parts) == 1 else dfa.minimise(dfa.concatenate(*parts))

    def node(self, node: Node, flags: int, first: bool, last: bool) -> Dfa:
        kind, value = str(node[0]), node[1]
        if kind in UNSUPPORTED:
            raise NotImplementedError(UNSUPPORTED[kind])
        if kind == "BRANCH":
            if all(_is_literal(each, flags) for branch in value[1] for each in branch):
                return dfa.minimise(self.texts(value[1]))
            return dfa.minimise(dfa.union(self.sequence(list(branch), flags, first, last) for branch in value[1]))
        if kind == "SUBPATTERN":
            return self.sequence(list(value[3]), _group_flags(value, flags), first, last)
        if kind in REPEATS:
            most = None if value[1] == parser.MAXREPEAT else value[1]
            return dfa.minimise(dfa.repeat(self.sequence(list(value[2]), flags), value[0], most))
        return self.character(node, flags)

    def texts(self, options: list[list[Node]]) -> Dfa:
        return dfa.texts(self.spell("".join(chr(code) for _, code in option)) for option in options)

    def spell(self, text: str) -> bytes:
        return characters.encode(text)

    def character(self, node: Node, flags: int) -> Dfa:
        return characters.in_utf8(_members(node, flags, in_ecma=False))


class _Pattern(_Python):
    """Adds anchors anywhere and lookahead. These depend on all that follows them, so it works from the right."""

    def __init__(self, surely: bool) -> None:
        self.surely, self.any_character = surely, characters.in_json(ALL)
        self.anything = _anything()

    def spell(self, text: str) -> bytes:
        return json.dumps(text, ensure_ascii=False)[1:-1].encode(errors="backslashreplace")

    def character(self, node: Node, flags: int) -> Dfa:
        python, ecma_262 = (_members(node, flags, in_ecma) for in_ecma in (False, True))
        if self.surely:
            return characters.in_json(python & ecma_262)
        # Unicode's letters would take hundreds of states, and all that is not ASCII takes eight.
        return characters.in_json(
            python | ecma_262 | (span(0x80, sys.maxunicode) if (python ^ ecma_262).bit_count() > 99 else 0)
        )

    def search(self, nodes: list[Node], flags: int) -> Dfa:
        if self.surely and list(map(_anchor, nodes)) == ["BEGINNING", None, "END"] and str(nodes[1][0]) in REPEATS:
            least, most, body = nodes[1][1]
            if len(body) == 1 and str(body[0][0]) in ONE_CHARACTER and most != parser.MAXREPEAT:
                character = self.character(body[0], flags)
                return dfa.intersect(dfa.repeat(character, least), counting(character, most))
        at_start, later = self.before(nodes, flags, (self.anything, self.anything))
        return dfa.minimise(dfa.union([at_start, dfa.concatenate(self.any_character, self.anything, later)]))

    def before(self, nodes: list[Node], flags: int, rest: Rest) -> Rest:
        for asserts, group in itertools.groupby(reversed(nodes), _asserts):
            if asserts:
                for node in group:
                    rest = self.asserting(node, flags, rest)
                continue
            part, (at_start, later) = self.sequence(list(group)[::-1], flags), rest
            joined = dfa.minimise(dfa.concatenate(part, later))
            if at_start is later or not part.final[0]:
                rest = joined, joined
            else:
                rest = dfa.union([at_start, dfa.concatenate(dfa.subtract(part, EMPTY_TEXT), later)]), joined
        return rest

    def asserting(self, node: Node, flags: int, rest: Rest) -> Rest:
        kind, value = str(node[0]), node[1]
        if kind == "FAILURE":
            return NOTHING, NOTHING
        if kind == "SUBPATTERN":
            return self.before(list(value[3]), _group_flags(value, flags), rest)
        if kind == "BRANCH":
            return _either([self.before(list(branch), flags, rest) for branch in value[1]])
        if kind in REPEATS:
            return self.repeated(value[0], value[1], value[2], flags, rest)
        if kind == "AT":
            if _anchor(node) is None or (flags & re.MULTILINE and not self.surely):
                raise NotImplementedError(r"a word boundary (\b, \B), or an anchor under (?m)")
            if _anchor(node) == "BEGINNING":
                return rest[0], NOTHING
            ends = EMPTY_TEXT if self.surely else dfa.texts([b"", rb"\n"])
            return _each(dfa.intersect, rest, (ends, ends))
        if kind not in ASSERTIONS or value[0] < 0:
            raise NotImplementedError("a lookbehind" if kind in ASSERTIONS else UNSUPPORTED[kind])
        reader = self if kind == "ASSERT" else _Pattern(not self.surely)
        ahead = reader.before(list(value[1]), flags, (self.anything, self.anything))
        return _each(dfa.intersect if kind == "ASSERT" else dfa.subtract, rest, ahead)

    def repeated(self, least: int, most: int, body: Any, flags: int, rest: Rest) -> Rest:
        if most <= MOST_ASSERTING_REPEATS:
            counted = [rest]
            for _ in range(most):
                counted.append(self.before(list(body), flags, counted[-1]))
            return _either(counted[least:])
        while len(body) == 1 and str(body[0][0]) == "SUBPATTERN":
            body, flags = body[0][1][3], _group_flags(body[0][1], flags)
        kinds = [str(kind) for kind, _ in body]
        if len(kinds) != 2 or kinds[0] != "ASSERT_NOT" or kinds[1] not in ONE_CHARACTER or body[0][1][0] < 0:
            raise NotImplementedError("a lookahead or an anchor inside a repeat")
        # The idiom ((?!word).)*. A text is taken out if the word starts within any run that the rest can follow.
        character = self.character(body[1], flags)
        word = _Pattern(not self.surely).before(list(body[0][1][1]), flags, (self.anything, self.anything))
        ends_the_text = dfa.subtract(rest[0], dfa.texts([b"", rb"\n"])).empty
        if word[0] is not word[1] or rest[0] is not rest[1] or not ends_the_text:
            raise NotImplementedError("a lookahead inside a repeat that does not end the pattern")
        run = dfa.repeat(character, least, None if most == parser.MAXREPEAT else most)
        spoilt = dfa.concatenate(self.anything, dfa.subtract(word[0], rest[0]))
        clean = dfa.subtract(dfa.concatenate(run, rest[0]), spoilt)
        return clean, clean


@functools.cache
def _anything() -> Dfa:
    return dfa.minimise(dfa.repeat(characters.in_json(ALL)))


def _each(operation: Any, one: Rest, two: Rest) -> Rest:
    at_start = dfa.minimise(operation(one[0], two[0]))
    return at_start, at_start if one[0] is one[1] and two[0] is two[1] else dfa.minimise(operation(one[1], two[1]))


def _either(options: list[Rest]) -> Rest:
    return functools.reduce(functools.partial(_each, lambda *pair: dfa.union(pair)), options)


def _asserts(node: Node) -> bool:
    return str(node[0]) in ASSERTIONS or any(map(_asserts, _inside(node)))


def _inside(node: Node) -> Iterator[Node]:
    kind, value = str(node[0]), node[1]
    groups = value[1] if kind == "BRANCH" else [value[-1]] if kind in ("SUBPATTERN", *REPEATS) else []
    return itertools.chain.from_iterable(groups)


def _anchor(node: Node) -> str | None:
    name = str(node[1]).removeprefix("AT_").removesuffix("_STRING") if str(node[0]) == "AT" else None
    return name if name in ("BEGINNING", "END") else None


def _is_literal(node: Node, flags: int) -> bool:
    return str(node[0]) == "LITERAL" and not flags & re.IGNORECASE and not 0xD800 <= node[1] <= 0xDFFF


def _group_flags(group: Any, flags: int) -> int:
    _, added, removed, _ = group
    return (flags | added) & ~(removed | (re.ASCII if added & re.UNICODE else 0))


def _members(node: Node, flags: int, in_ecma: bool) -> int:
    """The set of characters that a node of one character matches."""
    kind, value = str(node[0]), node[1]
    if kind == "ANY":
        return ALL if flags & re.DOTALL else ecma.DOT if in_ecma else ALL & ~characters.among("\n")
    given = {"IN": value, "LITERAL": [(kind, value)], "NOT_LITERAL": [("NEGATE", None), ("LITERAL", value)]}[kind]
    items = [(str(item), argument) for item, argument in given]
    if flags & re.IGNORECASE and not in_ecma:
        return characters.matching(f"[{''.join(itertools.starmap(_spelling, items))}]", flags & (re.I | re.ASCII))
    members = 0
    for item, argument in items:
        if item == "CATEGORY" and in_ecma:
            name = str(argument).removeprefix("CATEGORY_")
            members |= ecma.CATEGORIES[name] if name in ecma.CATEGORIES else ALL & ~ecma.CATEGORIES[name[4:]]
        elif item == "CATEGORY":
            members |= characters.matching(_spelling(item, argument), flags & re.ASCII)
        elif item != "NEGATE":
            members |= span(*argument) if item == "RANGE" else 1 << argument
    if flags & re.IGNORECASE:
        members |= (members & span(0x41, 0x5A)) << 32 | (members & span(0x61, 0x7A)) >> 32
    return (ALL & ~members if items[0][0] == "NEGATE" else members) & ~SURROGATES


def _spelling(kind: str, value: Any) -> str:
    if kind == "NEGATE":
        return "^"
    if kind == "CATEGORY":
        return CATEGORIES[str(value).removeprefix("CATEGORY_")]
    return "-".join(f"\\U{code:08x}" for code in (value if kind == "RANGE" else [value]))
