"""Float weights, in the layout that multiplies fastest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...ops.int8 import Matrix
from ...ops.interface import Backend
from ...utils import allocator, onednn
from .base import Linear, frozen

PACK_FROM = onednn.MIN_WEIGHTS


class FloatLinear(Linear):
    """On a CPU the weight is packed for oneDNN, in place of the plain one. Copies, casts and saves see a plain one.

    MKL's packed products are faster on Intel, but a packing is for one number of rows, and cannot be undone.
    """

    holds_experts = True

    def __init__(self, matrix: Matrix, bias: torch.Tensor | None, dtype: torch.dtype) -> None:
        super().__init__((_packed(matrix[0]), None), bias, dtype)

    @staticmethod
    def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Matrix:
        return allocator.empty(shape, dtype, device), None

    @staticmethod
    def write(matrix: Matrix, weight: torch.Tensor) -> None:
        matrix[0].copy_(weight.detach())

    def forward(self, x: Any, backend: Backend) -> torch.Tensor:
        if self.weight.is_mkldnn:
            return onednn.linear(x, self.weight, self.bias)
        return backend.linear(x, self.weight, self.bias)

    def write_rows(self, start: int, weight: torch.Tensor) -> None:
        """Only a packed weight, so none on a GPU, moves."""
        plain = self._plain()
        plain[start : start + len(weight)] = weight.detach()
        if self.weight.is_mkldnn:
            self.weight = frozen(_packed(plain))

    def _plain(self) -> torch.Tensor:
        return self.weight.to_dense() if self.weight.is_mkldnn else self.weight.detach()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Linear:
        self.weight = frozen(self._plain())
        super()._apply(fn)
        self.weight = frozen(_packed(self._plain()))
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return FloatLinear, ((self._plain(), None), None if self.bias is None else self.bias.detach(), self.dtype)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight"] = self._plain()

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.weight = frozen(self._plain())
        super()._load_from_state_dict(*args, **kwargs)
        self.weight = frozen(_packed(self._plain()))


def _packed(weight: torch.Tensor) -> torch.Tensor:
    if not weight.is_cpu or weight.numel() < PACK_FROM or not onednn.is_faster(weight.dtype):
        return weight
    return torch.ops.mkldnn._reorder_linear_weight(weight, None)
