"""The operations of a transformer layer, in torch: the reference for layer_cpu.py and layer_gpu.py.

Activations are [T, width], for the T tokens of a pass. With `int8`, an operation returns its result quantised for
the product that follows; the kernels do that without writing the floats.
"""

from __future__ import annotations

import torch

from .attention_reference import Attention
from .int8_reference import Quantized, int8_linear, quantize

__all__ = ["Attention", "add_norm", "int8_linear", "linear", "quantize", "rope", "swiglu"]

linear = torch.nn.functional.linear


def add_norm(
    residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float, int8: bool = False
) -> torch.Tensor | Quantized:
    """Adds `update` to `residual` in place, and returns the sum's RMSNorm."""
    if update is not None:
        residual += update
    normed = _rms_norm(residual, weight, eps)
    return quantize(normed) if int8 else normed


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
    """Rotates queries and keys, writes keys and values to `cache`, and returns the queries [T, heads, head_dim].

    `packed` holds each token's query heads, then key heads, then value heads; the queries may be absent, or, with no
    `cache`, the rest. `cache` is [2, KV heads, slots, head_dim]. `cos` and `sin` are [T, r / 2], where only a head's
    first r channels turn; their dtype is the arithmetic's. `norms` [2, head_dim] are the weights of an RMSNorm that
    each query head and each key head gets first.
    """
    heads, half = packed.unflatten(1, (-1, head_dim)), cos.shape[1]
    kv_heads = 0 if cache is None else cache.shape[1]
    query_heads = heads.shape[1] - 2 * kv_heads
    x = heads[:, : query_heads + kv_heads]
    if norms is not None:
        x = _rms_norm(x, torch.cat([norms[0].expand(query_heads, -1), norms[1].expand(kv_heads, -1)]), eps)
    low, high, rest = x.to(cos.dtype).split([half, half, head_dim - 2 * half], dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1).to(packed.dtype)
    if cache is not None:
        cache[0, :, slot_mapping] = rotated[:, query_heads:].transpose(0, 1)
        cache[1, :, slot_mapping] = heads[:, query_heads + kv_heads :].transpose(0, 1)
    return rotated[:, :query_heads]


def swiglu(packed: torch.Tensor, int8: bool = False) -> torch.Tensor | Quantized:
    """silu(gate) * up, for `packed` = [gate, up]."""
    gate, up = packed.chunk(2, dim=-1)
    gated = torch.nn.functional.silu(gate).mul_(up)
    return quantize(gated) if int8 else gated


def _rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    # The official models cast back before they apply the weight.
    return (wide * wide.square().mean(-1, keepdim=True).add_(eps).rsqrt_()).to(x.dtype).mul_(weight)
