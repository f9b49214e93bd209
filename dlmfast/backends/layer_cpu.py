"""layer_reference.py's operations in C++, for fp32 on a CPU. Importing this fails where the extension was not built."""

from __future__ import annotations

import torch

from .. import _native
from . import layer_reference
from .cpu import simd_target
from .int8_reference import Quantized
from .layer_reference import Attention, int8_linear, linear, quantize

__all__ = ["Attention", "add_norm", "int8_linear", "linear", "quantize", "rope", "swiglu"]


def add_norm(
    residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float, int8: bool = False
) -> torch.Tensor | Quantized:
    out = torch.empty_like(residual)
    added = None if update is None else update.numpy()
    _native.add_norm(residual.numpy(), added, weight.detach().numpy(), eps, out.numpy(), torch.get_num_threads())
    return quantize(out) if int8 else out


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
    tokens, half = cos.shape
    if norms is not None or 2 * half < head_dim:
        return layer_reference.rope(packed, cos, sin, head_dim, cache, slot_mapping, norms, eps)
    if cache is None or slot_mapping is None:
        cache, slot_mapping = (
            packed.new_empty((2, 0, 1, head_dim)),
            torch.zeros(tokens, dtype=torch.int64, device="cpu"),
        )
    queries = packed.new_empty((1, packed.shape[1] // head_dim - 2 * cache.shape[1], tokens, head_dim))
    inputs = (each.numpy()[None] for each in (packed, cos, sin, slot_mapping))
    _native.rope(*inputs, queries.numpy(), *cache.numpy()[:, None], torch.get_num_threads())
    return queries[0].transpose(0, 1)


def swiglu(packed: torch.Tensor, int8: bool = False) -> torch.Tensor | Quantized:
    out = packed.new_empty((len(packed), packed.shape[1] // 2))
    _native.swiglu(packed.numpy(), out.numpy(), simd_target(), torch.get_num_threads())
    return quantize(out) if int8 else out
