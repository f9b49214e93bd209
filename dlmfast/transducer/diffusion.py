"""A diffusion model's next-token logits: those of the first mask, with one block of masks after the context."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ..engine.wrapped_model import WrappedModel
from ..models.forward_batch import Segment, forward_batch, pack
from ..models.info import ModelInfo, unwrap
from ..models.official import SharedWeights
from ..models.transformer import Transformer
from ..ops import backends

_TOKENS_PER_PASS = 1 << 13


class DiffusionModel:
    def __init__(self, model: Any, info: ModelInfo, start: list[int], mask_id: int, block_length: int) -> None:
        self.info, self.start, self.masks = info, start, [mask_id] * block_length
        inner = unwrap(model)
        if info.decoding.block_causal and not isinstance(inner, Transformer):
            # The official forward pass cannot be given the blocks, so ours runs on its weights.
            weights = SharedWeights(inner)
            inner = Transformer(weights.config, weights)
        self.model = inner if isinstance(inner, Transformer) else WrappedModel(model, info)

    @torch.no_grad()
    def __call__(self, contexts: list[list[int]]) -> torch.Tensor:
        rows = [np.array(self.start + context + self.masks) for context in contexts]
        longest = max(map(len, rows))
        self.info.check_length(longest)
        size = max(1, _TOKENS_PER_PASS // longest)
        return torch.cat([self._logits(rows[first : first + size]) for first in range(0, len(rows), size)])

    def _logits(self, rows: list[np.ndarray]) -> torch.Tensor:
        block = len(self.masks)
        segments, decoding = [], self.info.decoding
        for row in rows:
            first_mask = len(row) - block
            if decoding.token_causal and first_mask:  # such a model predicts the next token without masks
                segments.append(Segment(row[:first_mask], 0, first_mask, [first_mask - 1], None, 1))
                continue
            grid = block * decoding.block_causal, decoding.grid_origin(first_mask)
            segments.append(Segment(row, 0, len(row), [first_mask], None, *grid, -self.info.shift))
        if isinstance(self.model, WrappedModel):
            return self.model(segments)
        device = self.info.device
        return self.model.logits(forward_batch(pack(segments), device), backends.default(device))
