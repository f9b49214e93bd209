"""Tells, before a model is loaded, whether its weights will fit."""

from __future__ import annotations

import math
from collections import Counter

import torch

from ..models.architecture import Architecture
from ..models.formats import FORMATS
from ..utils.memory import free_bytes


class ModelTooLarge(ValueError, MemoryError, torch.cuda.OutOfMemoryError):
    """A ValueError, like every refusal, that a handler for running out of memory also catches."""


def check_fit(arch: Architecture, device: torch.device, dtype: torch.dtype, quantize: str | None) -> float:
    """Returns the bytes that are free."""
    if (free := free_bytes(device)) < weight_bytes(arch, dtype, quantize):
        raise too_large(arch, device, dtype, quantize, free)
    return free


def too_large(
    arch: Architecture, device: torch.device, dtype: torch.dtype, quantize: str | None, free: float
) -> ModelTooLarge:
    def size(count: float) -> str:
        return f"{count / 1e9:.1f} GB" if count >= 1e8 else f"{count / 1e6:.1f} MB"

    kind = f"{quantize} (--quantize {quantize})" if quantize else str(dtype).removeprefix("torch.")
    choices = [f"--dtype bfloat16 needs {size(weight_bytes(arch, torch.bfloat16, quantize))}"] * (dtype.itemsize > 2)
    if not quantize:
        choices.append(f'--quantize int8 (quantize="int8") needs {size(weight_bytes(arch, dtype, "int8"))}')
    return ModelTooLarge(
        f"the model does not fit in memory: its weights take {size(weight_bytes(arch, dtype, quantize))} as {kind}, "
        f"and {device} has {size(free)} free; {', and '.join(choices) or 'free some, or choose another device'}"
    )


def weight_bytes(arch: Architecture, dtype: torch.dtype, quantize: str | None) -> int:
    shapes = arch.shapes()
    if not quantize:
        return sum(map(math.prod, shapes.values())) * dtype.itemsize
    # The embedding stays in floats, so a tied head takes room of its own.
    embedding = shapes.pop(f"{arch.name('embedding')}.weight")
    shapes[f"{arch.name('head')}.weight"] = embedding
    matrices = [shape for shape in shapes.values() if len(shape) == 2]
    floats = math.prod(embedding) + sum(shape[0] for shape in shapes.values() if len(shape) == 1)
    return floats * dtype.itemsize + sum(
        FORMATS[quantize].nbytes(shape, dtype) * n for shape, n in Counter(matrices).items()
    )
