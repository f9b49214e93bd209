"""Sums and maxima over the paths through an automaton: the definition that csrc/constraint_paths.cpp is tested against.

A path leaves the state `start`, takes one edge for each position, and ends in a state that `finishing` flags.
`weights` [positions, classes] holds the log-weight of each class at each position.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np


class Graph(NamedTuple):
    """The edges of state s are those from `first_edge[s]` up to `first_edge[s + 1]`, by ascending class. All int32."""

    first_edge: np.ndarray
    edge_class: np.ndarray
    target: np.ndarray

    @property
    def source(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.first_edge) - 1), np.diff(self.first_edge))


class Counter(NamedTuple):
    """For each edge, in int32: the highest count that may take it. After it, the count is `added + kept * count`."""

    most: np.ndarray
    added: np.ndarray
    kept: np.ndarray  # 0 or 1


def walk(graph: Graph, classes: np.ndarray) -> int:
    """The state that these classes lead to from state 0, or -1."""
    state = 0
    for each in classes:
        edges = slice(graph.first_edge[state], graph.first_edge[state + 1])
        targets = graph.target[edges][graph.edge_class[edges] == each]
        if not len(targets):
            return -1
        state = int(targets[0])
    return state


def walk_counting(graph: Graph, counter: Counter, classes: np.ndarray) -> tuple[int, int]:
    """The state and the count that these classes lead to from state 0 and a count of 0, or -1 and 0."""
    state = count = 0
    for each in classes:
        first, stop = graph.first_edge[state : state + 2]
        edges = first + np.flatnonzero(graph.edge_class[first:stop] == each)
        if not len(edges) or count > counter.most[edges[0]]:
            return -1, 0
        state, count = int(graph.target[edges[0]]), int(counter.added[edges[0]] + counter.kept[edges[0]] * count)
    return state, count


def best_counting_path(
    graph: Graph, counter: Counter, start: int, count: int, allowance: np.ndarray, weights: np.ndarray, width: int
) -> np.ndarray | None:
    """The heaviest path that obeys the counter, and ends with at most its last state's `allowance`.

    A path to a state is dropped if another is as heavy and has counted no more. If over `width` are left, they are
    thinned evenly. That can lose the heaviest path, but the lowest count stays, so a path is found if there is one.
    """
    fronts: dict[int, list[tuple[int, float, tuple[int, ...]]]] = {start: [(count, 0.0, ())]}
    for row in weights.tolist():
        offers: dict[int, list[tuple[int, float, tuple[int, ...]]]] = {}
        for state in sorted(fronts):
            edges = slice(*graph.first_edge[state : state + 2])
            for each, target, most, added, kept in zip(
                *(array[edges].tolist() for array in (*graph[1:], *counter)), strict=True
            ):
                offers.setdefault(target, []).extend(
                    (added + kept * count, weight + row[each], (*path, each))
                    for count, weight, path in fronts[state]
                    if count <= most
                )
        fronts = {}
        for state, offered in offers.items():
            front = fronts[state] = []
            for offer in sorted(offered, key=lambda offer: (offer[0], -offer[1])):
                if offer[1] > (front[-1][1] if front else -math.inf):
                    front.append(offer)
            if len(front) > width:
                front[:] = [front[i * (len(front) - 1) // (width - 1)] for i in range(width)]
    ends = [offer for state in sorted(fronts) for offer in fronts[state] if offer[0] <= allowance[state]]
    return np.array(max(ends, key=lambda offer: offer[1])[2], np.int32) if ends else None


def best_path(graph: Graph, start: int, finishing: np.ndarray, weights: np.ndarray) -> np.ndarray | None:
    """The classes of the heaviest path (Viterbi); None if every path weighs 0. Among equals, the first edge wins."""
    forward, source = _forward(graph, start, weights, np.maximum), graph.source
    path, ending = np.zeros(len(weights), np.int32), finishing[graph.target]
    for i in reversed(range(len(weights))):
        terms = np.where(ending, forward[i, source] + weights[i, graph.edge_class], -math.inf)
        if terms.max(initial=-math.inf) == -math.inf:
            return None
        edge = terms.argmax()
        path[i], ending = graph.edge_class[edge], graph.target == source[edge]
    return path


def draw_path(
    graph: Graph, start: int, finishing: np.ndarray, weights: np.ndarray, uniform: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Draws a path in proportion to its weight (forward filter, backward sample), with one number for each position.

    Also returns where each number fell within the chosen edge's share. That is uniform again, and free for reuse.
    """
    forward, source = _forward(graph, start, weights, np.logaddexp), graph.source
    path, left, ending = np.zeros(len(weights), np.int32), np.zeros(len(weights)), finishing[graph.target]
    for i in reversed(range(len(weights))):
        terms = np.where(ending, forward[i, source] + weights[i, graph.edge_class], -math.inf)
        if terms.max(initial=-math.inf) == -math.inf:
            return None
        shares = np.exp(terms - terms.max())
        running = np.cumsum(shares)
        point = uniform[i] * running[-1]
        edge = np.searchsorted(running, point, side="right")
        left[i] = np.clip(1 - (running[edge] - point) / shares[edge], 0, np.nextafter(1, 0))
        path[i], ending = graph.edge_class[edge], graph.target == source[edge]
    return path, left


def class_odds(graph: Graph, start: int, finishing: np.ndarray, weights: np.ndarray, path: np.ndarray) -> np.ndarray:
    """At each position, the log-odds of all paths with `path`'s class there against the others (forward-backward)."""
    forward, source = _forward(graph, start, weights, np.logaddexp), graph.source
    backward, odds = np.where(finishing, 0, -math.inf), np.zeros(len(weights))
    for i in reversed(range(len(weights))):
        onward = weights[i, graph.edge_class] + backward[graph.target]
        terms, own = forward[i, source] + onward, graph.edge_class == path[i]
        odds[i] = np.logaddexp.reduce(terms[own]) - np.logaddexp.reduce(terms[~own])
        backward = np.full(len(finishing), -math.inf)
        np.logaddexp.at(backward, source, onward)
    return odds


def _forward(graph: Graph, start: int, weights: np.ndarray, combine: np.ufunc) -> np.ndarray:
    """[i, s]: the log-weights of the paths that reach state s after i positions, combined."""
    forward, source = np.full((len(weights) + 1, len(graph.first_edge) - 1), -math.inf), graph.source
    forward[0, start] = 0
    for i, row in enumerate(weights):
        combine.at(forward[i + 1], graph.target, forward[i, source] + row[graph.edge_class])
    return forward
