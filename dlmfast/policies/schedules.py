"""How the upstream samplers choose positions, quirks included. Only the drop-in functions use these policies."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass

import numpy as np
import torch

from ..scoring.scores import BlockScores
from .base import BasePolicy, Choice, RowState


class Schedule(BasePolicy):
    @property
    def random(self) -> bool:
        return "random" in self.needs

    def selector(self, random: np.random.Generator | None) -> DreamSelector:
        return DreamSelector(self, random if self.random else None)


class DreamSelector:
    def __init__(self, policy: BasePolicy, random: np.random.Generator | None) -> None:
        self.policy, self.random = policy, random
        self.commits: list[tuple[int, np.ndarray]] = []

    def advance(self, block: BlockScores, state: RowState) -> Choice:
        state.memory.setdefault("commits", self.commits)
        return self.policy.select(block, dataclasses.replace(state, random=self.random))


@dataclass(frozen=True)
class LladaSchedule(Schedule):
    """LLaDA's fixed number of commits a step, or Fast-dLLM's `threshold` or `factor` in its place."""

    steps: int
    block_length: int
    random_order: bool = False
    threshold: float | None = None
    factor: float | None = None

    name = "LLaDA's schedule"

    def __post_init__(self) -> None:
        object.__setattr__(self, "needs", frozenset({"random"} if self.random_order else ()))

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
            if len(masked) == len(scores.token):
                state.memory["steps_left"] = self._steps_of_block(state)
            # Rounding up what is left gives upstream's floor(n / S), plus 1 in the first n mod S steps.
            count = -(-len(ranked) // state.memory["steps_left"])
            state.memory["steps_left"] -= 1
        return Choice(ranked[:count])

    def _steps_of_block(self, state: RowState) -> int:
        """Its share of `steps` by length, and at least 1. Where upstream's lengths divide, that is steps / blocks."""
        stop = min(state.block_start + self.block_length, state.gen_length)
        return max(1, self.steps * stop // state.gen_length - self.steps * state.block_start // state.gen_length)


@dataclass(frozen=True)
class DreamSchedule(Schedule):
    """Ranks on the scores' `confidence`, which for Dream holds whatever its `alg` ranks on.

    `memory["commits"]` lists each commit's step and positions, from which the drop-in rebuilds the history.
    """

    steps: int
    eps: float
    alg: str
    alg_temp: float
    every_step: bool  # hooks see steps that commit nothing; otherwise those cost no forward pass

    name = "Dream's schedule"

    def __post_init__(self) -> None:
        object.__setattr__(self, "needs", frozenset({"random"} if self.alg == "origin" or self.alg_temp else ()))

    @functools.cached_property
    def shares(self) -> np.ndarray:
        """The share of the remaining masks that each step commits."""
        # In fp32 and by torch's linspace, as upstream: the counts are truncated, so the last bit matters.
        times = torch.linspace(1, self.eps, self.steps + 1, dtype=torch.float32, device="cpu").numpy()
        return np.append(1 - times[1:-1] / times[:-2], np.float32(1))

    def select(self, scores: BlockScores, state: RowState) -> Choice:
        step = state.steps
        while not len(picks := self._pick(scores, self.shares[step], state.random)) and not self.every_step:
            step += 1
        state.memory.setdefault("commits", []).append((step, picks))
        return Choice(picks, step + 1 - state.steps)

    def _pick(self, scores: BlockScores, share: np.float32, random: np.random.Generator | None) -> np.ndarray:
        masked = scores.masked()
        key = scores.confidence[masked].astype(np.float64)
        if random is not None and self.alg == "origin":
            return masked[random.random(len(masked)) < share]
        if random is not None and self.alg_temp:
            # The top n after Gumbel noise are a draw without replacement from softmax(key / alg_temp).
            key = key + self.alg_temp * random.gumbel(size=len(masked))
        return masked[np.argsort(-key, kind="stable")[: int(np.float32(len(masked)) * share)]]
