"""The one transformer, which runs every family."""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ..ops import backends
from ..ops.interface import Backend
from ..utils.checks import OutsideVocabulary, integer
from .architecture import read_architecture
from .families import FAMILIES
from .formats.base import frozen
from .forward_batch import ForwardBatch, Segment, forward_batch, pack
from .layer import Layer, Pass
from .origin import Origin
from .update import update_weights
from .weights import Weights


class Output(NamedTuple):
    logits: torch.Tensor


class Transformer(nn.Module):
    """For inference only. It holds no state between calls, so threads may share it."""

    def __init__(self, config: Mapping[str, Any], weights: Weights) -> None:
        super().__init__()
        self.config = SimpleNamespace(**config)
        self.arch = arch = read_architecture(config)
        self.quantize = weights.quantize
        self.weights_version = 0  # counts the calls of `update_weights`, which void all cached keys
        self.adapter: str | None = None  # the folder of the adapter that `load` merged
        self.origin = Origin()
        # The head is the largest matrix, so it is built first, while there is room for its temporary copies.
        # A tied head multiplies by the embedding itself, unless it is quantised.
        own_head = self.quantize or not arch.tied_head
        head = weights.linear([arch.name("embedding" if arch.tied_head else "head")]) if own_head else None
        self.embedding: Any = weights.embedding(arch.name("embedding"))
        self.layers: Any = nn.ModuleList(Layer(arch, index, weights) for index in range(arch.layers))
        self.final_norm = frozen(weights.vector(arch.name("final_norm")))
        self.head: Any = head
        self.training = False

    @property
    def device(self) -> torch.device:
        return self.final_norm.device

    @property
    def dtype(self) -> torch.dtype:
        return self.final_norm.dtype

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, block_length: int | None = None
    ) -> Output:
        """Logits [batch, length, V] as the official class gives them, so unshifted. The mask is 1 at real tokens.

        A block-causal model attends by blocks of `block_length`, counted from each row's first real token. Where
        the context is token-causal, a row's last `block_length` real tokens are the open block.
        """
        # The pass is planned in numpy and runs our own fused kernels, so torch.compile must leave it as it is.
        run = torch.compiler.disable(self._forward) if torch.compiler.is_compiling() else self._forward
        return run(input_ids, attention_mask, block_length)

    def update_weights(self, named_tensors: Any, *, peft_config: Any = None, merged: bool | None = None) -> None:
        """Replaces weights in place, from a trainer's model or tensors. After a ValueError nothing has changed.

        `peft_config` and `merged` say what a PEFT model's state dict does not; docs/training.md has the rules.
        """
        update_weights(self, named_tensors, peft_config, merged)
        self.weights_version += 1

    @torch.no_grad()
    def logits(self, batch: ForwardBatch, backend: Backend) -> torch.Tensor:
        """[M, V]. With the triton back end there is no host read, and no shape that depends on a value."""
        arch, backend = self.arch, backend.for_layers(self.device, self.dtype)
        # Under a caller's autocast the products would change dtype, and no longer match the cache.
        with torch.autocast(self.device.type, enabled=False):
            x, update = self.embedding(batch.input_ids), None
            attend = backend.attention(batch.spans[0], batch.slot_table, batch.key_counts, batch.max_queries[0])
            scales = arch.yarn.query_scales(batch.positions).to(self.dtype)[:, None, None] if arch.yarn else None
            shared = Pass(batch, backend, *self._rotation(batch.positions), attend, scales)
            caches = batch.kv_cache
            if caches is None:  # then each layer's keys and values overwrite those of the layer before
                caches = [x.new_empty((2, arch.kv_heads, len(x), arch.head_dim))] * arch.layers
            for layer, cache in zip(self.layers, caches, strict=True):
                x, update = layer(x, update, cache, shared)
            return self._head(x, update, backend)

    def _head(self, x: torch.Tensor, update: torch.Tensor | None, backend: Backend) -> torch.Tensor:
        head, eps = self.head, self.arch.norm_eps
        if not len(x):  # the pass only fills the cache
            return x.new_empty((0, self.arch.vocab))
        normed: Any = backend.add_norm(x, update, self.final_norm, eps, head is not None and head.takes_int8)
        return backend.linear(normed, self.embedding.weight, None) if head is None else head(normed, backend)

    def _rotation(self, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        # Computed for each pass: a stored table would have a length limit, and `.to(bfloat16)` would round it.
        size = self.arch.rotary_dim
        exponents = torch.arange(0, size, 2, dtype=torch.float32, device=positions.device) / size
        # Not `theta ** exponents`, which in older torch copies theta to the device, and so cannot be captured.
        frequencies = torch.pow(self.arch.rope_theta, exponents).reciprocal()
        if self.arch.yarn is not None:
            frequencies = self.arch.yarn.stretch(frequencies, self.arch.rope_theta)
        angles = positions[..., None] * frequencies
        wide = FAMILIES[self.arch.family].rope_in_fp32
        dtype = torch.promote_types(self.dtype, torch.float32) if wide else self.dtype
        return angles.cos().to(dtype), angles.sin().to(dtype)

    def _forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None, block_length: Any) -> Output:
        self._check_ids(input_ids, attention_mask)
        decoding = self.arch.decoding
        if block_length is not None and not decoding.block_causal:
            raise ValueError(f"block_length is for block-causal models, and {self.arch.family} has full attention")
        block = decoding.block_length if block_length is None else integer("block_length", block_length, 1)
        real = np.ones(input_ids.shape, bool) if attention_mask is None else (attention_mask != 0).cpu().numpy()
        # Attention sees a row's first tokens, so the real ones move to the front.
        order = np.argsort(~real, axis=1, kind="stable")
        grid, open_block = (1, block) if decoding.token_causal else (block * decoding.block_causal, 0)
        segments = [
            Segment(ids[at], 0, max(count, 1), np.argsort(at).tolist(), None, grid, open_block=open_block)
            for ids, at, count in zip(input_ids.cpu().numpy(), order, real.sum(1), strict=True)
        ]
        batch = forward_batch(pack(segments), self.device)
        if not decoding.block_causal:
            # The official classes number the padding too.
            batch = batch._replace(positions=torch.from_numpy(order.ravel()).to(self.device))
        return Output(self.logits(batch, backends.default(self.device)).unflatten(0, input_ids.shape))

    def _check_ids(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None) -> None:
        if input_ids.ndim != 2 or not input_ids.numel() or input_ids.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"input_ids must be integers [batch, length], not {input_ids.dtype} {list(input_ids.shape)}"
            )
        if input_ids.min() < 0 or input_ids.max() >= self.arch.vocab:
            raise OutsideVocabulary(f"input_ids holds an id outside the vocabulary of {self.arch.vocab} tokens")
        if attention_mask is not None and getattr(attention_mask, "shape", None) != input_ids.shape:
            raise ValueError(f"attention_mask must be a tensor with the shape of input_ids, {list(input_ids.shape)}")
