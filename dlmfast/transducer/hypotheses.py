"""Hypotheses: beginnings of token sequences, each with the transducer's paths that agree with the output so far."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .subsets import Subset
from .trie import Node


@dataclass
class Hypotheses:
    """One entry of each array for each hypothesis. No token sequence belongs to two, so their weights add up."""

    weight: np.ndarray  # the model's probability, times a factor that all share
    context: np.ndarray  # tuples of token ids
    node: np.ndarray  # the `Node` of the trie that the bytes after the context lead to
    between: np.ndarray  # whether that is between two tokens, so that going on needs a new call of the model
    output: np.ndarray  # what all paths have written beyond the output so far
    symbol: np.ndarray  # the first symbol of that, or -1
    subset: np.ndarray  # the paths' `Subset`
    universal: np.ndarray  # the subset's flag of that name

    @classmethod
    def start(cls, root: Node, output: str, subset: Subset) -> Hypotheses:
        paths = _path_columns(objects([output]), objects([subset]))
        return cls(np.ones(1), objects([()]), objects([root]), np.ones(1, bool), *paths)

    @classmethod
    def join(cls, parts: list[Hypotheses]) -> Hypotheses:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.weight)

    def __getitem__(self, mask: np.ndarray) -> Hypotheses:
        index = np.flatnonzero(mask)
        return Hypotheses(*(column[index] for column in vars(self).values()))

    def with_paths(self, outputs: np.ndarray, subsets: np.ndarray) -> Hypotheses:
        """The same hypotheses, each with another output and subset."""
        return Hypotheses(self.weight, self.context, self.node, self.between, *_path_columns(outputs, subsets))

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

    def can_write(self, symbol: int) -> np.ndarray:
        """Which can have `symbol` as their next."""
        able, undecided = self.symbol == symbol, self.symbol < 0
        able[undecided] = [subset.next_symbols[symbol] for subset in self.subset[undecided]]
        return able

    def heaviest(self, among: np.ndarray, beam: int) -> np.ndarray:
        """Marks the `beam` heaviest between tokens, and as many inside a token.

        The two kinds do not compete, because only one between tokens can go on with any byte.
        """
        chosen = np.zeros_like(among)
        for kind in (self.between, ~self.between):
            index = np.flatnonzero(among & kind)
            chosen[index[np.argsort(-self.weight[index], kind="stable")[:beam]]] = True
        return chosen


def objects(values: Iterable[Any]) -> np.ndarray:
    """A flat array of Python objects. `np.array` would unpack tuples."""
    return np.fromiter(values, object)


def _path_columns(outputs: np.ndarray, subsets: np.ndarray) -> tuple[np.ndarray, ...]:
    symbols = np.array([ord(output[0]) if output else -1 for output in outputs], int)
    return outputs, symbols, subsets, np.array([subset.universal for subset in subsets], bool)
