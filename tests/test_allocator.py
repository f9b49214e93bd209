"""A CPU decode reuses its memory from pass to pass."""

import platform
import subprocess
import sys

import pytest

# Blocks that are freed together leave more at the top of the heap than glibc keeps by default: 10,000 faults.
PROGRAM = """
import resource
import numpy as np
import dlmfast

dlmfast.Engine(dlmfast.load("bundled", "cpu")[0])

def faults_of_a_pass():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [np.ones(1 << 20, np.uint8) for _ in range(40)]
    del blocks
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

print([faults_of_a_pass() for _ in range(4)][-1])
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's allocator")
def test_freed_pages_are_not_faulted_in_again():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, check=True)
    assert int(done.stdout) < 100
