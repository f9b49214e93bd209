"""A linear layer with int8 weights. dlmfast/backends/int8_reference.py defines the arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

import torch
from torch import nn

from .. import backends
from ..backends.int8_reference import ROTATION, Quantized
from .linear import frozen

# Weights quantised at a time, so that the temporaries stay small.
PIECE = 1 << 22


class Int8Linear(nn.Module):
    """Quantises `weight` [outputs, inputs], and returns its products in `dtype`."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        outputs, inputs = weight.shape
        self.weight = frozen(weight.new_empty((outputs, inputs + -inputs % ROTATION), dtype=torch.int8))
        self.scale = frozen(weight.new_empty(outputs, dtype=torch.float32))
        self.bias = None if bias is None else frozen(bias)
        self.dtype = dtype
        self.write_rows(0, weight)

    @classmethod
    def empty(
        cls, outputs: int, inputs: int, bias: torch.Tensor | None, dtype: torch.dtype, device: torch.device
    ) -> Int8Linear:
        """A layer for `write_rows` to fill, so that its float weight need never be whole."""
        layer = cls(torch.empty((0, inputs), device=device), bias, dtype)
        layer.weight = frozen(layer.weight.new_empty((outputs, layer.weight.shape[1])))
        layer.scale = frozen(layer.scale.new_empty(outputs))
        return layer

    def forward(self, x: torch.Tensor | Quantized, ops: ModuleType) -> torch.Tensor:
        x = ops.quantize(x) if isinstance(x, torch.Tensor) else x
        return ops.int8_linear(x, (self.weight, self.scale), self.bias, self.dtype)

    def write_rows(self, start: int, weight: torch.Tensor) -> None:
        """Replaces the weights of the outputs from `start` on, in place, by these floats quantised."""
        device = self.weight.device
        ops = backends.layer_ops(backends.default_name(device), device, weight.dtype)
        height = max(1, PIECE // weight.shape[1])
        for first in range(0, len(weight), height):
            piece = weight[first : first + height].detach()
            rows = slice(start + first, start + first + len(piece))
            self.weight[rows], self.scale[rows] = ops.quantize(piece)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Int8Linear:
        # A cast changes the type of the outputs, and must not round the scales.
        probe = fn(self.scale.new_empty(0, dtype=self.dtype))
        self.dtype = probe.dtype
        self.weight, self.scale = frozen(fn(self.weight.detach())), frozen(self.scale.to(probe.device))
        self.bias = None if self.bias is None else frozen(fn(self.bias.detach()))
        return self
