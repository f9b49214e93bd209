"""The one-step policies. `apply` and `select` are the reference for csrc/select.cpp and kernels/decide.py."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..utils.checks import integer, real
from .base import BasePolicy, Choice, RowState

if TYPE_CHECKING:
    from ..scoring.scores import BlockScores

# The DiCo release adds this to 1 - c in Fast-dLLM's factor rule.
FACTOR_SLACK = 1e-6


@dataclass(frozen=True)
class Rule(BasePolicy):
    name: str
    limit: float  # k, threshold, factor, gamma or margin
    sure: float = 1.0  # `margin` only

    @property
    def device_rule(self) -> Rule:
        return self

    def select(self, scores: BlockScores, state: RowState) -> Choice:
        return Choice(select(self, scores, scores.masked()))

    def among(self, scores: BlockScores, ranked: list[int]) -> list[int]:
        """What the rule picks if only these positions are masked. They are given by falling confidence."""
        if self.name == "topk":
            return ranked[: int(self.limit)]
        return apply(self, scores, np.array(ranked)).tolist() or ranked[:1]


def topk(k: int = 1) -> Rule:
    return Rule("topk", float(integer("k", k, least=1)))


def threshold(threshold: float = 0.9) -> Rule:
    return Rule("threshold", real("threshold", threshold, most=1))


def factor(factor: float = 1.0) -> Rule:
    return Rule("factor", real("factor", factor, ends="(]"))


def entropy_bound(gamma: float = 0.1) -> Rule:
    return Rule("entropy_bound", real("gamma", gamma))


def margin(margin: float = 3.0, sure: float = 0.98) -> Rule:
    return Rule("margin", real("margin", margin), real("sure", sure, most=1))


def apply(rule: Rule, block: BlockScores, among: np.ndarray) -> np.ndarray:
    """The positions in `among` that the rule picks; possibly none. All comparisons are in fp32."""
    limit = np.float32(rule.limit)
    if rule.name == "threshold":
        return among[block.confidence[among] > limit]
    if rule.name == "margin":
        return among[(block.margin[among] > limit) | (block.confidence[among] > np.float32(rule.sure))]

    # The other rules take the n most confident, for the largest n whose cost is within the limit.
    ranked = block.ranked(among)
    cost = n = np.arange(1, len(ranked) + 1, dtype=np.float32)
    if rule.name == "factor":
        cost = (n + 1) * (1 - block.confidence[ranked] + np.float32(FACTOR_SLACK))
    elif rule.name == "entropy_bound":
        entropy = block.entropy[ranked].astype(np.float64)
        cost = (entropy.cumsum() - np.maximum.accumulate(entropy)).astype(np.float32)
    return ranked[: int(n[cost <= limit].max(initial=0))]


def select(rule: Rule, block: BlockScores, among: np.ndarray) -> np.ndarray:
    """The same, with the top-1 where the rule picks nothing."""
    picks = apply(rule, block, among)
    return picks if len(picks) else block.ranked(among)[:1]
