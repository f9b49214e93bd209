"""How the loop asks any kind of model for the logits of chosen positions."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from .row import Row


@dataclass(frozen=True, eq=False)
class Query:
    """One sequence of a forward pass."""

    row: Row
    tokens: np.ndarray
    wanted: np.ndarray  # the positions whose tokens are to be predicted, ascending, inside the row's block
    unconditional: bool = False  # guidance's second copy of the row


@dataclass(frozen=True)
class Plan:
    """A forward pass, split into host work that is done and device work that is still to do."""

    run: Callable[..., torch.Tensor]  # from `inputs`, as tensors on the device, to logits [M, V]
    inputs: Sequence[np.ndarray] = ()
    # Plans with one key and equal input shapes do the same thing, so one graph serves them. None: never capture.
    key: Hashable = None


class Forward(Protocol):
    cached: bool

    def fixed_shapes(self, queries: Sequence[Query]) -> bool:
        """Whether this pass will be padded to a bucket and replayed, so that `order` needs a bucket's length."""

    def plan(self, queries: Sequence[Query], order: np.ndarray) -> Plan:
        """Logits row i is to be that of entry `order[i]` of all the queries' wanted positions, end to end."""


def padded(rows: Sequence[np.ndarray], shape: tuple[int, int], value: int) -> np.ndarray:
    """The rows in the top left corner of an int64 array of `value`."""
    grid = np.full(shape, value, np.int64)
    for line, row in zip(grid, rows, strict=False):
        line[: len(row)] = row
    return grid
