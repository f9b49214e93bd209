"""Hypotheses: beginnings of token sequences, each with the transducer's paths that agree with the output so far."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .fst import SYMBOLS
from .next_token import Context
from .subsets import Subset
from .trie import Node


@dataclass
class Hypotheses:
    """One entry of each array for each hypothesis. No token sequence belongs to two, so their masses add up."""

    logp: np.ndarray  # the model's log-probability, plus a term that all share
    context: np.ndarray  # the `Context` of whole tokens
    node: np.ndarray  # the `Node` of the trie that the bytes after the context lead to
    between: np.ndarray  # whether that is between two tokens, so that going on needs a new call of the model
    output: np.ndarray  # what all paths have written beyond the output so far
    symbol: np.ndarray  # the first symbol of that, or -1
    subset: np.ndarray  # the paths' `Subset`
    universal: np.ndarray  # the subset's flag of that name

    @classmethod
    def start(cls, root: Node, output: str, subset: Subset) -> Hypotheses:
        columns = 0.0, Context(), root, True, output, first_symbol(output), subset, subset.universal
        return cls(*(np.array([each]) if isinstance(each, int | float) else objects([each]) for each in columns))

    @classmethod
    def join(cls, parts: list[Hypotheses]) -> Hypotheses:
        if len(parts) == 1:
            return parts[0]
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.logp)

    def __getitem__(self, mask: np.ndarray) -> Hypotheses:
        index = np.flatnonzero(mask)
        return Hypotheses(*(column[index] for column in vars(self).values()))

    @property
    def settled(self) -> np.ndarray:
        """Which count whole for their next symbol, however they go on."""
        return (self.symbol >= 0) & self.universal

    @property
    def waiting(self) -> np.ndarray:
        """Which have a path that must read more before it writes the next symbol."""
        waiting = self.symbol < 0
        waiting[waiting] = [subset.waiting for subset in self.subset[waiting]]
        return waiting

    def by_symbol(self, among: np.ndarray) -> np.ndarray:
        """[SYMBOLS]: the log-mass of those `among` that write each symbol next. All of them must have a symbol."""
        return log_sums(self.symbol[among], self.logp[among], SYMBOLS)

    def can_write(self, symbol: int) -> np.ndarray:
        """Which can have `symbol` as their next."""
        able, undecided = self.symbol == symbol, self.symbol < 0
        able[undecided] = [subset.next_symbols[symbol] for subset in self.subset[undecided]]
        return able

    def heaviest(self, among: np.ndarray, beam: int, rank: np.ndarray | None = None) -> np.ndarray:
        """Marks the `beam` heaviest between tokens, and as many inside a token; or those of the highest `rank`.

        The two kinds do not compete, because only one between tokens can go on with any byte.
        """
        chosen, rank = np.zeros_like(among), self.logp if rank is None else rank
        for kind in (self.between, ~self.between):
            index = np.flatnonzero(among & kind)
            chosen[index[np.argsort(-rank[index], kind="stable")[:beam]]] = True
        return chosen


def objects(values: Iterable[Any]) -> np.ndarray:
    """A flat array of Python objects. `np.array` would unpack tuples."""
    return np.fromiter(values, object)


def number(values: Iterable[Any]) -> tuple[list[Any], np.ndarray]:
    """The distinct values in the order of their first appearance, and each value's index among them."""
    index: dict[Any, int] = {}
    numbers = np.array([index.setdefault(value, len(index)) for value in values], int)
    return list(index), numbers


def log_sums(groups: np.ndarray, logp: np.ndarray, count: int) -> np.ndarray:
    """The logarithm of each group's mass. Each has its own scale, so a rare one does not underflow."""
    largest = np.full(count, -np.inf)
    np.maximum.at(largest, groups, logp)
    return largest + np.log(np.maximum(np.bincount(groups, np.exp(logp - largest[groups]), count), 1))


def log_total(logp: np.ndarray) -> float:
    largest = logp.max(initial=-np.inf)
    return float(largest + np.log(np.exp(logp - largest).sum()) if largest > -np.inf else largest)


def first_symbol(output: str) -> int:
    return ord(output[0]) if output else -1
