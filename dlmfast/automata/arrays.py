"""The arrays of one case of a schema."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from . import json_text
from .dfa import Dfa
from .drafts import TRUE, Schema
from .json_text import Layout, Member
from .logic import Case, NoValue, Violation
from .validity import holds

if TYPE_CHECKING:
    from .schema import Writer

# The listed values of an array with uniqueItems may come in any order if they are no more than this.
ANY_ORDER = 6


def write(writer: Writer, case: Case) -> Dfa:
    least, most = case.sizes("array")
    first = max(map(len, case.each("prefixItems")), default=0)
    for index in range(min(least, first + 1)):
        writer.value(case.of_item(index))
    wanted = [
        (part["contains"], part.get("minContains", 1), part.get("maxContains"))
        for part in case.parts
        if "contains" in part
    ]
    if case.each("uniqueItems") and (first or wanted):
        most = 1 if most is None else min(most, 1)
    elif case.each("uniqueItems"):
        return _set(writer, case.of_item(0), least, most)

    # After prefixItems, others are written only if the schema says what they hold.
    described = wanted or case.each("items") or case.each("unevaluatedItems")
    is_tuple = not described and any("prefixItems" in part and not isinstance(part, Violation) for part in case.parts)
    last = max(first, least)
    if most == last or (is_tuple and (most is None or most > last)):
        is_tuple, most = True, None

    # A state is the number of items, as far as it matters, and how many of them met each `contains`.
    def moves(state: tuple[int, tuple[int, ...]]) -> list[tuple[Member, Any]]:
        index, found = state
        if is_tuple and index == last:
            return []
        ways = []
        for (schema, fewest, limit), count in zip(wanted, found, strict=True):
            counted = [(schema, count + 1)] if count < (fewest if limit is None else limit) else []
            ways.append([(TRUE if limit is None else schema.negated, count), *counted])
        # Of the ways that allow the same items, the last counts the most, so the others are not needed.
        best = {}
        for way in itertools.product(*ways):
            if item := writer.optional([*case.of_item(index), *(schema for schema, _ in way)], nested=True):
                best[item] = tuple(count for _, count in way)
        return [((item,), (min(index + 1, last), counts)) for item, counts in best.items()]

    def may_end(state: tuple[int, tuple[int, ...]]) -> bool:
        return state[0] >= least and all(count >= each[1] for each, count in zip(wanted, state[1], strict=True))

    whole = json_text.bracketed(
        "[]", Layout((0, (0,) * len(wanted)), moves, may_end), writer.depth.states, (least, most)
    )
    if whole.empty:
        raise NoValue("no array was found that meets contains, or uniqueItems beside it or prefixItems", False)
    return whole


def _set(writer: Writer, schemas: list[Schema], least: int, most: int | None) -> Dfa:
    """An automaton cannot remember the items, so each comes from another part of the items' language."""
    case = Case().plus(*schemas)
    listed = [True, False] if case.kinds() == ["boolean"] and not case.each("enum") else case.listed()
    if listed is not None:
        parts = [json_text.values([each]) for each in listed if all(holds(schema, each) for schema in schemas)]
    elif (item := writer.optional(schemas, nested=True)) is None:
        parts = []
    else:
        fits = len(item) <= writer.depth.states // 40 or item.table[0, ord('"')] < 0 or least > 1
        parts = json_text.distinct(item) if fits and most != 1 else [item]
    if len(parts) < least:
        raise NoValue(f"fewer than minItems={least} items were found that uniqueItems can tell apart", False)

    # A state is the parts that are used up, and the number of items, up to the least.
    def moves(state: tuple[frozenset[int], int]) -> Iterator[tuple[Member, Any]]:
        used, count = state
        for index, part in enumerate(parts):
            if index not in used:
                yield (part,), (used | {index} if any_order else up_to[index], min(count + 1, least))

    any_order = listed is not None and len(parts) <= ANY_ORDER
    up_to = [frozenset(range(index + 1)) for index in range(len(parts))]
    sizes = least, None if most is None or most >= len(parts) else most
    return json_text.bracketed(
        "[]", Layout((frozenset(), 0), moves, lambda state: state[1] == least), writer.depth.states, sizes
    )
