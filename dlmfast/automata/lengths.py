"""Narrows a parsed regex to matches of given lengths, for a JSON string with a pattern and minLength or maxLength.

A regex cannot ask for two things at once, so its repeats are given counts that keep the whole within the lengths. With
one repeat of a fixed length that is exact. Several repeats share the lengths evenly, which leaves out some matches.
"""

from __future__ import annotations

import importlib
import math
import sys
from typing import Any

parser = importlib.import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")

Node = tuple[Any, Any]  # a kind and its value, as the parser of `re` gives them
REPEATS = ("MAX_REPEAT", "MIN_REPEAT")
# How often a group of unlimited length may repeat, once the repeats must share a maximum length.
LONG_GROUP_REPEATS = 3


def width(nodes: list[Node]) -> tuple[int, float]:
    """The fewest and the most characters of a match."""
    widths = [_node_width(str(kind), value) for kind, value in nodes]
    return sum(low for low, _ in widths), sum(high for _, high in widths)


def narrow(nodes: list[Node], least: int, most: float) -> list[Node] | None:
    """Nodes whose matches are matches of `nodes` of `least` to `most` characters. None if none was found."""
    shortest, longest = width(nodes)
    if least <= shortest and longest <= most:
        return nodes
    if max(shortest, least) > min(longest, most):
        return None
    lows, highs = map(list, zip(*(width([node]) for node in nodes), strict=True))
    by_range = sorted(range(len(nodes)), key=lambda i: highs[i] - lows[i])
    for i in reversed(by_range):
        lows[i] = min(highs[i], lows[i] + max(least - sum(lows), 0))
    if most < math.inf:
        spare = most - sum(lows)
        for done, i in enumerate(by_range):
            highs[i] = min(highs[i], lows[i] + spare // (len(nodes) - done))
            spare -= highs[i] - lows[i]
    narrowed: list[Any] = [_narrow_node(*each) for each in zip(nodes, lows, highs, strict=True)]
    return None if None in narrowed else narrowed


def _node_width(kind: str, value: Any) -> tuple[int, float]:
    if kind == "BRANCH":
        lows, highs = zip(*map(width, value[1]), strict=True)
        return min(lows), max(highs)
    if kind == "SUBPATTERN":
        return width(value[3])
    if kind in REPEATS:
        fewest, most, (shortest, longest) = value[0], _count(value[1]), width(value[2])
        return fewest * shortest, most * longest if most and longest else 0
    return (0, 0) if kind == "AT" else (1, 1)


def _narrow_node(node: Node, least: int, most: float) -> Node | None:
    kind, value = str(node[0]), node[1]
    shortest, longest = _node_width(kind, value)
    if least <= shortest and longest <= most:
        return node
    if kind == "BRANCH":
        branches = [each for branch in value[1] if (each := narrow(list(branch), least, most)) is not None]
        return (kind, (None, branches)) if branches else None
    if kind == "SUBPATTERN":
        inner = narrow(list(value[3]), least, most)
        return None if inner is None else (kind, (*value[:3], inner))
    return _narrow_repeat(value[0], _count(value[1]), list(value[2]), least, most)


def _narrow_repeat(fewest: int, times: float, body: list[Node], least: int, most: float) -> Node | None:
    shortest, longest = width(body)
    shortest = max(shortest, 1)
    if most < math.inf:
        fitting = min(LONG_GROUP_REPEATS, most // shortest) if longest == math.inf else most // longest
        times = min(times, max(fitting, fewest, 1))
    share = most // times if most < math.inf else most
    # A body of unlimited length can fill its share, so it needs fewer repeats to reach `least`.
    needed = math.ceil(least / (max(min(share, least), 1) if longest == math.inf else shortest))
    fewest = max(fewest, int(min(needed, times)))
    inner = narrow(body, math.ceil(least / max(fewest, 1)), share)
    if inner is None:
        return None if fewest else ("MAX_REPEAT", (0, 0, body))
    return "MAX_REPEAT", (fewest, parser.MAXREPEAT if times == math.inf else times, inner)


def _count(most: int) -> float:
    return math.inf if most == parser.MAXREPEAT else most
