"""What a weight format implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, TypeVar

import torch
from torch import nn

from ...ops.int8 import Matrix, Quantized
from ...ops.interface import Backend

AnyLinear = TypeVar("AnyLinear", bound="Linear")


def frozen(tensor: torch.Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def part(matrix: Matrix, at: int | slice | tuple[int, slice]) -> Matrix:
    """A view of some outputs, or of one expert's."""
    return matrix[0][at], None if matrix[1] is None else matrix[1][at]


class Linear(nn.Module, ABC):
    """A linear layer in one format. Its products have the model's `dtype`."""

    # Whether it multiplies int8 activations, which the kernel before it then writes in place of floats.
    takes_int8: ClassVar[bool] = False
    # Whether `Backend.mix` can multiply by it.
    holds_experts: ClassVar[bool] = False

    def __init__(self, matrix: Matrix, bias: torch.Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.dtype = frozen(matrix[0]), dtype
        self.scale = None if matrix[1] is None else frozen(matrix[1])
        self.bias = None if bias is None else frozen(bias)

    @staticmethod
    @abstractmethod
    def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Matrix:
        """Room for float weights of `shape`, which is [outputs, inputs] or [experts, outputs, inputs]."""

    @staticmethod
    @abstractmethod
    def write(matrix: Matrix, weight: torch.Tensor) -> None:
        """Stores floats [outputs, inputs], of any type and from any device, in a `part` with as many outputs."""

    @abstractmethod
    def forward(self, x: torch.Tensor | Quantized, backend: Backend) -> torch.Tensor: ...

    @staticmethod
    def inputs(x: torch.Tensor, backend: Backend) -> torch.Tensor | Quantized:
        """Floats in the form that the format multiplies, for several layers to share."""
        return x

    @classmethod
    def of(cls: type[AnyLinear], weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype) -> AnyLinear:
        cls.write(matrix := cls.allocate(weight.shape, dtype, weight.device), weight)
        return cls(matrix, bias, dtype)

    @classmethod
    def nbytes(cls, shape: tuple[int, ...], dtype: torch.dtype) -> int:
        return sum(each.nbytes for each in cls.allocate(shape, dtype, torch.device("meta")) if each is not None)

    def write_rows(self, start: int, weight: torch.Tensor) -> None:
        """Replaces the weights of the outputs from `start` on, in place."""
        self.write(part((self.weight, self.scale), slice(start, start + len(weight))), weight)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Linear:
        # A cast changes the type of the outputs, and must not round the scales.
        probe = fn(torch.empty(0, dtype=self.dtype, device=self.weight.device))
        self.weight, self.dtype = frozen(fn(self.weight.detach())), probe.dtype
        self.scale = None if self.scale is None else frozen(self.scale.to(probe.device))
        self.bias = None if self.bias is None else frozen(fn(self.bias.detach()))
        return self
