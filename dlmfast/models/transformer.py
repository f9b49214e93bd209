"""One bidirectional transformer for LLaDA and Dream."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import nn

from .. import backends
from .architecture import Architecture, read_architecture
from .forward_batch import ForwardBatch, Segment, pack
from .int8_linear import Int8Linear
from .linear import frozen


class Weights(Protocol):
    """Supplies the parts by their official module names: from a checkpoint, or from an official model object."""

    def vector(self, name: str) -> torch.Tensor: ...
    def embedding(self, name: str) -> nn.Module: ...
    def linear(self, names: Sequence[str]) -> nn.Module:
        """One layer whose outputs are those of the named ones, side by side."""


class Output(NamedTuple):
    logits: torch.Tensor


class Layer(nn.Module):
    def __init__(self, arch: Architecture, index: int, weights: Weights) -> None:
        super().__init__()

        def linear(*roles: str) -> nn.Module:
            return weights.linear([arch.name(role, index) for role in roles])

        self.attention_norm = frozen(weights.vector(arch.name("attention_norm", index)))
        # The last layer needs keys and values of all tokens, but queries of few, so its queries stand apart.
        self.query = linear("query") if index == arch.layers - 1 else None
        self.qkv = linear("query", "key", "value") if self.query is None else linear("key", "value")
        self.out = linear("out")
        self.mlp_norm = frozen(weights.vector(arch.name("mlp_norm", index)))
        self.gate_up = linear("gate", "up")
        self.down = linear("down")


class Transformer(nn.Module):
    """For inference only. It holds no state between calls, so threads may share it."""

    def __init__(self, config: Mapping[str, Any], weights: Weights) -> None:
        super().__init__()
        self.config = SimpleNamespace(**config)
        self.arch = arch = read_architecture(config)
        self.embedding = weights.embedding(arch.name("embedding"))
        self.layers: Any = nn.ModuleList(Layer(arch, index, weights) for index in range(arch.layers))
        self.final_norm = frozen(weights.vector(arch.name("final_norm")))
        self.head = None if arch.tied_head else weights.linear([arch.name("head")])
        self.training = False

    @property
    def device(self) -> torch.device:
        return self.final_norm.device

    @property
    def dtype(self) -> torch.dtype:
        return self.final_norm.dtype

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None) -> Output:
        """Logits [batch, length, V] as the official class gives them, so unshifted. The mask is 1 at real tokens."""
        if input_ids.ndim != 2 or not input_ids.numel() or input_ids.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"input_ids must be integers [batch, length], not {input_ids.dtype} {list(input_ids.shape)}"
            )
        if input_ids.min() < 0 or input_ids.max() >= self.arch.vocab:
            raise ValueError(f"input_ids holds an id outside the vocabulary of {self.arch.vocab} tokens")
        if attention_mask is not None and getattr(attention_mask, "shape", None) != input_ids.shape:
            raise ValueError(f"attention_mask must be a tensor with the shape of input_ids, {list(input_ids.shape)}")
        real = np.ones(input_ids.shape, bool) if attention_mask is None else (attention_mask != 0).cpu().numpy()
        # Attention sees a row's first tokens, so the real ones move to the front. Each keeps its position.
        order = np.argsort(~real, axis=1, kind="stable")
        rows = zip(input_ids.cpu().numpy(), order, real.sum(1), strict=True)
        arrays = pack([Segment(ids[at], 0, max(count, 1), np.argsort(at)) for ids, at, count in rows])
        arrays[1] = order.ravel()
        tensors: list[Any] = [torch.from_numpy(array).to(self.device) for array in arrays]
        batch = ForwardBatch._make([*tensors, (order.shape[1], order.shape[1]), None])
        backend = backends.resolve("auto", self.device).name if self.device.type in ("cpu", "cuda") else "torch"
        return Output(self.logits(batch, backend).unflatten(0, input_ids.shape))

    @torch.no_grad()
    def logits(self, batch: ForwardBatch, backend: str) -> torch.Tensor:
        """[M, V]. With the triton back end there is no host read, and no shape that depends on a value."""
        ops = backends.layer_ops(backend, self.device, self.dtype)
        # Under a caller's autocast the products would change dtype, and no longer match the cache.
        with torch.autocast(self.device.type, enabled=False):
            hidden = self._hidden(batch, ops)
            return ops.linear(hidden, self.embedding.weight, None) if self.head is None else self.head(hidden, ops)

    def _hidden(self, batch: ForwardBatch, ops: ModuleType) -> Any:
        arch, int8 = self.arch, isinstance(self.layers[0].qkv, Int8Linear)
        x, update = self.embedding(batch.input_ids), None
        cos, sin = self._rotation(batch.positions)
        attention = ops.Attention(batch.spans[0], batch.key_counts, batch.max_queries[0])
        # Without a cache, each layer's keys and values overwrite those of the layer before.
        scratch = x.new_empty((2, arch.kv_heads, len(x), arch.head_dim)) if batch.kv_cache is None else None
        caches = [scratch] * arch.layers if batch.kv_cache is None else batch.kv_cache

        for layer, cache in zip(self.layers, caches, strict=True):
            normed = ops.add_norm(x, update, layer.attention_norm, arch.norm_eps, int8)
            queries = ops.rope(layer.qkv(normed, ops), cos, sin, arch.head_dim, cache, batch.slot_mapping)
            if layer.query is not None:
                x, cos, sin, key_counts = (each[batch.logits_indices] for each in (x, cos, sin, batch.key_counts))
                normed = ops.add_norm(x, None, layer.attention_norm, arch.norm_eps, int8)
                queries = ops.rope(layer.query(normed, ops), cos, sin, arch.head_dim)
                attention = ops.Attention(batch.spans[1], key_counts, batch.max_queries[1])
            update = layer.out(attention(queries, *cache), ops)
            normed = ops.add_norm(x, update, layer.mlp_norm, arch.norm_eps, int8)
            update = layer.down(ops.swiglu(layer.gate_up(normed, ops), int8), ops)
        return ops.add_norm(x, update, self.final_norm, arch.norm_eps, int8)

    def _rotation(self, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        # Computed for each pass: a stored table would have a length limit, and `.to(bfloat16)` would round it.
        size = self.arch.head_dim
        exponents = torch.arange(0, size, 2, dtype=torch.float32, device=positions.device) / size
        # Not `theta ** exponents`, which in older torch copies theta to the device, and so cannot be captured.
        angles = positions[..., None] * torch.pow(self.arch.rope_theta, exponents).reciprocal()
        # LLaDA rotates in fp32, Dream in the model's dtype.
        dtype = self.dtype if self.arch.family == "dream" else torch.promote_types(self.dtype, torch.float32)
        return angles.cos().to(dtype), angles.sin().to(dtype)
