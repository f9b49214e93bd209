"""Builds dlmfast, runs its GPU tests, then its benchmarks: offline, from a bare checkout, in under ten minutes.

    python benchmarks/gpu_check.py --out DIR

It installs nothing but dlmfast, and that into a temporary folder, so this Python must already have the `dev` extra's
packages. DIR gets a log for each stage, summary.json and results.json, all written as the run goes.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TEST_FILES = [
    "backends",
    "graphs",
    "model",
    "policies",
    "compat",
    "compat_dream",
    "score",
    "unmask",
    "sampling",
    "decode",
]


def stages(out: Path, site: Path, rehearse: bool) -> list[tuple[str, int, list[object]]]:
    """Name, the second of the run by which it must have ended, and Python's arguments."""
    pytest = ["-m", "pytest", "-p", "no:cacheprovider", "-v", "--tb=short"]
    tests = [*pytest, *(ROOT / "tests" / f"test_{name}.py" for name in TEST_FILES), "-m", "kernels or gpu"]
    bench = [*pytest, f"--results={out / 'results.json'}", "-m", "not hub", "--benchmark-quiet"]
    if rehearse:
        tests += ["-k", "test_cached_logits or test_order_among"]
        bench += ["--tiny", "--device=cpu"]
    elif importlib.util.find_spec("xdist"):
        tests += ["-n", min(8, os.cpu_count() or 1)]  # most of their time goes to compiling kernels
    install = ["-m", "pip", "install", "--no-index", "--no-build-isolation", "--no-deps", "--target", site, ROOT]
    return [
        ("build", 90, install),
        ("doctor", 180, ["-m", "dlmfast", "doctor"]),
        ("tests", 320, tests),
        ("decode", 470, [*bench, ROOT / "benchmarks" / "bench_decode.py"]),
        ("kernels", 565, [*bench, ROOT / "benchmarks" / "bench_kernels.py"]),
        ("memory", 585, [*bench, ROOT / "benchmarks" / "bench_memory.py"]),
    ]


def run(arguments: list[object], log: Path, site: Path, seconds: float) -> str:
    # The working folder is not the checkout, whose unbuilt source would shadow the installed copy.
    search = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": search, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    with log.open("w") as file:
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(
            command, stdout=file, stderr=file, cwd=site.parent, env=environment, start_new_session=True
        )
        try:
            return "failed" if process.wait(seconds) else "ok"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check"), help="default: build/gpu-check")
    parser.add_argument("--rehearse", action="store_true", help="every stage at tiny sizes, without a GPU")
    arguments = parser.parse_args(argv)
    out = arguments.out.resolve()
    if (out / "summary.json").exists():
        parser.exit(2, f"{out} holds an earlier run; choose another --out\n")
    probe = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    started = time.monotonic()
    if not arguments.rehearse and subprocess.run(probe, check=False).returncode:
        parser.exit(2, "this Python sees no CUDA device; --rehearse runs the stages without one\n")
    out.mkdir(parents=True, exist_ok=True)

    outcomes = {}
    with tempfile.TemporaryDirectory() as scratch:
        site = Path(scratch, "site")
        for name, deadline, command in stages(out, site, arguments.rehearse):
            began = time.monotonic()
            # A rehearsal may share a slow machine with other tests, so there the limits only guard against a hang.
            allowed = 600 if arguments.rehearse else started + deadline - began
            outcomes[name] = run(command, out / f"{name}.log", site, allowed)
            summary = {"format": "dlmfast-gpu-check", "version": 1, "rehearsal": arguments.rehearse, "stages": outcomes}
            (out / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")
            print(f"{name:<9}{outcomes[name]:<13}{time.monotonic() - began:4.0f} s  {out / name}.log", flush=True)
            lines = (out / f"{name}.log").read_text(errors="replace").splitlines()
            for line in [line for line in lines if line.startswith(("FAILED", "ERROR", "met ", "missed "))][:20]:
                print(f"    {line[:200]}", flush=True)
    return int(set(outcomes.values()) != {"ok"})


if __name__ == "__main__":
    sys.exit(main())
