import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# These read single values, not rows.
SCALAR_READERS = {"classes_kernel", "decide_kernel", "group_kernel", "kl_merge_kernel", "route_kernel"}
SCALAR_READERS |= {"softmax_route_kernel"}
# PTX's loads of 128 bits: into registers, and into shared memory.
WIDE_LOADS = {"ld.global.v4.b32", "cp.async.cg"}
# What an sm_89 card, the smallest here, gives one program.
SHARED_MEMORY = 99 * 1024


@pytest.mark.heavy
@pytest.mark.parametrize("capability", [*(pytest.param(each, marks=pytest.mark.slow) for each in (80, 89)), 90])
def test_kernels_compile_without_spills_and_load_128_bits(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability)]
    kernels = json.loads(subprocess.check_output(command, env=environment))
    assert len({each["kernel"] for each in kernels}) >= 11
    assert [each for each in kernels if each["stack"]] == []
    assert [each for each in kernels if capability < 90 and each["shared"] > SHARED_MEMORY] == []
    for each in (each for each in kernels if each["kernel"] not in SCALAR_READERS):
        assert WIDE_LOADS & set(each["loads"]) and "ld.global.b16" not in each["loads"], each
    for each in kernels:
        if each["kernel"].endswith("matmul_kernel") and each["case"].startswith("int8"):
            assert each["matrix"] == ["s8"], each
        if each["kernel"] == "attention_kernel" or (
            each["kernel"].endswith("matmul_kernel") and "int8" not in each["case"]
        ):
            assert each["matrix"] in (["bf16"], ["f16"]), each
