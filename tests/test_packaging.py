"""Installed copies, used from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-index", "--no-build-isolation", "--no-deps"]


@pytest.fixture
def checkout(tmp_path):
    """A copy without build products, so that tests can build side by side."""
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "checkout", symlinks=True, ignore=ignored)


@pytest.fixture
def quick_compiler(tmp_path, monkeypatch):
    """Builds without optimising, in a fraction of the time. All other tests run the optimised build."""
    for variable, default in (("CC", "cc"), ("CXX", "c++")):
        script = tmp_path / f"quick-{default}"
        script.write_text(f'#!/bin/sh\nexec {os.environ.get(variable, default)} "$@" -O0\n')
        script.chmod(0o755)
        monkeypatch.setenv(variable, str(script))


def python(site, *arguments):
    # -S leaves out the editable install's import hook, which could supply what the wheel lacks.
    search = os.pathsep.join([str(site), *(path for path in sys.path if path.endswith("-packages"))])
    environment = {**os.environ, "PYTHONPATH": search, "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-S", *arguments]
    return subprocess.run(command, cwd=site.parent, env=environment, capture_output=True, text=True, input="")


@pytest.mark.heavy
def test_the_layout_does_not_shadow_hugging_faces_kernels_package():
    assert not (ROOT / "kernels" / "__init__.py").exists()
    subprocess.run([sys.executable, "-c", "from transformers import RobertaForMaskedLM"], cwd=ROOT, check=True)


@pytest.mark.heavy
def test_a_wheel_built_from_the_sdist_is_whole(checkout, quick_compiler, tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, checkout], check=True)
    wheel = next(tmp_path.glob("*.whl"))
    shipped = set(zipfile.ZipFile(wheel).namelist())
    source = {path.relative_to(checkout).as_posix() for path in (checkout / "dlmfast").rglob("*") if path.is_file()}
    source |= {f"dlmfast/kernels/{path.name}" for path in (checkout / "kernels").iterdir()}
    assert {name for name in source - shipped if "__pycache__" not in name} == set()
    assert sum(path.stat().st_size for path in (checkout / "dlmfast/bundled/model").iterdir()) < 4e6

    subprocess.run([*PIP, "install", *OFFLINE, "--target", tmp_path / "site", wheel], check=True)
    done = python(tmp_path / "site", "-m", "dlmfast", "generate", "1034301221034320", "--device", "cpu")
    assert done.stdout == "1234\n3412\n2143\n4321\n" and done.stderr.startswith("backend=cpu")


@pytest.mark.heavy
def test_without_a_compiler_it_installs_warns_once_and_runs_the_reference(checkout, tmp_path):
    (checkout / "dlmfast" / "kernels").unlink()  # as in a checkout that cannot have symlinks
    environment = {**os.environ, "CC": "/no/compiler", "CXX": "/no/compiler"}
    subprocess.run([*PIP, "install", *OFFLINE, "--target", tmp_path / "site", checkout], env=environment, check=True)
    assert (tmp_path / "site/dlmfast/kernels/scan.py").exists()
    program = """
import torch, dlmfast, warnings
warnings.simplefilter("always")
print([dlmfast.decode(lambda ids: torch.eye(4)[None], [0], 3, mask_id=0).backend for _ in range(2)])
dlmfast.score(torch.ones(2), "cpu")
"""
    done = python(tmp_path / "site", "-c", program)
    assert done.stdout == "['torch', 'torch']\n" and done.stderr.count("using its slower torch reference") == 1
    assert "backend 'cpu' needs the C++ extension" in done.stderr.splitlines()[-1]


@pytest.mark.heavy
def test_the_gpu_command_rehearsed_and_its_dashboard(checkout, quick_compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")  # it is only a baseline here, and takes minutes to set up
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # as in a user's shell; test_backends.py has that doctor
    out, scripts = tmp_path / "out", checkout / "benchmarks"
    done = subprocess.run([sys.executable, scripts / "gpu_check.py", "--rehearse", "--out", out])
    assert done.returncode == 0, [log.read_text()[-2000:] for log in out.glob("*.log")]
    assert list(json.loads((out / "summary.json").read_text())["stages"].values()) == ["ok"] * 13
    groups = {record["group"] for record in json.loads((out / "results.json").read_text())["records"]}
    headlines = {"throughput", "opening", "profile", "product", "attention"}
    assert groups == headlines | {"engine step", "steps", "decode", "score", "decision", "threads", "memory"}

    subprocess.run([sys.executable, scripts / "dashboard.py", "--results", out, "--docs", out], check=True)
    page = (out / "benchmarks.md").read_text()
    assert "No commit has run on a real GPU" in page and "| met |" not in page  # tiny sizes meet no target
    assert len(list(out.glob("benchmarks/*.png"))) == 2
