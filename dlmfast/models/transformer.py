"""One bidirectional transformer for LLaDA and Dream. Shapes: R rows, W tokens in a pass, T keys, N rows read."""

from __future__ import annotations

import importlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from .. import backends
from . import layer_ops
from .architecture import Architecture, read_architecture
from .linear import frozen


class Weights(Protocol):
    """Supplies the parts by their official module names: from a checkpoint, or from an official model object."""

    def vector(self, name: str) -> torch.Tensor: ...
    def embedding(self, name: str) -> nn.Module: ...
    def linear(self, names: Sequence[str]) -> nn.Module:
        """One layer whose outputs are those of the named ones, side by side."""


@dataclass
class Window:
    """The tokens of one forward pass, and what is wanted of it."""

    ids: torch.Tensor  # [R, W]
    positions: torch.Tensor  # [R, W]; also the column of each token's key and value
    visible: torch.Tensor | None = None  # [R, T] bool: the keys that are not padding
    read: torch.Tensor | None = None  # [R, N] into the R * W tokens: the last layer runs on these alone
    keep: torch.Tensor | None = None  # [M] into those R * N: after its attention, on these alone
    cache: torch.Tensor | None = None  # [layers, 2, slots, KV heads, capacity, head size]
    fill: torch.Tensor | None = None  # [R]: a whole-sequence pass stores its keys and values in these slots
    reuse: int = 0  # T, when the pass instead attends to slots 0 to R - 1 and overwrites its own columns there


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
        """Logits [R, W, V] as the official class returns them; Dream's are not shifted. Mask: 1 for a real token."""
        if input_ids.ndim != 2 or not input_ids.numel() or input_ids.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"input_ids must be integers [batch, length], not {input_ids.dtype} {list(input_ids.shape)}"
            )
        if input_ids.min() < 0 or input_ids.max() >= self.arch.vocab:
            raise ValueError(f"input_ids holds an id outside the vocabulary of {self.arch.vocab} tokens")
        if attention_mask is not None and getattr(attention_mask, "shape", None) != input_ids.shape:
            raise ValueError(f"attention_mask must be a tensor with the shape of input_ids, {list(input_ids.shape)}")
        visible = None if attention_mask is None or attention_mask.all() else attention_mask.to(self.device) != 0
        positions = torch.arange(input_ids.shape[1], device=self.device).repeat(len(input_ids), 1)
        backend = backends.resolve("auto", self.device).name if self.device.type in ("cpu", "cuda") else "torch"
        return Output(self.logits(Window(input_ids.to(self.device), positions, visible), backend))

    @torch.no_grad()
    def logits(self, window: Window, backend: str) -> torch.Tensor:
        """[M, V] with `window.keep`, else [R, W, V]. No host read, and no shape that depends on a value."""
        # Under a caller's autocast the products would change dtype, and no longer match the cache.
        with torch.autocast(self.device.type, enabled=False):
            hidden = self._hidden(window, layer_ops_for(backend, self.device, self.dtype))
            return nn.functional.linear(hidden, self.embedding.weight) if self.head is None else self.head(hidden)  # type: ignore[arg-type]

    def _hidden(self, window: Window, ops: ModuleType) -> torch.Tensor:
        arch, (rows, width), cache = self.arch, window.ids.shape, window.cache
        x, update = self.embedding(window.ids), None
        cos, sin = self._rotation(window.positions)
        bias = None
        if window.visible is not None:
            bias = x.new_zeros(window.visible.shape).masked_fill_(~window.visible, -math.inf)[:, None, None]
        fresh = x.new_empty((2, rows, arch.kv_heads, 0 if window.reuse else width, arch.head_size))

        for index, layer in enumerate(self.layers):
            keys, values = cache[index, :, :rows] if cache is not None and window.reuse else fresh
            normed = ops.add_norm(x, update, layer.attention_norm, arch.norm_eps)
            queries = ops.rope(layer.qkv(normed), cos, sin, keys, values, window.positions)
            if cache is not None and window.fill is not None:
                cache[index, :, :, :, :width].index_copy_(1, window.fill, fresh)
            if layer.query is not None:
                if window.read is not None:
                    x, normed, cos, sin = (each.flatten(0, 1)[window.read] for each in (x, normed, cos, sin))
                queries = ops.rope(layer.query(normed), cos, sin)
            attended = _attend(
                queries, keys[:, :, : window.reuse or width], values[:, :, : window.reuse or width], bias
            )
            if layer.query is not None and window.keep is not None:
                x, attended = x.flatten(0, 1)[window.keep], attended.flatten(0, 1)[window.keep]
            normed = ops.add_norm(x, layer.out(attended), layer.mlp_norm, arch.norm_eps)
            update = layer.down(ops.swiglu(layer.gate_up(normed)))
        return ops.add_norm(x, update, self.final_norm, arch.norm_eps)

    def _rotation(self, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        # Computed for each pass: a stored table would have a length limit, and `.to(bfloat16)` would round it.
        size = self.arch.head_size
        exponents = torch.arange(0, size, 2, dtype=torch.float32, device=positions.device) / size
        # Not `theta ** exponents`, which in older torch copies theta to the device, and so cannot be captured.
        angles = positions[..., None] * torch.pow(self.arch.rope_theta, exponents).reciprocal()
        # LLaDA rotates in fp32, Dream in the model's dtype.
        dtype = self.dtype if self.arch.family == "dream" else torch.promote_types(self.dtype, torch.float32)
        return angles.cos().to(dtype), angles.sin().to(dtype)


def _attend(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    rows, heads, width, size = queries.shape
    # With no causal mask, the query heads that share a KV head are just more queries of it: nothing is repeated.
    grouped = queries.reshape(rows, keys.shape[1], -1, size)
    attended = nn.functional.scaled_dot_product_attention(grouped, keys, values, attn_mask=bias)
    return attended.unflatten(2, (-1, width)).permute(0, 3, 1, 2, 4).reshape(rows, width, heads * size)


def layer_ops_for(backend: str, device: torch.device, dtype: torch.dtype) -> ModuleType:
    """The back end's fused layer operations, where it has them for this dtype."""
    if backend == "triton" and dtype != torch.float64:
        return importlib.import_module("..kernels.layer", __package__)
    if backend == "cpu" and device.type == "cpu" and dtype == torch.float32:
        return importlib.import_module(".cpu_layer_ops", __package__)
    return layer_ops
