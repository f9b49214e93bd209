"""The upstream samplers' ways to choose positions, quirks included. Only the drop-in functions use these."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch

from ..scoring.scores import BlockScores
from .base import Choice, RowState, Selector


class Schedule(ABC):
    @property
    @abstractmethod
    def random(self) -> bool:
        """Whether `selector` needs a generator."""

    @abstractmethod
    def selector(self, random: np.random.Generator | None) -> Selector:
        """A fresh one for one row."""


@dataclass(frozen=True)
class LladaSchedule(Schedule):
    """LLaDA's quota a step, or Fast-dLLM's `threshold` or `factor` in its place."""

    steps: int
    block_length: int
    random_order: bool = False
    threshold: float | None = None
    factor: float | None = None

    @property
    def random(self) -> bool:
        return self.random_order

    def selector(self, random: np.random.Generator | None) -> Selector:
        return _LladaSelector(self, random if self.random_order else None)


class _LladaSelector:
    def __init__(self, schedule: LladaSchedule, random: np.random.Generator | None) -> None:
        self.schedule, self.random = schedule, random
        self.steps_left = 0

    def advance(self, block: BlockScores, state: RowState) -> Choice:
        schedule, masked = self.schedule, block.masked()
        if self.random is None:
            ranked = block.ranked(masked)
            # Fast-dLLM compares in float64, where a confidence reaches 1 much later than in fp32.
            confidence = np.exp(-np.logaddexp(0, -block.log_odds[ranked].astype(np.float64)))
        else:
            ranked, confidence = self.random.permutation(masked), np.sort(self.random.random(len(masked)))[::-1]

        if schedule.factor is not None:
            passes = confidence >= 1 - schedule.factor / np.arange(2, len(ranked) + 2)
            passes[0] = passes[-1] = True  # upstream's quirk: the last rank cannot be the first to fail
            count = int(np.cumprod(passes).sum())
        elif schedule.threshold is not None:
            count = max(1, int((confidence >= schedule.threshold).sum()))
        else:
            if len(masked) == len(block.token):
                self.steps_left = self._steps_of_block(state)
            # Rounding up what is left gives upstream's floor(n / S), plus 1 in the first n mod S steps.
            count = -(-len(ranked) // self.steps_left)
            self.steps_left -= 1
        return Choice(ranked[:count])

    def _steps_of_block(self, state: RowState) -> int:
        """Its share of `steps` by length, and at least 1. Where upstream's lengths divide, that is steps / blocks."""
        stop = min(state.block_start + self.schedule.block_length, state.gen_length)
        steps = self.schedule.steps
        return max(1, steps * stop // state.gen_length - steps * state.block_start // state.gen_length)


@dataclass(frozen=True)
class DreamSchedule(Schedule):
    steps: int
    eps: float
    alg: str
    alg_temp: float
    every_step: bool  # hooks see steps that commit nothing; otherwise those cost no forward pass

    @property
    def random(self) -> bool:
        return self.alg == "origin" or self.alg_temp > 0

    def selector(self, random: np.random.Generator | None) -> DreamSelector:
        return DreamSelector(self, random)


class DreamSelector:
    """Ranks on the block's `confidence`, which for Dream holds whatever its `alg` ranks on."""

    def __init__(self, schedule: DreamSchedule, random: np.random.Generator | None) -> None:
        self.schedule, self.random = schedule, random
        # In fp32 and by torch's linspace, as upstream: the counts are truncated, so the last bit matters.
        times = torch.linspace(1, schedule.eps, schedule.steps + 1, dtype=torch.float32, device="cpu").numpy()
        self.shares = np.append(1 - times[1:-1] / times[:-2], np.float32(1))
        self.commits: list[tuple[int, np.ndarray]] = []  # step and positions, for the history

    def advance(self, block: BlockScores, state: RowState) -> Choice:
        masked, step = block.masked(), state.steps
        while not len(picks := self._pick(block, masked, self.shares[step])) and not self.schedule.every_step:
            step += 1
        self.commits.append((step, picks))
        return Choice(picks, step + 1 - state.steps)

    def _pick(self, block: BlockScores, masked: np.ndarray, share: np.float32) -> np.ndarray:
        key = block.confidence[masked].astype(np.float64)
        if self.random is not None and self.schedule.alg == "origin":
            return masked[self.random.random(len(masked)) < share]
        if self.random is not None and self.schedule.alg_temp:
            # The top n after Gumbel noise are a draw without replacement from softmax(key / alg_temp).
            key = key + self.schedule.alg_temp * self.random.gumbel(size=len(masked))
        return masked[np.argsort(-key, kind="stable")[: int(np.float32(len(masked)) * share)]]
