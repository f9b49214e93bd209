"""The three fusable operations of a layer, in torch: the reference for kernels/layer.py and csrc/layer.cpp."""

from __future__ import annotations

import torch


def add_norm(residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """Adds `update` to `residual` in place, and returns the sum's RMSNorm."""
    if update is not None:
        residual += update
    x = residual.to(torch.promote_types(residual.dtype, torch.float32))
    # The official models cast back before they apply the weight.
    return (x * x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()).to(residual.dtype).mul_(weight)


def rope(
    packed: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    keys: torch.Tensor | None = None,
    values: torch.Tensor | None = None,
    columns: torch.Tensor | None = None,
) -> torch.Tensor:
    """Rotates queries and keys, writes keys and values to the cache, and returns the queries [rows, heads, W, D].

    `packed` [rows, W, ...] holds each token's query heads, then key heads, then value heads; either part may be
    absent. `cos` and `sin` are [rows, W, D / 2], and their dtype is the arithmetic's. `keys` and `values` are
    [rows, KV heads, capacity, D], and `columns` [rows, W] says where in them each token goes.
    """
    rows, window, half = cos.shape
    heads = packed.view(rows, window, -1, 2, half)
    kv_heads = 0 if keys is None else keys.shape[1]
    query_heads = heads.shape[2] - 2 * kv_heads
    x = heads[:, :, : query_heads + kv_heads].to(cos.dtype)
    sin = sin[:, :, None]
    rotated = x * cos[:, :, None, None]
    rotated[..., 0, :].sub_(x[..., 1, :] * sin)
    rotated[..., 1, :].add_(x[..., 0, :] * sin)
    rotated = rotated.to(packed.dtype).flatten(-2)
    if keys is not None and values is not None:
        row = torch.arange(rows, device=packed.device)[:, None]
        keys.transpose(1, 2)[row, columns] = rotated[:, :, query_heads:]
        values.transpose(1, 2)[row, columns] = heads[:, :, query_heads + kv_heads :].flatten(-2)
    return rotated[:, :, :query_heads].transpose(1, 2)


def swiglu(packed: torch.Tensor) -> torch.Tensor:
    """silu(gate) * up, for `packed` = [gate, up]."""
    gate, up = packed.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate).mul_(up)
