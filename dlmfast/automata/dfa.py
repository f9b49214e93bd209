"""Deterministic automata over bytes, and the operations that combine them.

An automaton may have one counter, so that a bound such as maxLength takes no states. A byte that leads to a state
without a `limit` clears the counter. Any other byte adds 1 if it leaves a state that `counts`, and may not take the
counter above the limit of the state that it enters. Where automata overlap, every count and the lowest limit apply.
That can lose matches, but never adds one.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from ..utils.limits import MAX_CONSTRAINT_STATES

NO_LIMIT = 1 << 30
# An automaton under construction may have this many times the states that it may keep.
SLACK = 3
# Minimising is given up after this many visits to transitions, since the automaton is right without it.
MINIMISING_WORK = 30_000_000


class TooLarge(Exception):
    """Its message is the cause."""

    @classmethod
    def states(cls) -> TooLarge:
        return cls(f"building it passed the limit of {MAX_CONSTRAINT_STATES:,} states")


@dataclasses.dataclass(frozen=True, eq=False)
class Dfa:
    """State 0 is the start. Every other state lies on a way from it to a final state."""

    table: np.ndarray  # int32 [states, 256]: the next state, or -1
    final: np.ndarray  # bool [states]
    limit: np.ndarray  # int32 [states]
    counts: np.ndarray  # bool [states]

    @classmethod
    def of(cls, table: np.ndarray, final: Any) -> Dfa:
        return cls(table, np.asarray(final, bool), np.full(len(table), NO_LIMIT, np.int32), np.zeros(len(table), bool))

    def __len__(self) -> int:
        return len(self.final)

    @property
    def empty(self) -> bool:
        return not self.final.any()

    @property
    def counted(self) -> bool:
        return bool(self.limit.min() < NO_LIMIT)

    def accepts(self, text: bytes) -> bool:
        state = count = 0
        for byte in text:
            count, state = count + self.counts.item(state), self.table.item(state, byte)
            if self.limit[state] == NO_LIMIT:
                count = 0
            if state < 0 or count > self.limit[state]:
                return False
        return bool(self.final[state])


def explore(start: Hashable, moves: Callable[[Any], Iterable[tuple[int, Any]]], final: Callable[[Any], bool]) -> Dfa:
    """The automaton whose states are any values. `moves` gives a state's pairs of a byte and the next state."""
    states, number, edges = [start], {start: 0}, []
    for source, state in enumerate(states):  # the list grows as states are found
        for byte, target in moves(state):
            if target not in number:
                number[target] = len(states)
                states.append(target)
            edges.append((source, byte, number[target]))
        if len(states) > SLACK * MAX_CONSTRAINT_STATES:
            raise TooLarge.states()
    table = np.full((len(states), 256), -1, np.int32)
    sources, columns, targets = np.array(edges, np.int32).reshape(-1, 3).T
    table[sources, columns] = targets
    return trim(Dfa.of(table, [final(state) for state in states]))


def texts(options: Iterable[bytes]) -> Dfa:
    """A trie."""
    children: dict[tuple[int, int], int] = {}
    ends = []
    for text in options:
        state = 0
        for byte in text:
            state = children.setdefault((state, byte), len(children) + 1)
        ends.append(state)
        if len(children) > SLACK * MAX_CONSTRAINT_STATES:
            raise TooLarge.states()
    table, final = np.full((len(children) + 1, 256), -1, np.int32), np.zeros(len(children) + 1, bool)
    sources, columns = np.array(list(children), np.int32).reshape(-1, 2).T
    table[sources, columns], final[ends] = np.arange(1, len(table)), True
    return Dfa.of(table, final)


NOTHING, EMPTY_TEXT = texts([]), texts([b""])


class Nfa:
    """Copies of automata, joined by links that read nothing. Only states that a link touches take work in Python.

    A place is a copy's state, or a junction, which is negative. A match ends at the junction `END`.
    """

    END = -2

    def __init__(self, most: int = MAX_CONSTRAINT_STATES) -> None:
        self.most, self.size = most, 0
        self.pieces: list[Dfa] = []
        self.links: dict[int, list[int]] = {self.END: []}
        self._junctions = itertools.count(self.END - 1, -1)

    def junction(self, *onward: int) -> int:
        place = next(self._junctions)
        self.links[place] = list(onward)
        return place

    def add(self, pieces: Sequence[Dfa], then: int) -> int:
        """The place from which these automata, one after another, lead to the place `then`."""
        for piece in reversed(pieces):
            for state in np.flatnonzero(piece.final).tolist():
                self.links[self.size + state] = [then]
            then, self.size = self.size, self.size + len(piece)
            self.pieces.append(piece)
            if self.size > SLACK * self.most:
                raise TooLarge.states()
        return then

    def determinise(self, start: int) -> Dfa:
        """The subset construction. A subset of one state keeps that state's number and row."""
        pieces = [*self.pieces, NOTHING]
        sizes = [len(piece) for piece in pieces]
        table, limit, counts = (
            np.concatenate([getattr(piece, name) for piece in pieces]) for name in ("table", "limit", "counts")
        )
        np.add(table, np.repeat(np.cumsum([0, *sizes[:-1]], dtype=np.int32), sizes)[:, None], table, where=table >= 0)
        matters = ((table.max(axis=1) >= 0) | (limit < NO_LIMIT) | counts).tolist()
        closures = {place: self._closure(place, matters) for place in self.links if place >= 0 or place == start}
        subsets: list[frozenset[int]] = []
        numbers: dict[frozenset[int], int] = {frozenset(): -1}

        def number(places: Iterable[int]) -> int:
            subset = frozenset().union(*(closures.get(place, (place,)) for place in places if place != -1))
            if len(subset) == 1 and min(subset) not in self.links:
                return min(subset)
            if subset not in numbers:
                numbers[subset] = len(table) + len(subsets)
                subsets.append(subset)
            return numbers[subset]

        renamed = np.append(np.arange(len(table), dtype=np.int32), np.int32(-1))
        for place in closures:
            if place >= 0:
                renamed[place] = number([place])
        first, rows = number([start]), []
        known: dict[tuple[int, ...], int] = {}
        limits, counting = limit.tolist(), counts.tolist()
        for subset in subsets:  # the list grows as subsets are found
            states = [state for state in subset if state >= 0] or [len(table) - 1]
            rows.append(_merge(table[states], number, known))
            limits.append(min(map(limits.__getitem__, states)))
            counting.append(any(map(counting.__getitem__, states)))
            if len(subsets) > self.most * 1.2:
                raise TooLarge.states()
        final = np.array([False] * len(table) + [self.END in subset for subset in subsets])
        table = np.concatenate([renamed[table], np.array(rows, np.int32).reshape(-1, 256)])
        return NOTHING if first < 0 else trim(Dfa(table, final, np.array(limits, np.int32), np.array(counting)), first)

    def _closure(self, place: int, matters: list[bool]) -> frozenset[int]:
        seen, pending = {place}, [place]
        while pending:
            onward = [each for each in self.links.get(pending.pop(), ()) if each not in seen]
            seen.update(onward)
            pending += onward
        return frozenset(each for each in seen if each == self.END or (each >= 0 and matters[each]))


def _merge(rows: np.ndarray, number: Callable[[Any], int], known: dict[tuple[int, ...], int]) -> np.ndarray:
    """One row, with the `number` of each column of `rows`. Neighbouring columns are mostly equal."""
    differs = np.ones(256, bool)
    np.logical_or.reduce(rows[:, 1:] != rows[:, :-1], out=differs[1:])
    targets = [-1]
    for column in map(tuple, rows.T[differs].tolist()):
        if column not in known:
            known[column] = number(column)
        targets.append(known[column])
    return np.array(targets, np.int32)[differs.cumsum()]


def concatenate(*parts: Dfa) -> Dfa:
    nfa = Nfa()
    return parts[0] if len(parts) == 1 else nfa.determinise(nfa.add(parts, nfa.END))


def union(options: Iterable[Dfa], most: int = MAX_CONSTRAINT_STATES) -> Dfa:
    nfa, possible = Nfa(most), [option for option in dict.fromkeys(options) if not option.empty]
    if len(possible) == 1:
        return possible[0]
    return nfa.determinise(nfa.junction(*(nfa.add([option], nfa.END) for option in possible)))


def repeat(body: Dfa, least: int = 0, most: int | None = None) -> Dfa:
    nfa = Nfa()
    place = nfa.junction(nfa.END)
    if most is None:
        nfa.links[place].append(nfa.add([body], place))
    for _ in range(least, most or 0):
        place = nfa.junction(nfa.END, nfa.add([body], place))
    for _ in range(least):
        place = nfa.add([body], place)
    return nfa.determinise(place)


def intersect(one: Dfa, two: Dfa) -> Dfa:
    return _product(one, two, subtracting=False)


def subtract(one: Dfa, two: Dfa) -> Dfa:
    """The counter of `two` is not read, so all that `two` might match is taken out."""
    return _product(one, two, subtracting=True)


def _product(one: Dfa, two: Dfa, subtracting: bool) -> Dfa:
    pairs, rows = [(0, 0)], []
    known: dict[tuple[int, ...], int] = {(0, 0): 0}

    def number(pair: tuple[int, int]) -> int:
        if pair[0] < 0 or (pair[1] < 0 and not subtracting):
            return -1
        pairs.append(pair)
        return len(pairs) - 1

    both = np.empty((2, 256), np.int32)
    for first, second in pairs:  # the list grows as pairs are found
        both[0], both[1] = one.table[first], two.table[second] if second >= 0 else -1
        rows.append(_merge(both, number, known))
        if len(pairs) > MAX_CONSTRAINT_STATES:
            raise TooLarge.states()
    left, right = np.array(pairs).T
    final, limit, counts = one.final[left], one.limit[left], one.counts[left]
    if subtracting:
        return trim(Dfa(np.array(rows), final & ~(two.final[right] & (right >= 0)), limit, counts))
    limit = np.minimum(limit, two.limit[right])
    return trim(Dfa(np.array(rows), final & two.final[right], limit, counts | two.counts[right]))


def count_in_states(dfa: Dfa, counting: np.ndarray, most: int) -> Dfa:
    """The matches that leave the `counting` states at most `most` times. Each count gets a copy of the states."""
    size = len(dfa)
    if size * (most + 1) > SLACK * MAX_CONSTRAINT_STATES:
        raise TooLarge.states()
    copy = (np.arange(most + 1, dtype=np.int32)[:, None] + counting)[..., None]
    table = np.where((dfa.table >= 0) & (copy <= most), dfa.table + copy * size, -1).reshape(-1, 256)
    return trim(Dfa(table, *(np.tile(each, most + 1) for each in (dfa.final, dfa.limit, dfa.counts & ~counting))))


def trim(dfa: Dfa, start: int = 0) -> Dfa:
    """Keeps the states between `start` and a final state."""
    source, _, target = _runs(dfa.table)
    source, target = source[target >= 0], target[target >= 0]
    useful = _distances(target, source, np.flatnonzero(dfa.final), len(dfa)) >= 0
    if not useful[start]:
        return NOTHING
    useful &= _distances(source, target, np.array([start]), len(dfa)) > 0
    kept = np.append(start, np.flatnonzero(useful))
    number = np.full(len(dfa) + 1, -1, np.int32)
    number[kept] = np.arange(len(kept))
    return _renumbered(dfa, kept, number)


def minimise(dfa: Dfa) -> Dfa:
    """Moore's algorithm. A state's block is named by a 64-bit hash of its own and its successors' blocks."""
    source, byte, target = _runs(dfa.table)
    # A run weighs the sum of its bytes' random numbers, so it makes no difference how a row is cut into runs.
    sums = mix(np.arange(1, 258, dtype=np.uint64))
    weight = sums[np.where(np.roll(byte, -1) == 0, 256, np.roll(byte, -1))] - sums[byte]
    # Starting from the distances saves a round for each state of a long chain.
    distance = _distances(target[target >= 0], source[target >= 0], np.flatnonzero(dfa.final), len(dfa))
    block = mix((distance << 32 | dfa.limit.astype(np.int64) << 1 | dfa.counts).astype(np.uint64) + np.uint64(1))
    first, count = np.flatnonzero(byte == 0), 0
    for _ in range(MINIMISING_WORK // (4 * len(source))):
        for _ in range(4):
            block = mix(block + np.add.reduceat(weight * np.append(block, np.uint64(0))[target], first))
        _, kept, number = np.unique(block, return_index=True, return_inverse=True)
        if len(kept) == len(dfa):
            break
        if len(kept) == count:
            rank = np.argsort(np.argsort(kept))
            return _renumbered(dfa, np.sort(kept), np.append(rank[number], -1).astype(np.int32))
        count = len(kept)
    return dfa


def mix(values: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


def _renumbered(dfa: Dfa, kept: np.ndarray, number: np.ndarray) -> Dfa:
    return Dfa(number[dfa.table[kept]], dfa.final[kept], dfa.limit[kept], dfa.counts[kept])


def _runs(table: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The source, first byte and target of each run of bytes that lead to the same state."""
    differs = np.ones(table.shape, bool)
    np.not_equal(table[:, 1:], table[:, :-1], out=differs[:, 1:])
    at = np.flatnonzero(differs)
    return at >> 8, at & 255, table.ravel()[at]


def _distances(source: np.ndarray, target: np.ndarray, starts: np.ndarray, size: int) -> np.ndarray:
    """From the nearest of `starts`; -1 where there is no way."""
    order = np.argsort(source, kind="stable")
    first, onward = np.searchsorted(source[order], np.arange(size + 1)).tolist(), target[order].tolist()
    distance, queue = [-1] * size, starts.tolist()
    for state in queue:
        distance[state] = 0
    for state in queue:  # the list grows as states are found
        for reached in onward[first[state] : first[state + 1]]:
            if distance[reached] < 0:
                distance[reached] = distance[state] + 1
                queue.append(reached)
    return np.array(distance, np.int64)
