"""Forward passes of a wrapped model: an official object, a masked LM, or any callable from ids to logits."""

from __future__ import annotations

import functools
import itertools
import warnings
from typing import Any

import numpy as np
import torch
from torch import nn

from ..models import masked_lm
from ..models.forward_batch import Segment
from ..models.info import ModelInfo, unwrap
from ..models.transformer import Transformer
from ..utils.checks import OutsideVocabulary, token_id
from ..utils.cudnn import without_cudnn_attention


class WrappedModel:
    def __init__(self, model: Any, info: ModelInfo) -> None:
        self.model, self.info = model, info
        self.narrow = masked_lm.can_narrow(model)
        if isinstance(model, nn.Module) and any(
            isinstance(m, nn.Dropout) and m.training and m.p for m in model.modules()
        ):
            warnings.warn("the model's dropout is on, so its tokens are random; call model.eval()", stacklevel=5)

    @torch.no_grad()
    def __call__(self, segments: list[Segment]) -> torch.Tensor:
        """[M, V]: the logits that the segments want, end to end. Each is a whole sequence."""
        rows, wanted = [each.tokens for each in segments], [each.logit_offsets for each in segments]
        lengths = np.array([len(row) for row in rows])
        line = np.repeat(np.arange(len(rows)), [len(each) for each in wanted])
        offsets = np.fromiter(itertools.chain.from_iterable(wanted), np.int64, len(line))
        source = np.maximum(offsets + np.array([each.logit_shift for each in segments])[line], 0)
        if lengths.min() == lengths.max() or self._ignores_padding:
            return self._logits(rows, line, source)

        # Rows of unequal length go apart: padding is the one thing that could make a row differ from itself alone.
        parts, places = [], []
        for length in np.unique(lengths):
            members, mine = np.flatnonzero(lengths == length), np.flatnonzero(lengths[line] == length)
            alike = [rows[i] for i in members.tolist()]
            parts.append(self._logits(alike, np.searchsorted(members, line[mine]), source[mine]))
            places.append(mine)
        return torch.cat(parts)[torch.from_numpy(np.argsort(np.concatenate(places)))]

    def _logits(self, rows: list[np.ndarray], line: np.ndarray, source: np.ndarray) -> torch.Tensor:
        """Logits [len(line), V] at these lines and positions of the rows, which are padded on the right."""
        lengths = np.array([len(row) for row in rows])
        inside = np.arange(lengths.max()) < lengths[:, None]
        ids: np.ndarray = np.full(inside.shape, self.info.pad_id or 0, np.int64)
        ids[inside] = np.concatenate(rows)
        real = None if lengths.min() == lengths.max() else inside
        if self.narrow:
            index = torch.from_numpy(line * ids.shape[1] + source).to(self.info.device)
            return self._call(masked_lm.narrowed(self.model, index), ids, real, (1, len(index)))[0]
        return self._call(self.model, ids, real, ids.shape)[torch.from_numpy(line), torch.from_numpy(source)]

    def _call(self, model: Any, ids: np.ndarray, real: np.ndarray | None, shape: tuple[int, ...]) -> torch.Tensor:
        options = {}
        if real is not None:
            mask = torch.from_numpy(real).to(self.info.device)
            # Dream's official class hands its mask to SDPA unconverted, so it must be bool [R, 1, T, T].
            square = self.info.decoding.square_mask and not isinstance(unwrap(self.model), Transformer)
            options["attention_mask"] = mask[:, None, None].expand(-1, 1, ids.shape[1], -1) if square else mask.long()
        # A bare callable does not tell its vocabulary, so its ids can only be checked by what it does with them.
        largest = int(ids.max()) if self.info.vocab is None else 0
        try:
            with without_cudnn_attention(self.info.device):
                output = model(torch.from_numpy(ids).to(self.info.device), **options)
        except IndexError as error:
            if self.info.vocab is not None:
                raise
            raise OutsideVocabulary(
                f"the model raised IndexError ({error}) on {ids.shape[1]} tokens with ids up to {largest}; "
                "is an id outside its vocabulary, or the sequence too long?"
            ) from error
        logits = output[0] if type(output) is tuple else getattr(output, "logits", output)
        if not isinstance(logits, torch.Tensor) or logits.shape[:-1] != shape:
            got = list(logits.shape) if isinstance(logits, torch.Tensor) else f"a {type(logits).__name__}"
            raise ValueError(
                f"the model must return logits of shape [{shape[0]}, {shape[1]}, V], or an object with "
                f"such .logits; it returned {got}"
            )
        token_id("mask_id or the prompt's id", largest, logits.shape[-1])
        return logits

    @functools.cached_property
    def _ignores_padding(self) -> bool:
        """Older LLaDA classes accept attention_mask and drop it, so theirs must be shown to work."""
        if self.info.family is None:
            return self.info.model_type in masked_lm.WELL_BEHAVED
        ids = np.array([[1, 2, 3, 4, 0, 0, 0, 0], [1, 2, 3, 4, 4, 3, 2, 1]])
        try:
            first, second = self._call(self.model, ids, np.tile(np.arange(8) < 4, (2, 1)), ids.shape)[:, :4].float()
        except TypeError:  # it takes no attention_mask
            return False
        return torch.allclose(first, second, rtol=1e-6, atol=1e-6)
