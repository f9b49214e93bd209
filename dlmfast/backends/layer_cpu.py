"""layer_reference.py's operations in C++, on a CPU. Importing this fails where the extension was not built."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .. import _native
from . import onednn
from .cpu import as_numpy, simd_target
from .int8_reference import ROTATION, Quantized

__all__ = ["Attention", "add_norm", "int8_linear", "linear", "quantize", "rope", "swiglu"]


class Attention:
    def __init__(
        self, spans: torch.Tensor, slot_table: torch.Tensor, key_counts: torch.Tensor, max_queries: int
    ) -> None:
        self.plan = spans.numpy(), slot_table.numpy(), key_counts.numpy()

    def __call__(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        tokens, heads, head_dim = queries.shape
        out = queries.new_empty((tokens, heads * head_dim))
        _call(_native.attention, queries.contiguous(), keys, values, *self.plan, out)
        return out


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if onednn.is_emulated(weight.dtype):
        out = x.new_empty((x.shape[0], weight.shape[0]))
        _call(_native.matmul, x.contiguous(), None, weight.contiguous(), None, bias, out)
        return out
    # F.linear is as fast on up to three rows, and takes up to twice as long on 4 to 32.
    if x.shape[0] > 3 and weight.numel() >= onednn.MIN_WEIGHTS and onednn.is_faster(weight.dtype):
        return onednn.linear(x, weight, bias)
    return torch.nn.functional.linear(x, weight, bias)


def int8_linear(x: Quantized, weight: Quantized, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    out = x[0].new_empty((x[0].shape[0], weight[0].shape[0]), dtype=dtype)
    _call(_native.matmul, x[0].contiguous(), x[1], *weight, bias, out)
    return out


def quantize(x: torch.Tensor) -> Quantized:
    return _rowwise(_native.quantize, x.shape[1], True, x.contiguous())


def add_norm(
    residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float, int8: bool = False
) -> torch.Tensor | Quantized:
    """`residual` must be contiguous."""
    update = None if update is None else update.contiguous()
    return _rowwise(_native.add_norm, residual.shape[1], int8, residual, update, weight.contiguous(), eps)


def swiglu(packed: torch.Tensor, int8: bool = False) -> torch.Tensor | Quantized:
    return _rowwise(_native.swiglu, packed.shape[1] // 2, int8, packed.contiguous())


def rope(
    packed: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    head_dim: int,
    cache: torch.Tensor | None = None,
    slot_mapping: torch.Tensor | None = None,
    norms: torch.Tensor | None = None,
    eps: float = 0.0,
) -> torch.Tensor:
    kv_heads = 0 if cache is None else cache.shape[1]
    queries = packed.new_empty((packed.shape[0], packed.shape[1] // head_dim - 2 * kv_heads, head_dim))
    _call(_native.rope, packed.contiguous(), cos, sin, norms, eps, queries, cache, slot_mapping)
    return queries


def _rowwise(kernel: Callable[..., None], width: int, int8: bool, x: torch.Tensor, *arguments: Any) -> Any:
    """Runs a kernel that writes `width` values for each row of `x`, as floats or quantised."""
    tokens = x.shape[0]
    if int8:
        out = x.new_empty((tokens, width + -width % ROTATION), dtype=torch.int8)
        scales = x.new_empty(tokens, dtype=torch.float32)
    else:
        out, scales = x.new_empty((tokens, width)), None
    _call(kernel, x, *arguments, out, scales)
    return (out, scales) if int8 else out


def _call(kernel: Callable[..., None], *arguments: Any) -> None:
    arrays = [as_numpy(each) if isinstance(each, torch.Tensor) else each for each in arguments]
    kernel(*arrays, simd_target(), torch.get_num_threads())
