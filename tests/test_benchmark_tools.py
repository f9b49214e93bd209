import copy
import json
from pathlib import Path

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
    run |= {"commit": "abc1234", "records": [{**step, "seconds": {"cached step": 0.008}}]}
    run["hardware"]["gpu"] = "NVIDIA H100"
    page = dashboard.page({"gpu": run}, None)
    assert "real GPU is `abc1234`, on NVIDIA H100" in page and "| at most 6 ms | 8 ms | **missed**" in page
    assert "| at most 32 ms | not measured |" in page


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
