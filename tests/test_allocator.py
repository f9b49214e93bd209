"""A CPU decode reuses its memory from pass to pass, and large weights lie in huge pages."""

import copy
import pickle
import platform
import subprocess
import sys

import pytest
import torch

import dlmfast
from dlmfast.utils import allocator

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


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_weights_in_numpys_memory_are_aligned_and_work_as_torchs(monkeypatch, quantize):
    ids, expected = torch.tensor([[1, 2, 3]]), dlmfast.load("bundled", "cpu", "bf16", quantize)[0]
    monkeypatch.setattr(allocator, "HUGE_FROM", 1)
    model, _ = dlmfast.load("bundled", "cpu", "bf16", quantize)
    assert not model.embedding.weight.untyped_storage().resizable()
    assert all(weight.is_mkldnn or weight.data_ptr() % 64 == 0 for weight in model.parameters())
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(each(ids).logits, expected(ids).logits)
