import copy
import json
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from dlmfast.bench import store
from dlmfast.bench.comparison import Comparison

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


def test_the_dashboard_shows_the_stored_results():
    import dashboard

    page = dashboard.page(dashboard.stored_runs(ROOT / "benchmarks" / "results"), None)
    assert page == (ROOT / "docs" / "benchmarks.md").read_text("utf-8"), "run python benchmarks/dashboard.py"


def test_a_gpu_run_fills_in_the_gpu_targets():
    import dashboard

    run = copy.deepcopy(store.read(ROOT / "benchmarks" / "results" / "cpu.json"))
    step = {"group": "engine step", "device": "cuda", "case": "step", "model": "LLaDA-8B", "weights": "bf16"}
    run |= {"commit": "abc1234", "records": [{**step, "prompt": 1000, "seconds": {"cached step": 0.008}}]}
    run["hardware"]["gpu"] = "NVIDIA H100"
    page = dashboard.page({"gpu": run}, None)
    assert "real GPU is `abc1234`, on NVIDIA H100" in page and "**8 ms**, against a target of at most 6 ms" in page
    assert "| at most 32 ms | not measured |" in page


def test_a_gpu_run_opens_the_page_with_its_throughput_and_shows_a_steps_kernels():
    import dashboard

    run = copy.deepcopy(store.read(ROOT / "benchmarks" / "results" / "cpu.json"))
    facts = {"device": "cuda", "model": "SDAR-8B", "weights": "bf16", "batch": 32, "prompt": 256, "answer": 256}
    seconds = {"step": 0.01, "device busy": 0.0095, "host's gap": 0.0005}
    run["hardware"]["gpu"] = "NVIDIA H100"
    run["records"] = [
        {"group": "throughput", "case": "decode", **facts, "tokens_a_step": 2, "values": {"tokens a second": 3210.4}},
        {"group": "profile", "case": "step", **facts, "seconds": seconds, "kernels": {"matmul": 0.009, "scan": 5e-4}},
    ]
    comparisons, rest = dashboard.page({"gpu": run}, None).split("## Missed targets")
    assert "| SDAR-8B | bf16 | 32 | 2 | 3,210 tokens/s |" in comparisons
    assert "| at least 3,000 tokens/s | 3,210 tokens/s | met |" in rest
    assert "| 10 ms | 9.5 ms | 500 µs | `matmul`: 9 ms<br>`scan`: 500 µs |" in rest


def test_a_narrow_miss_is_not_rounded_to_its_goal():
    from targets import Target

    assert Target("The gain", {}, len, ">=", 1.74).describe_miss(1.7366) == (
        "The gain: **1.737x**, against a target of at least 1.74x."
    )


def test_a_case_measured_again_replaces_its_figure_and_keeps_its_own_processor(tmp_path):
    import dashboard
    import runs

    from dlmfast.diagnostics.machine import processor_name

    host_time = {"group": "engine", "device": "cpu", "case": "host time"}
    memory = {"group": "memory", "device": "cpu", "case": "prompt", "bytes": {"short": 1, "long": 9}}
    earlier = store.Store(tmp_path / "cpu.json")
    earlier.content |= {"commit": "abc1234", "hardware": earlier.content["hardware"] | {"cpu": "Abacus"}}
    earlier.add({**host_time, "seconds": {"step": 0.005}})
    earlier.add(memory)
    runs.Recorder(tmp_path / "cpu.json").add({**host_time, "seconds": {"step": 0.0002}})

    stored = runs.stored_runs(tmp_path)
    assert [run["hardware"]["cpu"] for run in stored.values()] == ["Abacus", processor_name()]
    assert stored["cpu"]["records"] == [memory]
    page = dashboard.page(stored, None)
    older, newer = (dashboard.where(run, "cpu") for run in stored.values())
    tables = dict(re.findall(r"(?m)^On (.*):\n\n((?:\|.*\n)+)", page))
    assert older.startswith("Abacus, commit `abc1234`") and set(tables) == {older, newer}
    assert "| 9x | met |" in tables[older] and "| 0.2 ms | met |" in tables[newer] and "**5 ms**" not in page


def test_overlapping_kernels_add_up_to_the_busy_time():
    from timeline import seconds_by_kernel

    add = "void at::native::(anonymous namespace)::add<4, float>(int, float*)"
    # The second starts early and waits for the first, the third lies within the second, and the last follows a gap.
    kernels = [(0, 40, "matmul_kernel"), (10, 50, add), (20, 45, "hidden"), (70, 100, "matmul_kernel")]
    assert seconds_by_kernel(kernels[::-1]) == pytest.approx({"matmul_kernel": 70e-9, "at::native::add": 10e-9})


def test_a_comparison_refuses_a_folder_without_dlmfast(tmp_path, capfd):
    from new_process import in_new_process

    with pytest.raises(subprocess.CalledProcessError):
        in_new_process(json.dumps, 1, checkout=tmp_path)
    assert f"not from {tmp_path}" in capfd.readouterr().err


def test_chosen_stages_share_the_time_and_the_rest_are_named(monkeypatch, tmp_path, capsys):
    import gpu_check

    now, allowed = [0], {}

    def run(command, log, site, seconds):
        allowed[log.stem] = seconds
        now[0] += min(seconds, 60)
        return "ok" if seconds >= 60 else "out of time"

    monkeypatch.setattr(gpu_check, "stages", lambda *_: [(name, 70, []) for name in ("build", *"abcd")])
    monkeypatch.setattr(gpu_check, "run", run)
    monkeypatch.setattr(gpu_check, "sees_a_gpu", lambda: True)
    monkeypatch.setattr(gpu_check, "time", SimpleNamespace(monotonic=lambda: now[0]))
    assert gpu_check.main(["--out", str(tmp_path / "one"), "--only", "c"]) == 0
    assert allowed == {"build": 510, "c": 520}
    allowed.clear()
    assert gpu_check.main(["--out", str(tmp_path / "short"), "--seconds", "150", "--skip", "b"]) == 1
    assert allowed == {"build": 70, "a": 70, "c": 30}
    assert capsys.readouterr().out.endswith("--only c d\n")


def test_one_stage_failing_or_hanging_does_not_stop_the_rest(monkeypatch, tmp_path):
    import gpu_check

    run = gpu_check.run
    programs = {"fails": "raise SystemExit(1)", "hangs": "import time; time.sleep(600)", "works": "print('done')"}
    monkeypatch.setattr(gpu_check, "stages", lambda *_: [(name, 0, ["-c", code]) for name, code in programs.items()])
    monkeypatch.setattr(
        gpu_check, "run", lambda command, log, site, _: run(command, log, site, 1 if log.stem == "hangs" else 60)
    )
    assert gpu_check.main(["--rehearse", "--out", str(tmp_path)]) == 1
    stages = json.loads((tmp_path / "summary.json").read_text())["stages"]
    assert stages == {"fails": "failed", "hangs": "out of time", "works": "ok"}
    assert (tmp_path / "works.log").read_text() == "done\n"


def test_a_rival_that_cannot_run_is_recorded_but_ours_must_run():
    def broken():
        raise RuntimeError("no memory")

    record = Comparison("score", {}, {"dlmfast": int, "rival": broken}, torch.device("cpu"), rounds=1).run()
    assert list(record["seconds"]) == ["dlmfast"] and record["failed"] == {"rival": "RuntimeError: no memory"}
    with pytest.raises(RuntimeError):
        Comparison("score", {}, {"dlmfast": broken}, torch.device("cpu")).run()


@pytest.mark.parametrize(
    ("content", "cause"),
    [("{", "not valid JSON"), ("[]", "not a file of"), ('{"format": "dlmfast-benchmarks", "version": 2}', "version 2")],
)
def test_a_file_that_is_not_ours_is_refused(tmp_path, content, cause):
    (tmp_path / "run.json").write_text(content)
    with pytest.raises(ValueError, match=cause):
        store.Store(tmp_path / "run.json", append=True)
    assert (tmp_path / "run.json").read_text() == content
