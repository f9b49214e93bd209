"""Where a transformer's parts come from: a checkpoint, random numbers, or an official model object."""

from __future__ import annotations

import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import nn

from .int8_linear import Int8Linear
from .linear import Linear

QUANTIZATIONS = ("int8",)

_WRAPPERS = re.compile(r"(?<![^.])(?:module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def official_name(name: str) -> str:
    """A tensor's name without what DataParallel, torch.compile, FSDP and activation checkpointing add to it."""
    return _WRAPPERS.sub("", name)


def is_derived(name: str) -> bool:
    """Whether a tensor follows from the config, as RoPE's frequencies do, which older checkpoints carry."""
    return name.endswith("inv_freq")


class Weights(ABC):
    """Builds each part from the tensors of its official modules. A subclass supplies the tensors."""

    shapes: dict[str, tuple[int, ...]]
    device: torch.device
    dtype: torch.dtype
    quantize: str | None = None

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
        if not self.quantize:
            return Linear(self._joined(weights), bias)
        starts = [0, *itertools.accumulate(self.shapes[name][0] for name in weights)]
        layer = Int8Linear.empty(starts[-1], self.shapes[weights[0]][1], bias, self.dtype, self.device)
        for name, start in zip(weights, starts, strict=False):
            layer.write_rows(start, self.tensor(name).to(self.device))
        return layer

    def _joined(self, names: Sequence[str]) -> torch.Tensor:
        heights = [self.shapes[name][0] for name in names]
        joined = torch.empty((sum(heights), *self.shapes[names[0]][1:]), dtype=self.dtype, device=self.device)
        for name, part in zip(names, joined.split(heights), strict=True):
            part.copy_(self.tensor(name))
        return joined
