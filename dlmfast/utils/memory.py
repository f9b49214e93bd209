"""How much memory a device has, and how much of it this process may still take."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


@functools.cache
def total_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    import psutil

    return psutil.virtual_memory().total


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
