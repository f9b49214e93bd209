"""Spares a CPU page faults: when weights are loaded, and from one forward pass to the next."""

import math

import numpy as np
import torch

# Just under the largest block that moves glibc's thresholds, which is 32 MiB.
BLOCK_BYTES = 31 << 20
# numpy asks Linux for huge pages for an array of this many bytes, and torch never does.
HUGE_FROM = 1 << 22
_CACHE_LINE = 64


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty` for a weight. In huge pages, filling it takes one fault for 2 MiB, and not one for 4 KiB."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < HUGE_FROM:
        return torch.empty(shape, dtype=dtype, device=device)
    block = np.empty(size + _CACHE_LINE, np.uint8)
    start = -block.ctypes.data % _CACHE_LINE
    return torch.from_numpy(block[start : start + size]).view(dtype).view(shape)


def keep_freed_memory() -> None:
    """Makes glibc keep up to 62 MiB of freed memory, where it would return it and fault its pages in again.

    glibc sizes that reserve by the largest block that the process has freed so far (see M_MMAP_THRESHOLD in
    mallopt(3)). So this frees one, untouched. Unlike a call to `mallopt`, it overrides no setting of the user's.
    """
    np.empty(BLOCK_BYTES, np.uint8)
