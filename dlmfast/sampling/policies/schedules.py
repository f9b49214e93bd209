"""How the upstream samplers choose positions, quirks included. Only the drop-in functions use these policies.

Dream's schedules rank on the scores' `confidence`, where Dream's drop-in puts whatever its `alg` ranks on.
"""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass

import numpy as np
import torch

from ..scores import BlockScores
from .base import BasePolicy, Choice, RowState


@dataclass(frozen=True)
class LladaSchedule(BasePolicy):
    """LLaDA's fixed number of commits a step, or Fast-dLLM's `threshold` or `factor` in its place."""

    steps: int
    random_order: bool = False
    threshold: float | None = None
    factor: float | None = None

    name = "LLaDA's schedule"

    def __post_init__(self) -> None:
        _needs_random(self, self.random_order)

    def select(self, scores: BlockScores, state: RowState) -> Choice:
        masked = scores.masked()
        if state.random is None:
            ranked = scores.ranked(masked)
            # Fast-dLLM compares in float64, where a confidence reaches 1 much later than in fp32.
            confidence = np.exp(-np.logaddexp(0, -scores.log_odds[ranked].astype(np.float64)))
        else:
            ranked, confidence = state.random.permutation(masked), np.sort(state.random.random(len(masked)))[::-1]

        if self.factor is not None:
            passes = confidence >= 1 - self.factor / np.arange(2, len(ranked) + 2)
            # Upstream always commits the first, and commits all if only the last one fails.
            passes[0] = passes[-1] = True
            count = int(np.cumprod(passes).sum())
        elif self.threshold is not None:
            count = max(1, int((confidence >= self.threshold).sum()))
        else:
            if state.memory.get("block_start") != state.block_start:
                state.memory.update(
                    block_start=state.block_start, steps_left=_steps_of_block(self.steps, scores, state)
                )
            # Rounding up what is left gives upstream's floor(n / S), plus 1 in the first n mod S steps.
            count = -(-len(ranked) // state.memory["steps_left"])
            state.memory["steps_left"] -= 1
        return Choice(ranked[:count])


@dataclass(frozen=True)
class DreamSchedule(BasePolicy):
    """Each step commits a share of the remaining masks. The share grows as Dream's time falls from 1 to `eps`."""

    steps: int
    eps: float
    alg: str
    alg_temp: float
    every_step: bool = False  # whether the logits change from step to step even when nothing is committed

    name = "Dream's schedule"

    def __post_init__(self) -> None:
        _needs_random(self, self.alg == "origin" or self.alg_temp > 0)

    def select(self, scores: BlockScores, state: RowState) -> Choice:
        step = state.steps
        while not len(picks := self._pick(scores, step, state.random)) and not self.every_step:
            step += 1
        return Choice(picks, step + 1 - state.steps)

    def _pick(self, scores: BlockScores, step: int, random: np.random.Generator | None) -> np.ndarray:
        times, masked = dream_times(self.steps, self.eps), scores.masked()
        share = np.float32(1) - times[step + 1] / times[step] if step < self.steps - 1 else np.float32(1)
        key = scores.confidence[masked].astype(np.float64)
        if random is not None and self.alg == "origin":
            return masked[random.random(len(masked)) < share]
        if random is not None and self.alg_temp:
            # The top n after Gumbel noise are a draw without replacement from softmax(key / alg_temp).
            key = key + self.alg_temp * random.gumbel(size=len(masked))
        return masked[np.argsort(-key, kind="stable")[: int(np.float32(len(masked)) * share)]]


@dataclass(frozen=True)
class DreamThresholdSchedule(BasePolicy):
    """Fast-dLLM's `confidence_threshold` for Dream, without blocks.

    Each step may commit an equal quota of the masks, plus what earlier steps left unused, so it takes at least `steps`
    steps, and more if the threshold holds it back.
    """

    steps: int
    threshold: float
    masks: int | None = None  # at the start; by default those that the first step finds

    name = "Fast-dLLM's threshold for Dream"

    def select(self, scores: BlockScores, state: RowState) -> Choice:
        left = len(scores.masked())
        total = self.masks or state.memory.setdefault("masks", left)
        due = -(-total * (state.steps + 1) // self.steps)
        return Choice(_at_least(scores, self.threshold)[: max(due - (total - left), 1)])


@dataclass(frozen=True)
class DreamBlockSchedule(BasePolicy):
    """Fast-dLLM's cached sampler for Dream. The pass that opens a block commits its first position, and nothing else.

    The other steps use `threshold` or, without one, Dream's schedule within the block.
    """

    steps: int
    eps: float
    alg_temp: float
    threshold: float | None

    name = "Fast-dLLM's blocks for Dream"
    commits_first_position = True

    def __post_init__(self) -> None:
        _needs_random(self, self.threshold is None and self.alg_temp > 0)

    def select(self, scores: BlockScores, state: RowState) -> Choice:
        if scores.token[0] >= 0:
            state.memory["opened_at"] = state.steps
            return Choice(np.zeros(1, np.int64))
        if self.threshold is not None:
            return Choice(_at_least(scores, self.threshold))
        # With one step a block, upstream would stop after the first position and leave the rest masked.
        steps = max(_steps_of_block(self.steps, scores, state), 2)
        in_block = dataclasses.replace(state, steps=state.steps - state.memory["opened_at"])
        return DreamSchedule(steps, self.eps, "entropy", self.alg_temp).select(scores, in_block)


@functools.lru_cache(maxsize=16)
def dream_times(steps: int, eps: float) -> np.ndarray:
    # In fp32 and by torch's linspace, as upstream: the counts are truncated, so the last bit matters.
    return torch.linspace(1, eps, steps + 1, dtype=torch.float32, device="cpu").numpy()


def _at_least(scores: BlockScores, threshold: float) -> np.ndarray:
    """The positions whose confidence reaches the threshold, or else the best one, by falling confidence."""
    count = np.count_nonzero(scores.confidence >= np.float32(threshold))
    return np.argsort(-scores.confidence, kind="stable")[: max(count, 1)]


def _steps_of_block(steps: int, scores: BlockScores, state: RowState) -> int:
    """The block's share of `steps` by length, and at least 1. Where upstream's lengths divide, it is steps / blocks."""
    start, stop = state.block_start, state.block_start + len(scores.token)
    return max(1, steps * stop // state.gen_length - steps * start // state.gen_length)


def _needs_random(policy: BasePolicy, needed: bool) -> None:
    object.__setattr__(policy, "needs", frozenset({"random"} if needed else ()))
