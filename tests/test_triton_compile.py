import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("capability", [80, 89, 90])
def test_kernels_compile_without_spills_and_load_128_bits(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability)]
    kernels = json.loads(subprocess.check_output(command, env=environment))
    assert len({each["kernel"] for each in kernels}) == 6
    assert [each for each in kernels if each["stack"]] == []
    # decide_kernel reads single logits only.
    for each in (each for each in kernels if each["kernel"] != "decide_kernel"):
        assert "LDG.E.128" in each["loads"] and "LDG.E.U16" not in each["loads"], each
