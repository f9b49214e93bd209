"""Runs a user's policy object, and holds it to the rules that keep the loop finite."""

from __future__ import annotations

import numpy as np
import torch

from ..scoring.scores import BlockScores, Scores
from .base import Choice, Policy, RowState


class CustomSelector:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    def advance(self, block: BlockScores, state: RowState) -> Choice:
        # Copies, so that a policy may edit or keep them.
        scores = Scores(torch.from_numpy(block.token.copy()), *torch.from_numpy(block.values.copy()))
        wanted = self._positions(self.policy.select(scores, state), len(block.token))
        picks = np.intersect1d(wanted, block.masked())
        return Choice(picks if len(picks) else block.ranked(block.masked())[:1])

    def _positions(self, answer: object, length: int) -> np.ndarray:
        chosen = np.atleast_1d(answer.detach().cpu().numpy() if isinstance(answer, torch.Tensor) else np.array(answer))
        if chosen.dtype == bool and chosen.shape == (length,):
            return np.flatnonzero(chosen)
        if chosen.size == 0 or (chosen.dtype.kind in "iu" and chosen.min() >= 0 and chosen.max() < length):
            return chosen.astype(np.int64).ravel()
        raise ValueError(
            f"{type(self.policy).__name__}.select must return a bool mask of length {length}, "
            f"or indices from 0 to {length - 1}; it returned {answer!r}"
        )
