"""A deterministic automaton over classes of tokens, and its construction from one over bytes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..utils.limits import MAX_CONSTRAINT_TRANSITIONS
from .dfa import NO_LIMIT, Dfa, TooLarge, mix


@dataclasses.dataclass(frozen=True, eq=False)
class TokenAutomaton:
    """State 0 is the start. Tokens share a class if they do the same in every state."""

    token_class: np.ndarray  # int32 [tokens]; -1 for a token that no state accepts
    final: np.ndarray  # bool [states]
    # int32 [3, edges]: source, class and target; sorted by source, then by class. With a counter there are three more
    # rows, which are those of `Counter` in ops/paths.py.
    edges: np.ndarray
    special_ids: frozenset[int] = frozenset()  # the special tokens that are read as their spelling

    @property
    def nbytes(self) -> int:
        return self.token_class.nbytes + self.final.nbytes + self.edges.nbytes

    @property
    def counted(self) -> bool:
        return len(self.edges) > 3

    @functools.cached_property
    def first_edge(self) -> np.ndarray:
        return np.searchsorted(self.edges[0], np.arange(len(self.final) + 1)).astype(np.int32)

    def spells(self, text: bytes, ids: Mapping[bytes, int], longest: int) -> bool:
        """Whether some sequence of these tokens, none longer than `longest`, spells the text and is a match."""
        ways, reached = [(0, 1, 0, 0)], {0}  # a place in the text, the next length to try, the state and the count
        while ways:
            at, length, state, count = ways.pop()
            if at == len(text):
                return bool(self.final[state])
            if length < min(longest, len(text) - at):
                ways.append((at, length + 1, state, count))
            if at + length in reached or (token := ids.get(text[at : at + length])) is None:
                continue
            # Every spelling of a text leads to the same state, so one that is refused settles the matter.
            first, stop = self.first_edge[state : state + 2].tolist()
            edge = first + self.edges[1, first:stop].searchsorted(self.token_class[token])
            if edge == stop or self.edges[1, edge] != self.token_class[token]:
                return False
            _, _, target, *counter = self.edges[:, edge].tolist()
            most, added, kept = counter or (0, 0, 0)
            if count > most:
                return False
            reached.add(at + length)
            ways.append((at + length, 1, target, added + kept * count))
        return False

    def allowance_before(self, allowance: np.ndarray, edges: np.ndarray | slice) -> np.ndarray:
        """A state's allowance is the highest count with which it can still finish, or negative if it cannot.

        From each state's, this gives the allowance that each of these edges leaves its source.
        """
        after = allowance[self.edges[2, edges]]
        if not self.counted:
            return after
        most, added, kept = self.edges[3:, edges]
        return np.where(after < added, -1, np.where(kept, np.minimum(most, after - added), most))

    def allowances(self) -> np.ndarray:
        """int [3, rises], by the first row: with so many tokens to spare, this state's allowance rises to this."""
        source, _, target = self.edges[:3]
        order = np.argsort(target)
        entering = np.split(order, np.searchsorted(target[order], np.arange(1, len(self.final))))
        allowance = np.where(self.final, NO_LIMIT, -1)
        risen, rises = np.flatnonzero(self.final), [np.zeros((3, 0), np.int64)]
        while len(risen):
            rises.append(np.stack([np.full(len(risen), len(rises) - 1), risen, allowance[risen]]))
            edges = np.concatenate([entering[state] for state in risen])
            offered = self.allowance_before(allowance, edges)
            better = offered > allowance[source[edges]]
            np.maximum.at(allowance, source[edges[better]], offered[better])
            risen = np.unique(source[edges[better]])
        return np.concatenate(rises, axis=1)

    def without_counter(self) -> TokenAutomaton:
        """Also joins the classes that only the counter told apart. They are found by a 64-bit hash of their edges."""
        source, edge_class, target = self.edges[:3]
        hashes = np.zeros(self.token_class.max() + 1, np.uint64)
        np.add.at(
            hashes,
            edge_class,
            mix((source.astype(np.uint64) << np.uint64(32)) + target.astype(np.uint64) + np.uint64(1)),
        )
        _, kept, joined = np.unique(hashes, return_index=True, return_inverse=True)
        number = np.append(np.argsort(np.argsort(kept))[joined], -1).astype(np.int32)
        edges = np.stack([source, number[edge_class], target])[:, np.isin(edge_class, kept)]
        return dataclasses.replace(self, token_class=number[self.token_class], edges=edges)


class Built(NamedTuple):
    automaton: TokenAutomaton
    warnings: tuple[str, ...]

    @property
    def nbytes(self) -> int:
        return self.automaton.nbytes


def sort_edges(edges: np.ndarray) -> np.ndarray:
    """Sorts by source. The sort is stable, so edges that came in order of class stay so."""
    source = edges[0].astype(np.min_scalar_type(edges[0].max(initial=0)))  # up to 16 bits, numpy sorts by radix
    return np.ascontiguousarray(edges.take(np.argsort(source, kind="stable"), axis=1), np.int32)


def from_bytes(dfa: Dfa, tokens: Sequence[bytes | None]) -> TokenAutomaton:
    """A string of bytes acts as a map from states to states. All tokens are read together, a byte at a time, and the
    maps of their prefixes are few. So the work grows with the distinct maps, not with states times tokens.
    """
    maps = _Maps(dfa)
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
    of_class = [maps.rows[index] for index in used]
    sizes = [rows.shape[1] for rows in of_class]
    if sum(sizes) > MAX_CONSTRAINT_TRANSITIONS:
        raise TooLarge(f"it has {sum(sizes):,} transitions, above the limit of {MAX_CONSTRAINT_TRANSITIONS:,}")
    source, *others = np.concatenate([maps.rows[maps.EMPTY], *of_class], axis=1)
    classes = np.repeat(np.arange(len(used), dtype=np.int32), sizes)
    return TokenAutomaton(token_class, dfa.final, sort_edges(np.stack([source, classes, *others])))


class _Maps:
    """Numbers the distinct maps from states to states. Each is the rows of its edges, without that of the class."""

    EMPTY, IDENTITY = 0, 1

    def __init__(self, dfa: Dfa) -> None:
        self.dfa, self.counted, self.size = dfa, dfa.counted, 0
        columns: dict[bytes, int] = {}
        self.byte_class = np.array(
            [columns.setdefault(column.tobytes(), len(columns)) for column in dfa.table.T.copy()]
        )
        self.columns = [np.frombuffer(column, np.int32) for column in columns]
        self.rows: list[np.ndarray] = []
        self.numbers: dict[bytes, int] = {}
        self.extended: dict[tuple[int, int], int] = {}
        states = np.arange(len(dfa))
        counter = [dfa.limit, np.zeros_like(states), dfa.limit < NO_LIMIT] if self.counted else []
        identity = np.stack([states, states, *counter]).astype(np.int32)
        self.number(identity[:, :0])
        self.number(identity)

    def number(self, rows: np.ndarray) -> int:
        content = rows.tobytes()
        number = self.numbers.setdefault(content, len(self.rows))
        if number == len(self.rows):
            self.rows.append(np.frombuffer(content, np.int32).reshape(rows.shape))
            self.size += rows.shape[1]
            if self.size > 2 * MAX_CONSTRAINT_TRANSITIONS:
                raise TooLarge(f"building it passed the limit of {MAX_CONSTRAINT_TRANSITIONS:,} transitions")
        return number

    def extend(self, index: int, byte_class: int) -> int:
        """The map of a string with one more byte."""
        if (index, byte_class) not in self.extended:
            target = self.columns[byte_class].take(self.rows[index][1])
            (alive,) = (target >= 0).nonzero()
            rows, target = self.rows[index].take(alive, axis=1), target.take(alive)
            if self.counted and len(alive):
                _, reached, most, added, kept = rows
                limit = self.dfa.limit.take(target)
                counting = limit < NO_LIMIT
                added += self.dfa.counts.take(reached)
                added *= counting
                kept &= counting
                np.minimum(most, limit - added, out=most, where=kept > 0)
                if (over := added > limit).any():
                    rows, target = rows[:, ~over], target[~over]
            rows[1] = target
            self.extended[index, byte_class] = self.number(rows)
        return self.extended[index, byte_class]
