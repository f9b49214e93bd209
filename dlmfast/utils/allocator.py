"""Lets one forward pass on a CPU reuse the memory of the pass before."""

import numpy as np

# Just under the largest block that moves glibc's thresholds, which is 32 MiB.
BLOCK_BYTES = 31 << 20


def keep_freed_memory() -> None:
    """Makes glibc keep up to 62 MiB of freed memory, where it would return it and fault its pages in again.

    glibc sizes that reserve by the largest block that the process has freed so far (see M_MMAP_THRESHOLD in
    mallopt(3)). So this frees one, untouched. Unlike a call to `mallopt`, it overrides no setting of the user's.
    """
    np.empty(BLOCK_BYTES, np.uint8)
