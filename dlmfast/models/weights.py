"""Where a transformer's parts come from: a checkpoint, random numbers, or an official model object."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import nn

from ..utils import allocator
from .formats import FORMATS
from .formats.base import Linear, part


class Weights(ABC):
    """Builds each part from the tensors of its official modules. A subclass supplies the tensors."""

    shapes: dict[str, tuple[int, ...]]
    device: torch.device
    dtype: torch.dtype
    quantize: str | None = None

    @property
    def format(self) -> type[Linear]:
        return FORMATS[self.quantize]

    @abstractmethod
    def tensor(self, name: str) -> torch.Tensor:
        """On any device, and of any float type. The caller copies it."""

    def vector(self, name: str) -> torch.Tensor:
        return self._joined([f"{name}.weight"])

    def embedding(self, name: str) -> nn.Module:
        return nn.Embedding.from_pretrained(self._joined([f"{name}.weight"]))

    def linear(self, names: Sequence[str]) -> nn.Module:
        """One layer whose outputs are those of the named ones, side by side."""
        bias = self._joined([f"{name}.bias" for name in names]) if f"{names[0]}.bias" in self.shapes else None
        weights = [f"{name}.weight" for name in names]
        starts = [0, *itertools.accumulate(self.shapes[name][0] for name in weights)]
        matrix = self.format.allocate((starts[-1], self.shapes[weights[0]][1]), self.dtype, self.device)
        for name, rows in zip(weights, itertools.pairwise(starts), strict=True):
            self.format.write(part(matrix, slice(*rows)), self.tensor(name))
        return self.format(matrix, bias, self.dtype)

    def _joined(self, names: Sequence[str]) -> torch.Tensor:
        heights = [self.shapes[name][0] for name in names]
        joined = allocator.empty((sum(heights), *self.shapes[names[0]][1:]), self.dtype, self.device)
        for name, piece in zip(names, joined.split(heights), strict=True):
            piece.copy_(self.tensor(name))
        return joined
