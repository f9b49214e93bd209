"""The usual baseline: commit positions in a random order, whatever their scores."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ...utils.checks import integer
from .base import BasePolicy, Choice, RowState

if TYPE_CHECKING:
    from ..scores import BlockScores


@dataclass(frozen=True)
class RandomOrder(BasePolicy):
    k: int = 1

    name = "random"
    needs = frozenset({"random"})

    def __post_init__(self) -> None:
        integer("k", self.k, least=1)

    def select(self, scores: BlockScores, state: RowState) -> Choice:
        assert state.random is not None
        return Choice(np.sort(state.random.permutation(scores.masked())[: self.k]))
