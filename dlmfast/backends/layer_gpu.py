"""layer_reference.py's operations in Triton. Importing this fails where Triton is not installed."""

from __future__ import annotations

import functools
from types import SimpleNamespace

import torch

from ..kernels import matmul
from ..kernels.attention import Attention
from ..kernels.layer import add_norm, quantize, swiglu
from ..kernels.rope import rope
from .int8_reference import Quantized
from .layer_check import check_int8_kernels
from .selfcheck import Mismatch

__all__ = ["Attention", "add_norm", "int8_linear", "linear", "quantize", "rope", "swiglu"]

linear = torch.nn.functional.linear


def int8_linear(x: Quantized, weight: Quantized, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    if x[0].is_cuda:
        _check_int8_once(x[0].device)
    return matmul.int8_linear(x, weight, bias, dtype)


@functools.cache
def _check_int8_once(device: torch.device) -> None:
    """Apart from the other kernels' check, so that a float model does not wait for these to compile."""
    ops = SimpleNamespace(add_norm=add_norm, int8_linear=matmul.int8_linear, quantize=quantize, swiglu=swiglu)
    try:
        check_int8_kernels(ops, device, torch.bfloat16)
    except Mismatch as error:
        raise ValueError(f"the int8 kernels failed their check on {device} ({error}); run `dlmfast doctor`") from None
