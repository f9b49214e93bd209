"""How deeply the values of a schema may nest. An automaton cannot count brackets without end."""

from __future__ import annotations

import functools
import itertools
import operator
from collections import Counter
from typing import NamedTuple

from ..utils.limits import MAX_CONSTRAINT_STATES, MAX_NESTING
from . import json_text
from .drafts import ONE_SCHEMA, TRUE, Schema

# More states than this make a step slow, so they are not spent on more than three levels.
MODEST = 15_000
# The states of a usual property beside those of its name, and of a set of strings.
PROPERTY_STATES, SET_STATES = 15, 500


class Depth(NamedTuple):
    free: int  # levels of arrays and objects where any value is allowed
    recursion: int  # levels of a definition inside itself
    states: int = MAX_CONSTRAINT_STATES  # what the automaton may take for that
    nesting: int = MAX_NESTING  # levels of the arrays and objects that the schema describes


# A schema gets the first of these that it fits.
DEPTHS = (
    *(Depth(free, recursion, MODEST) for free, recursion in ((6, 6), (6, 4), (5, 4), (4, 4), (3, 4))),
    *(Depth(free, recursion) for free, recursion in ((3, 3), (2, 3), (2, 2), (1, 2), (1, 1))),
    *(Depth(1, 1, nesting=nesting) for nesting in (7, 6, 5, 4, 3, 2)),
)


def estimate(root: Schema, depth: Depth) -> int:
    """Roughly the states of the schema's automaton, if that is no more than the depth allows. It builds nothing."""
    total, path = 0, Counter[Schema]()

    def visit(schema: Schema, level: int, alone: bool = True, nested: bool = False) -> None:
        """Unless it is `alone`, other schemas describe the same value."""
        nonlocal total
        if total > depth.states or path[schema] >= depth.recursion:
            return
        types, properties = schema.get("type", ()), schema.get("properties", {})
        options = [inner for keyword in ("allOf", "anyOf", "oneOf") for inner in schema.get(keyword, ())]
        inside = [schema[keyword] for keyword in ("items", *ONE_SCHEMA) if keyword in schema]
        inside += [*schema.get("prefixItems", ()), *schema.get("patternProperties", {}).values()]
        total += 1 + _enum_states(schema)
        total += SET_STATES * ("uniqueItems" in schema)
        if alone and not schema:
            total += len(json_text.any_value(depth.free - nested))
        elif alone and not (options or properties or inside):
            inside = [TRUE for kind in ("object", "array") if kind in types]
        path[schema] += 1
        for option in options:
            visit(option, level, alone and not (properties or inside), nested)
        if level < depth.nesting:
            total += sum(len(name) + PROPERTY_STATES for name in properties)
            for inner in properties.values():
                visit(inner, level + 1)
            for inner in inside:
                visit(inner, level + 1, nested=True)
        path[schema] -= 1

    visit(root, 0)
    return total


@functools.cache
def _enum_states(schema: Schema) -> int:
    """Half of a trie's, since values also share their ends."""
    texts = ["", *sorted(map(str, schema.get("enum", ())))]
    shared = (itertools.takewhile(bool, map(operator.eq, one, two)) for one, two in itertools.pairwise(texts))
    return (sum(map(len, texts)) - sum(map(sum, shared))) // 2
