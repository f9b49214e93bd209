"""Builds dlmfast, then runs its GPU benchmarks and tests, headlines first: offline, in under ten minutes.

    python benchmarks/gpu_check.py --out DIR
    python benchmarks/gpu_check.py --out DIR2 --only tests doctor

It installs nothing but dlmfast, and that into a temporary folder, so this Python must already have the `dev` extra's
packages. DIR gets a log for each stage, summary.json and results.json, all written as the run goes. If time runs out,
the last line says how to run the remaining stages.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import IO

ROOT = Path(__file__).resolve().parent.parent
GPU_TESTS = r"BACKENDS|mark\.(kernels|gpu)"
# A fallback to the reference or to eager steps is a warning for users, and an error here.
STRICT = ["-W", "error:dlmfast is using", "-W", "error:a step runs eagerly"]
# What is printed while a stage runs: failures, and the verdicts on targets.
SHOWN = re.compile(r"^(FAILED|ERROR|met |missed |ran )|\] (FAILED|ERROR) |::.* (FAILED|ERROR) ")
FAMILIES = ("Nemotron-8B-bf16", "iLLaDA-bf16", "LLaDA-MoE-bf16", "SDAR-30B-A3B-bf16")
# Ten minutes, less some time to copy the results away.
SECONDS = 580


def stages(out: Path, site: Path, rehearse: bool) -> list[tuple[str, int, list[object]]]:
    """Name, the seconds that it may take while later stages wait, and Python's arguments. The headlines come first."""
    pytest = ["-m", "pytest", "-p", "no:cacheprovider", "-v", "--tb=short", *STRICT]
    # Only the files with GPU tests, since the others import extras that this machine may lack.
    files = [path for path in sorted(ROOT.glob("tests/test_*.py")) if re.search(GPU_TESTS, path.read_text("utf-8"))]
    tests = [*pytest, *files, "-m", "kernels or gpu"]
    bench = [*pytest, f"--results={out / 'results.json'}", "-m", "not hub", "--benchmark-quiet"]
    if rehearse:
        tests += ["-k", "test_cached_logits or test_order_among"]
        bench += ["--tiny", "--device=cpu"]
    elif importlib.util.find_spec("xdist"):
        tests += ["-n", min(14, os.cpu_count() or 1), "--dist=worksteal"]  # most of their time goes to compiling
    install = ["-m", "pip", "install", "--no-index", "--no-build-isolation", "--no-deps", "--target", site, ROOT]

    def benchmark(name: str, *selection: str) -> list[object]:
        return [*bench, ROOT / "benchmarks" / f"bench_{name}.py", *selection]

    return [
        ("build", 120, install),
        ("llada2", 150, benchmark("throughput", "-k", "LLaDA2.0-mini-bf16")),  # it also waits for most compiling
        ("sdar", 90, benchmark("throughput", "-k", "SDAR-8B-bf16")),
        ("llada", 130, benchmark("throughput", "-k", "LLaDA-8B-bf16")),
        ("layers", 90, benchmark("layers")),
        ("tests", 200, tests),
        ("doctor", 60, ["-m", "dlmfast", "doctor"]),
        ("steps", 180, benchmark("gpu")),
        ("int8", 180, benchmark("throughput", "-k", "LLaDA2.0-mini-int8 or SDAR-8B-int8 or LLaDA-8B-int8")),
        ("families", 240, benchmark("throughput", "-k", f"tokens_a_second and ({' or '.join(FAMILIES)})")),
        ("decode", 120, benchmark("decode")),
        ("kernels", 90, benchmark("kernels")),
        ("memory", 40, benchmark("memory")),
    ]


def allowance(own: float, later: float, left: float) -> float:
    """A stage's seconds: its own, or all that the later stages do not need, but never more than is left."""
    return min(left, max(own, left - later))


def run(arguments: list[object], log: Path, site: Path, seconds: float) -> str:
    # The working folder is not the checkout, whose unbuilt source would shadow the installed copy.
    search = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": search, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        cwd=site.parent,
        env=environment,
        start_new_session=True,
    )
    copier = threading.Thread(target=copy_output, args=(process.stdout, log))
    copier.start()
    try:
        return "failed" if process.wait(seconds) else "ok"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        copier.join()


def copy_output(stream: IO[str], log: Path) -> None:
    with stream, log.open("w", buffering=1) as file:
        for line in stream:
            file.write(line)
            if SHOWN.search(line):
                print(f"    {line.rstrip()[:200]}", flush=True)


def sees_a_gpu() -> bool:
    probe = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    return subprocess.run(probe, check=False).returncode == 0


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check"), help="default: build/gpu-check")
    parser.add_argument("--rehearse", action="store_true", help="every stage at tiny sizes, without a GPU")
    names = [name for name, _, _ in stages(Path(), Path(), True)]
    some_stages = {"nargs": "+", "choices": names, "metavar": "STAGE"}
    parser.add_argument("--only", default=names, help=f"run just the build and these: {' '.join(names)}", **some_stages)
    parser.add_argument("--skip", default=[], help="stages to leave out, such as: decode", **some_stages)
    parser.add_argument("--seconds", type=float, default=SECONDS, help=f"the whole run's limit (default: {SECONDS})")
    arguments = parser.parse_args(argv)
    out = arguments.out.resolve()
    if (out / "summary.json").exists():
        parser.exit(2, f"{out} holds an earlier run; choose another --out\n")
    started = time.monotonic()
    if not arguments.rehearse and not sees_a_gpu():
        parser.exit(2, "this Python sees no CUDA device; --rehearse runs the stages without one\n")
    out.mkdir(parents=True, exist_ok=True)

    outcomes = {}
    with tempfile.TemporaryDirectory() as scratch:
        site = Path(scratch, "site")
        wanted = {"build", *arguments.only} - {*arguments.skip}
        waiting = [stage for stage in stages(out, site, arguments.rehearse) if stage[0] in wanted]
        while waiting:
            (name, seconds, command), began = waiting.pop(0), time.monotonic()
            allowed = allowance(seconds, sum(later for _, later, _ in waiting), started + arguments.seconds - began)
            # A rehearsal may share a slow machine with other tests, so there the limits only guard against a hang.
            allowed = 600 if arguments.rehearse else allowed
            outcomes[name] = run(command, out / f"{name}.log", site, allowed) if allowed > 0 else "out of time"
            summary = {"format": "dlmfast-gpu-check", "version": 1, "rehearsal": arguments.rehearse, "stages": outcomes}
            (out / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")
            log = f"{out / name}.log" if allowed > 0 else "not started"
            print(f"{name:<9}{outcomes[name]:<13}{time.monotonic() - began:4.0f} s  {log}", flush=True)
    if unfinished := [name for name, outcome in outcomes.items() if outcome == "out of time"]:
        print(f"for the rest, run again with another --out, and --only {' '.join(unfinished)}")
    return int(set(outcomes.values()) != {"ok"})


if __name__ == "__main__":
    sys.exit(main())
