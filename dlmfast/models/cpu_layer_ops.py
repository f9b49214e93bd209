"""layer_ops.py's three operations in C++, for fp32 on a CPU. Importing this fails where the extension was not built."""

from __future__ import annotations

import torch

from .. import _native
from ..backends.cpu import simd_target


def add_norm(residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float) -> torch.Tensor:
    out = torch.empty_like(residual)
    added = None if update is None else update.numpy()
    _native.add_norm(residual.numpy(), added, weight.detach().numpy(), eps, out.numpy(), torch.get_num_threads())
    return out


def rope(
    packed: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    keys: torch.Tensor | None = None,
    values: torch.Tensor | None = None,
    columns: torch.Tensor | None = None,
) -> torch.Tensor:
    rows, window, half = cos.shape
    if keys is None or values is None or columns is None:
        keys = values = packed.new_empty((rows, 0, 1, 2 * half))
        columns = torch.zeros((rows, window), dtype=torch.int64, device="cpu")
    queries = packed.new_empty((rows, packed.shape[-1] // (2 * half) - 2 * keys.shape[1], window, 2 * half))
    inputs = packed.numpy(), cos.numpy(), sin.numpy(), columns.numpy()
    _native.rope(*inputs, queries.numpy(), keys.numpy(), values.numpy(), torch.get_num_threads())
    return queries


def swiglu(packed: torch.Tensor) -> torch.Tensor:
    out = packed.new_empty((*packed.shape[:-1], packed.shape[-1] // 2))
    _native.swiglu(packed.numpy(), out.numpy(), simd_target(), torch.get_num_threads())
    return out
