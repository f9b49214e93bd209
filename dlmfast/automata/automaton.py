"""A deterministic automaton over classes of tokens, and its construction from one over bytes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

UNREACHABLE = np.iinfo(np.int32).max


@dataclass(frozen=True, eq=False)
class TokenAutomaton:
    """State 0 is the start. Tokens share a class if they lead to the same state from every state."""

    token_class: np.ndarray  # int32 [tokens]; -1 for a token that no state accepts
    final: np.ndarray  # bool [states]
    edges: np.ndarray  # int32 [3, edges]: source, class and target; sorted by source, then by class
    special_ids: frozenset[int] = frozenset()  # the special tokens that are read as their spelling

    @property
    def nbytes(self) -> int:
        return self.token_class.nbytes + self.final.nbytes + self.edges.nbytes

    def distances(self) -> np.ndarray:
        """The fewest tokens from each state to a final one, or UNREACHABLE."""
        source, _, target = self.edges
        order = np.argsort(target)
        entering = np.split(source[order], np.searchsorted(target[order], np.arange(1, len(self.final))))
        distance = np.where(self.final, 0, UNREACHABLE)
        frontier, steps = np.flatnonzero(self.final), 0
        while len(frontier):
            before = np.concatenate([entering[state] for state in frontier])
            frontier, steps = np.unique(before[distance[before] == UNREACHABLE]), steps + 1
            distance[frontier] = steps
        return distance


def too_large(kind: str, cause: str) -> ValueError:
    """`kind` is the argument of `Constraint` that was given."""
    advice = "lower or remove maxLength, maxItems and counted repeats"
    return ValueError(f"the {kind} needs an automaton with too many states: {cause}; {advice}")


def sort_edges(edges: np.ndarray) -> np.ndarray:
    """Sorts by source. The sort is stable, so edges that came in order of class stay so."""
    return np.ascontiguousarray(edges[:, np.argsort(edges[0], kind="stable")], np.int32)


def from_bytes(table: np.ndarray, final: np.ndarray, tokens: Sequence[bytes | None]) -> TokenAutomaton:
    """`table[state, byte]` is the next state, or -1.

    A string of bytes acts as a map from states to states. All tokens are read together, a byte at a time, and the
    maps of their prefixes are few. So the work grows with the distinct maps, not with states times tokens.
    """
    maps = _Maps(table)
    lengths = np.array([len(token or b"") for token in tokens])
    text = maps.byte_class[np.frombuffer(b"".join(filter(None, tokens)), np.uint8)]
    starts = np.cumsum(lengths) - lengths
    token_map = np.where(lengths > 0, maps.IDENTITY, maps.EMPTY)
    reading, depth = np.flatnonzero(lengths), 0
    while len(reading):
        pairs, inverse = np.unique(token_map[reading] * 256 + text[starts[reading] + depth], return_inverse=True)
        token_map[reading] = np.array([maps.extend(*divmod(pair, 256)) for pair in pairs.tolist()])[inverse]
        depth += 1
        reading = reading[(lengths[reading] > depth) & (token_map[reading] != maps.EMPTY)]

    used = np.setdiff1d(token_map, [maps.EMPTY])
    token_class = np.where(token_map == maps.EMPTY, -1, np.searchsorted(used, token_map)).astype(np.int32)
    of_class = [maps.pairs[index] for index in used]
    source, target = np.concatenate([maps.pairs[maps.EMPTY], *of_class], axis=1)
    classes = np.repeat(np.arange(len(used), dtype=np.int32), [pairs.shape[1] for pairs in of_class])
    return TokenAutomaton(token_class, final, sort_edges(np.stack([source, classes, target])))


class _Maps:
    """Numbers the distinct maps from states to states. Each is int32 [2, n]: its sources, and their targets."""

    EMPTY, IDENTITY = 0, 1

    def __init__(self, table: np.ndarray) -> None:
        columns: dict[bytes, int] = {}
        self.byte_class = np.array([columns.setdefault(table[:, byte].tobytes(), len(columns)) for byte in range(256)])
        self.columns = [np.frombuffer(column, table.dtype) for column in columns]
        self.pairs: list[np.ndarray] = []
        self.numbers: dict[bytes, int] = {}
        self.extended: dict[tuple[int, int], int] = {}
        self.number(b"")
        self.number(2 * np.arange(len(table), dtype=np.int32).tobytes())

    def number(self, content: bytes) -> int:
        if content not in self.numbers:
            self.numbers[content] = len(self.pairs)
            self.pairs.append(np.frombuffer(content, np.int32).reshape(2, -1))
        return self.numbers[content]

    def extend(self, index: int, byte_class: int) -> int:
        """The map of a string with one more byte."""
        if (index, byte_class) not in self.extended:
            source, reached = self.pairs[index]
            target = self.columns[byte_class][reached]
            alive = target >= 0
            self.extended[index, byte_class] = self.number(source[alive].tobytes() + target[alive].tobytes())
        return self.extended[index, byte_class]
