"""Tells, before a model is loaded, whether its weights will fit."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from ..backends.int8_reference import ROTATION
from ..models.architecture import Architecture

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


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

    kind = "int8 (--quantize int8)" if quantize else str(dtype).removeprefix("torch.")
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
    return floats * dtype.itemsize + sum(rows * (columns + -columns % ROTATION + 4) for rows, columns in matrices)


def free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return max(0, min(_host_limits())) if device.type == "cpu" else math.inf


def _host_limits() -> Iterator[float]:
    import psutil

    memory = psutil.virtual_memory()
    if sys.platform != "linux":
        # macOS compresses memory and grows its swap on demand, so what is free now says little.
        yield memory.total
        return
    yield memory.available + psutil.swap_memory().free
    process = psutil.Process()
    if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        yield limit - process.memory_info().vms
    yield from _cgroup_limits()


def _cgroup_limits() -> Iterator[int]:
    """What a container or a batch scheduler leaves. The file cache counts as free, since the kernel gives it up."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, own = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        # Version 2 has one hierarchy, with no name.
        limit_file, used_key = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
        for group in (Path(own), *Path(own).parents):
            folder = CGROUPS / controllers / group.relative_to("/")
            # A group may be hidden from this process, and its limit may be the word "max".
            with contextlib.suppress(OSError, ValueError):
                statistics = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                yield int((folder / limit_file).read_text()) - int(statistics.get(used_key, 0))
