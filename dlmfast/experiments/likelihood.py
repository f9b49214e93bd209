"""The log-likelihood of a continuation under a masked diffusion model, as LLaDA estimates it (arXiv 2502.09992)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..evaluation.settings import Settings
from ..models.info import ModelInfo
from ..ops.buffers import BAD_LOGITS_CAUSE
from ..sampling.sampler import guide


@dataclass(frozen=True)
class Scorer:
    """A context must hold at least one token: Dream predicts each position from the one before it."""

    model: Any
    info: ModelInfo
    mask_id: int
    settings: Settings  # of these, batch_size, cfg_scale, block_length and banned_ids apply

    def estimate(self, context: Sequence[int], target: Sequence[int], draws: int, rng: np.random.Generator) -> float:
        """A lower bound. Each draw masks k of the L tokens, and scales their log-probability by L / k."""
        length = len(target)
        draws = 1 if length == 1 else draws
        # Each k is uniform, and together they cover 1 to L evenly, which lowers the variance.
        counts = 1 + ((np.arange(draws) + rng.random()) * length / draws).astype(np.int64).clip(max=length - 1)
        masks = rng.permuted(np.arange(length) < counts[:, None], axis=1)
        # A short continuation has few masks, and each needs its pass only once.
        distinct, repeats = np.unique(masks, axis=0, return_counts=True)
        truth, total, size = torch.tensor(target), 0.0, self.settings.batch_size
        for start in range(0, len(distinct), size):
            masked = torch.from_numpy(distinct[start : start + size])
            scores = self._log_probabilities(context, truth.masked_fill(masked, self.mask_id))
            picked = scores.gather(-1, truth.to(scores.device).expand(len(masked), -1)[..., None])[..., 0].cpu()
            means = picked.double().masked_fill(~masked, 0).sum(1) / masked.sum(1)
            total += float(means.numpy() @ repeats[start : start + size])
        return total * length / draws

    def is_greedy(self, context: Sequence[int], target: Sequence[int]) -> bool:
        """Whether committing the most confident token at each step gives the continuation. Most fail at step one."""
        tokens = torch.full((1, len(target)), self.mask_id)
        for _ in target:
            scores = self._log_probabilities(context, tokens)[0]
            scores[:, [self.mask_id, *self.settings.banned_ids]] = -torch.inf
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
        if scale := self.settings.cfg_scale:
            ids = torch.cat([ids, ids.masked_fill(torch.arange(ids.shape[1]) < len(context), self.mask_id)])
        blocks = {"block_length": self.settings.block_length} if self.info.decoding.block_causal else {}
        first = len(context) - self.info.shift
        logits = self.model(ids.to(self.info.device), **blocks).logits[:, first : first + tails.shape[1]].float()
        scores = (guide(logits, scale + 1) if scale else logits).log_softmax(-1)
        # NaN, +inf and a row of -inf all make the row NaN. As in `decode`, only masked positions matter.
        bad = scores.isnan().any(-1).cpu() & (tails == self.mask_id)
        if bad.any():
            raise ValueError(
                f"the model's logits at token {int(bad.nonzero()[0, 1])} of a continuation {BAD_LOGITS_CAUSE}"
            )
        return scores
