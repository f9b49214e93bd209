"""A linear layer that keeps its one copy of the weight in the layout that multiplies fastest."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ..backends import onednn

PACK_FROM = onednn.MIN_WEIGHTS


def frozen(tensor: torch.Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class Linear(nn.Module):
    """On a CPU the weight is packed for oneDNN, in place of the plain one. Copies, casts and saves see a plain one.

    MKL's packed products are faster on Intel, but a packing is for one number of rows, and cannot be undone.
    """

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> None:
        super().__init__()
        self.weight = frozen(_packed(weight))
        self.bias = None if bias is None else frozen(bias)

    def forward(self, x: torch.Tensor, ops: ModuleType) -> torch.Tensor:
        if self.weight.is_mkldnn:
            return onednn.linear(x, self.weight, self.bias)
        return ops.linear(x, self.weight, self.bias)

    def write_rows(self, start: int, weight: torch.Tensor) -> None:
        """Replaces the weights of the outputs from `start` on. Only a packed weight, so none on a GPU, moves."""
        plain = self._plain()
        plain[start : start + len(weight)] = weight.detach()
        if self.weight.is_mkldnn:
            self.weight = frozen(_packed(plain))

    def _plain(self) -> torch.Tensor:
        return self.weight.to_dense() if self.weight.is_mkldnn else self.weight.detach()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Linear:
        self.weight = frozen(_packed(fn(self._plain())))
        self.bias = None if self.bias is None else frozen(fn(self.bias.detach()))
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Linear, (self._plain(), None if self.bias is None else self.bias.detach())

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
