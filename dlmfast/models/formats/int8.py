"""int8 weights, multiplied by int8 activations. dlmfast/ops/int8.py defines the arithmetic."""

from __future__ import annotations

import torch

from ...ops import backends
from ...ops.int8 import ROTATION, Matrix, Quantized
from ...ops.interface import Backend
from ...utils import allocator
from .base import Linear


class Int8Linear(Linear):
    takes_int8 = holds_experts = True

    @staticmethod
    def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Matrix:
        values = allocator.empty((*shape[:-1], shape[-1] + -shape[-1] % ROTATION), torch.int8, device)
        return values, values.new_empty(shape[:-1], dtype=torch.float32)

    @staticmethod
    def write(matrix: Matrix, weight: torch.Tensor) -> None:
        (values, scales), device = matrix, matrix[0].device
        assert scales is not None
        backend = backends.default(device).for_layers(device, weight.dtype)
        backend.quantize_into(weight.detach(), Quantized(values, scales))

    def forward(self, x: torch.Tensor | Quantized, backend: Backend) -> torch.Tensor:
        assert self.scale is not None
        x = backend.quantize(x) if isinstance(x, torch.Tensor) else x
        return backend.int8_linear(x, Quantized(self.weight, self.scale), self.bias, self.dtype)

    @staticmethod
    def inputs(x: torch.Tensor, backend: Backend) -> Quantized:
        return backend.quantize(x)
