"""The log-likelihood of a continuation under a masked diffusion model, as LLaDA estimates it (arXiv 2502.09992)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..engine.sampler import guide
from ..models.info import ModelInfo


@dataclass(frozen=True)
class Scorer:
    """A context must hold at least one token: Dream predicts each position from the one before it."""

    model: Any
    info: ModelInfo
    mask_id: int
    batch_size: int
    cfg_scale: float = 0.0

    def estimate(self, context: Sequence[int], target: Sequence[int], draws: int, rng: np.random.Generator) -> float:
        """A lower bound. Each draw masks k of the L tokens, and scales their log-probability by L / k."""
        length = len(target)
        draws = 1 if length == 1 else draws
        # Each k is uniform, and together they cover 1 to L evenly, which lowers the variance.
        counts = 1 + ((np.arange(draws) + rng.random()) * length / draws).astype(np.int64).clip(max=length - 1)
        masks = rng.permuted(np.arange(length) < counts[:, None], axis=1)
        # A short continuation has few masks, and each needs its pass only once.
        distinct, repeats = np.unique(masks, axis=0, return_counts=True)
        truth, total = torch.tensor(target), 0.0
        for start in range(0, len(distinct), self.batch_size):
            masked = torch.from_numpy(distinct[start : start + self.batch_size])
            scores = self._log_probabilities(context, truth.masked_fill(masked, self.mask_id))
            picked = scores.gather(-1, truth.to(scores.device).expand(len(masked), -1)[..., None])[..., 0].cpu()
            means = picked.double().masked_fill(~masked, 0).sum(1) / masked.sum(1)
            total += float(means.numpy() @ repeats[start : start + self.batch_size])
        return total * length / draws

    def is_greedy(self, context: Sequence[int], target: Sequence[int]) -> bool:
        """Whether committing the most confident token at each step gives the continuation. Most fail at step one."""
        tokens = torch.full((1, len(target)), self.mask_id)
        for _ in target:
            scores = self._log_probabilities(context, tokens)[0]
            scores[:, self.mask_id] = -torch.inf
            confidence, best = (each.cpu() for each in scores.max(-1))
            at = int(confidence.masked_fill(tokens[0] != self.mask_id, -torch.inf).argmax())
            if best[at] != target[at]:
                return False
            tokens[0, at] = best[at]
        return True

    @torch.no_grad()
    def _log_probabilities(self, context: Sequence[int], tails: torch.Tensor) -> torch.Tensor:
        """[rows, L, V] at the continuation's positions."""
        ids = torch.cat([torch.tensor(context).expand(len(tails), -1), tails], 1)
        if self.cfg_scale:
            ids = torch.cat([ids, ids.masked_fill(torch.arange(ids.shape[1]) < len(context), self.mask_id)])
        first = len(context) - self.info.shift
        logits = self.model(ids.to(self.info.device)).logits[:, first : first + tails.shape[1]].float()
        return (guide(logits, self.cfg_scale) if self.cfg_scale else logits).log_softmax(-1)
