"""The objects of one case of a schema: the named properties in order, and then any others."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from . import dfa, json_text, regex
from .dfa import Dfa
from .drafts import FALSE, Schema
from .json_text import Layout, Member
from .logic import Case, Goal, NoValue, essence
from .validity import holds

if TYPE_CHECKING:
    from .schema import Writer

STRING = Schema(type=["string"])


def write(writer: Writer, case: Case) -> Dfa | Layout:
    """A layout where that is enough, since layouts are quicker to unite."""
    required, (least, most) = case.required(), case.sizes("object")
    slots: list[tuple[Member, bool]] = []
    for name in case.names():
        try:
            if not all(holds(schema, name) for schema in case.each("propertyNames")):
                raise NoValue("propertyNames rules it out", certain=False)
            slots.append(
                (json_text.member(json_text.values([name]), writer.value(case.of_property(name))), name in required)
            )
        except NoValue as error:
            if name in required:
                raise NoValue(f"required property {name!r:.60}: {error}", error.certain) from None
    others = list(_others(writer, case))
    # Other names may repeat, so only the first counts towards minProperties. If that is not enough, they must differ.
    must_differ = least > len(slots) + 1
    for names, colon, value in others if must_differ else ():
        listed = Case().plus(*case.each("propertyNames")).listed()
        parts = (
            json_text.distinct(names)
            if listed is None
            else [json_text.values([each]) for each in listed if names.accepts(json_text.spell(each))]
        )
        slots += [((part, colon, value), False) for part in parts]
    if most is not None and most >= len(slots) and not others:
        most = None
    next_required = [len(slots)] * (len(slots) + 2)
    for index in reversed(range(len(slots))):
        next_required[index] = index if slots[index][1] else next_required[index + 1]

    # A state is the next slot, or one past the end after another name, and the count so far, up to the least.
    def moves(state: tuple[int, int]) -> Iterator[tuple[Member, tuple[int, int]]]:
        index, count = state
        for slot in range(index, min(next_required[index] + 1, len(slots))):
            yield slots[slot][0], (slot + 1, min(count + 1, least))
        if next_required[index] == len(slots) and count + (not must_differ) >= least:
            yield from ((other, (len(slots) + 1, least)) for other in others)

    def may_end(state: tuple[int, int]) -> bool:
        return next_required[state[0]] == len(slots) and state[1] == least

    layout = Layout((0, 0), moves, may_end)
    if least <= len(slots) + (bool(others) and not must_differ):
        if most is None:
            return layout
        whole = json_text.bracketed("{}", layout, writer.depth.states, (max(least, len(required)), most))
        if not whole.empty:
            return whole
    raise NoValue("no object was found within minProperties and maxProperties", certain=False)


def _others(writer: Writer, case: Case) -> Iterator[Member]:
    """Those that are not named, split by the patterns that their names match."""
    patterns = list(dict.fromkeys(itertools.chain(*case.each("patternProperties"))))
    if not patterns and (not case.takes_other_names() or FALSE in case.each("additionalProperties")):
        return
    if (names := writer.optional([STRING, *case.each("propertyNames")])) is None:
        return

    def applied(part: Schema, matched: frozenset[str]) -> list[Schema]:
        found = [inner for pattern, inner in part.get("patternProperties", {}).items() if pattern in matched]
        return found or ([part["additionalProperties"]] if "additionalProperties" in part else [])

    by_goal: dict[Goal, list[Dfa]] = {}
    for group, matched in _groups(names, tuple(case.names()), tuple(patterns)):
        schemas = [inner for part in case.parts for inner in applied(part, matched)]
        for rest, evaluating in case.unevaluated("unevaluatedProperties"):
            schemas += [] if any(applied(part, matched) for part in evaluating) else [rest]
        if matched or case.takes_other_names():
            by_goal.setdefault(essence(schemas), []).append(group)
    for goal, alike in by_goal.items():
        if value := writer.optional(goal, nested=True):
            yield json_text.member(_union(*alike), value)


@functools.cache
def _groups(allowed: Dfa, named: tuple[str, ...], patterns: tuple[str, ...]) -> list[tuple[Dfa, frozenset[str]]]:
    """The allowed names without the named ones, by the patterns that they match."""
    if named or patterns:
        allowed = dfa.subtract(dfa.intersect(allowed, json_text.plain_strings()), json_text.values(named))
    groups = [] if allowed.empty else [(allowed, frozenset[str]())]
    for pattern in patterns:
        surely, possibly = (json_text.quoted((regex.json_string(pattern, each),)) for each in (True, False))
        matching = [(dfa.intersect(names, surely), matched | {pattern}) for names, matched in groups]
        groups = matching + [(dfa.subtract(names, possibly), matched) for names, matched in groups]
        groups = [(dfa.minimise(names), matched) for names, matched in groups if not names.empty]
    return groups


@functools.cache
def _union(*options: Dfa) -> Dfa:
    """The same object each time, so that cases can share the member."""
    return dfa.union(options)
