"""Determinises a transducer as the search goes, so that an input counts once however many paths read it."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..utils.limits import MAX_TRANSDUCER_SUBSETS
from .fst import END, FINAL, SYMBOLS, Arc, Transducer, common_prefix, first_symbols, trim_and_push

# The state that a path is in, and the output that it has written but not all other paths have.
Path = tuple[int, str]

_CACHED_SUBSETS = 1 << 14
_CACHED_MOVES = 1 << 12
# Subsets that are explored at the start, to refuse most transducers that are not functions before any query.
_CHECKED_SUBSETS = 512


@dataclass(frozen=True, eq=False)
class Subset:
    """All paths that read one input, without the output that they agree on."""

    paths: frozenset[Path]
    states: frozenset[int]
    universal: bool  # whether every continuation of the input is accepted
    waiting: bool  # whether some path must read more before it writes
    next_symbols: np.ndarray  # [SYMBOLS] bool: what the paths can write next


class Moves(NamedTuple):
    """What reading each label does to a subset. Each array is [SYMBOLS]."""

    accepted: np.ndarray  # whether any path goes on
    output: np.ndarray  # the strings that all paths then agree on
    symbol: np.ndarray  # the first symbol of each, or -1
    subset: np.ndarray
    universal: np.ndarray
    unsettled: list[Subset]  # the subsets that are reached without a symbol, or are not universal
    place: np.ndarray  # the index in that list, or -1


class Determinizer:
    """`labels` are the bytes that occur in tokens, and END. No other input has any probability."""

    def __init__(self, transducer: Transducer, labels: Collection[int]) -> None:
        transducer = trim_and_push(transducer, labels)
        self.name, self.labels = transducer.name, sorted(labels)
        self._first = first_symbols(transducer.arcs)
        self._reading: dict[int, list[Arc]] = defaultdict(list)
        self._not_reading: dict[int, list[Arc]] = defaultdict(list)
        for arc in transducer.arcs:
            (self._not_reading if arc.label is None else self._reading)[arc.source].append(arc)
        self._is_universal = {frozenset[int](): False, frozenset([FINAL]): True}

        self.moves = functools.lru_cache(_CACHED_MOVES)(self._moves)
        self.after = functools.lru_cache(_CACHED_SUBSETS)(self._after)
        self.steps = functools.cache(self._steps)
        self._closure = functools.cache(self._find_closure)
        self._targets = functools.cache(self._find_targets)
        self._subset = functools.lru_cache(_CACHED_SUBSETS)(self._make_subset)
        self.start = self._merge(
            (state, transducer.first_output + out) for state, out in self._closure(transducer.start)
        )
        self._check_function()

    def transduce(self, text: bytes) -> bytes:
        first, subset = self.start
        outputs = [first]
        for position, label in enumerate([*text, END]):
            paths = [
                (target, held + output)
                for state, held in subset.paths
                for target, output in self.steps(state).get(label, ())
            ]
            if not paths:
                cause = "cannot end there" if label == END else f"cannot read {bytes([label])!r} at byte {position:,}"
                raise ValueError(f"{self.name} rejects the text: it {cause}")
            output, subset = self._merge(paths)
            outputs.append(output)
        return "".join(outputs).removesuffix(chr(END)).encode("latin-1")

    def _after(self, subset: Subset, symbol: int) -> tuple[str, Subset] | None:
        """The paths that have written `symbol` next, without it: their common output and their subset."""
        paths = [(state, output[1:]) for state, output in subset.paths if output[:1] == chr(symbol)]
        return self._merge(paths) if paths else None

    def _moves(self, subset: Subset) -> Moves:
        reached: dict[int, list[Path]] = defaultdict(list)
        for state, held in sorted(subset.paths):  # a set's order changes from run to run
            for label, ends in self.steps(state).items():
                reached[label] += [(target, held + output) for target, output in ends]
        accepted, universal = np.zeros((2, SYMBOLS), bool)
        outputs, symbols, subsets = np.full(SYMBOLS, "", object), np.full(SYMBOLS, -1), np.empty(SYMBOLS, object)
        unsettled: dict[Subset, int] = {}
        places = np.full(SYMBOLS, -1)
        for label, paths in reached.items():
            output, following = self._merge(paths)
            accepted[label], outputs[label], symbols[label] = True, output, ord(output[0]) if output else -1
            subsets[label], universal[label] = following, following.universal
            if not (output and following.universal):
                places[label] = unsettled.setdefault(following, len(unsettled))
        return Moves(accepted, outputs, symbols, subsets, universal, list(unsettled), places)

    def _steps(self, state: int) -> dict[int, list[Path]]:
        """For each label, where reading it leads and what that writes."""
        steps: dict[Any, list[Path]] = defaultdict(list)
        for arc in self._reading[state]:
            steps[arc.label] += [(target, arc.output + output) for target, output in self._closure(arc.target)]
        return dict(steps)

    def _find_closure(self, start: int) -> list[Path]:
        """Follows the arcs that read nothing. Only the states that then read, or are final, need to be kept."""
        outputs, pending = {start: ""}, [start]
        while pending:
            state = pending.pop()
            for arc in self._not_reading[state]:
                if arc.target not in outputs:
                    pending.append(arc.target)
                self._add_path(outputs, arc.target, outputs[state] + arc.output)
        return [(state, output) for state, output in outputs.items() if state == FINAL or self._reading[state]]

    def _add_path(self, outputs: dict[int, str], state: int, output: str) -> None:
        # No state is a dead end, so two outputs here would become two outputs of one accepted input.
        if outputs.setdefault(state, output) != output:
            where = "are accepted" if state == FINAL else f"reach state {state}"
            raise ValueError(f"{self.name} is not a function: two paths with one input and different outputs {where}")

    def _merge(self, paths: Iterable[Path]) -> tuple[str, Subset]:
        outputs: dict[int, str] = {}
        for state, output in paths:
            self._add_path(outputs, state, output)
        common = common_prefix(outputs.values())
        return common, self._subset(frozenset((state, output[len(common) :]) for state, output in outputs.items()))

    def _make_subset(self, paths: frozenset[Path]) -> Subset:
        bits = 0
        for state, output in paths:
            bits |= 1 << ord(output[0]) if output else self._first[state]
        packed = np.frombuffer(bits.to_bytes(END // 8 + 1, "little"), np.uint8)
        states = frozenset(state for state, _ in paths)
        return Subset(
            paths,
            states,
            universal=self._universal(states),
            waiting=any(not output for _, output in paths),
            next_symbols=np.unpackbits(packed, count=SYMBOLS, bitorder="little").astype(bool),
        )

    def _universal(self, states: frozenset[int]) -> bool:
        """Looks for an input that leads these states to none."""
        known = self._is_universal
        if states in known:
            return known[states]
        routes: dict[frozenset[int], frozenset[int] | None] = {states: None}
        queue = [states]
        for current in queue:
            # Most labels behave alike, so each distinct column of targets is joined once.
            for column in set(zip(*map(self._targets, current), strict=True)):
                following = frozenset[int]().union(*column)
                if known.get(following) is False:
                    culprit: frozenset[int] | None = current
                    while culprit is not None:
                        known[culprit], culprit = False, routes[culprit]
                    return False
                if following not in known and following not in routes:
                    routes[following] = current
                    queue.append(following)
            if len(queue) > MAX_TRANSDUCER_SUBSETS:
                raise ValueError(
                    f"{self.name} is too non-deterministic: its inputs lead to more than the limit of "
                    f"{MAX_TRANSDUCER_SUBSETS:,} sets of states"
                )
        known.update(dict.fromkeys(queue, True))
        return True

    def _find_targets(self, state: int) -> list[frozenset[int]]:
        steps = self.steps(state)
        return [frozenset(target for target, _ in steps.get(label, ())) for label in self.labels]

    def _check_function(self) -> None:
        subsets = [self.start[1]]
        seen = set(subsets)
        for subset in subsets:
            moves = self.moves(subset)
            fresh = [each for each in dict.fromkeys(moves.subset[moves.accepted]) if each not in seen]
            seen.update(fresh)
            subsets += fresh[: _CHECKED_SUBSETS - len(subsets)]
