"""LLaDA2.1's rule: fill the confident masks, and replace placed tokens that the model now disagrees with."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ...ops import rules
from ...utils.checks import integer, real
from ...utils.limits import MAX_POST_STEPS
from .base import EnginePolicy

if TYPE_CHECKING:
    from ..scores import BlockScores


@dataclass(frozen=True)
class Edit(EnginePolicy):
    """The defaults are the model card's quality mode. engine/editing.py runs the steps."""

    threshold: float = 0.7
    edit_threshold: float = 0.5
    max_post_steps: int = 16  # steps on a block that has no mask left

    name = "edit"
    may_remask = True  # it masks nothing, but its tokens are no more final

    def __post_init__(self) -> None:
        real("threshold", self.threshold, most=1)
        real("edit_threshold", self.edit_threshold, most=1)
        integer("max_post_steps", self.max_post_steps, most=MAX_POST_STEPS)

    def fills(self, scores: BlockScores, is_mask: np.ndarray) -> list[int]:
        return rules.select(rules.Rule("threshold", self.threshold), scores.values, np.flatnonzero(is_mask)).tolist()

    def edits(self, scores: BlockScores, tokens: np.ndarray, is_mask: np.ndarray) -> list[int]:
        """The prompt's tokens have no scores, and so never pass."""
        sure = scores.confidence > np.float32(self.edit_threshold)
        return np.flatnonzero(~is_mask & sure & (scores.token != tokens)).tolist()
