"""KLASS (arXiv 2511.05664): commit the positions that are confident, and whose distribution has stopped moving."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ...utils.checks import integer, real
from .base import BasePolicy, Choice, RowState

if TYPE_CHECKING:
    from ..scores import BlockScores


@dataclass(frozen=True)
class Klass(BasePolicy):
    """The parameters have the authors' names and defaults, and are described in docs/policies.md."""

    conf_threshold: float = 0.9
    kl_threshold: float = 0.01
    history_length: int = 2

    name = "klass"
    # The authors' code measures KL(this pass || previous pass): the other direction than a user's `scores.kl`.
    needs = frozenset({"reverse_kl"})

    def __post_init__(self) -> None:
        real("conf_threshold", self.conf_threshold, most=1)
        real("kl_threshold", self.kl_threshold)
        integer("history_length", self.history_length, least=1)

    @property
    def logits_blocks(self) -> int:
        # A block's first KL is measured against the last pass of the block before it.
        return 2

    def select(self, scores: BlockScores, state: RowState) -> Choice:
        assert scores.kl is not None
        memory = state.memory
        if memory.get("block_start") != state.block_start:
            memory.update(block_start=state.block_start, stable_passes=0)
        memory["stable_passes"] = np.where(scores.kl < self.kl_threshold, memory["stable_passes"] + 1, 0)
        stable = memory["stable_passes"] >= self.history_length
        picks = np.flatnonzero(stable & (scores.confidence > np.float32(self.conf_threshold)))
        return Choice(picks if len(picks) else scores.ranked(scores.masked())[:1])
