"""Results that release 0.1.0 stored still open, report and resume.

That release wrote all of stored/released, by the calls in calls.json. The runs named after a built-in task were then
cut down to their first sample.
"""

import json
import shutil
from pathlib import Path

import pytest
from evaluation_support import CHECKPOINTS, LLADA, cli, outcomes, read_rows, refusal, write_rows

import dlmfast
from dlmfast.evaluation import evaluate

RELEASED = Path(__file__).parent / "stored" / "released"
CALLS = json.loads((RELEASED / "calls.json").read_text())
FINISHED = [name for name in CALLS if (RELEASED / "runs" / name / "summary.json").exists()]

pytestmark = pytest.mark.filterwarnings("ignore:.*earlier release")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))
    monkeypatch.syspath_prepend("inputs")


def run(name, **changes):
    import stored_policy

    call = CALLS[name] | changes
    if isinstance(model := call.get("model"), list):
        call["model"] = dlmfast.load(CHECKPOINTS / model[0], "cpu")
    elif model is not None:
        call["model"] = CHECKPOINTS / model
    if call.get("policy") == "OBJECT":
        call["policy"] = stored_policy.Sure(0.8)
    return evaluate(out=f"runs/{name}", **call)


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*.json*")}


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_opens_unchanged_and_a_cut_one_resumes(name):
    before, whole, out = files("runs"), outcomes(f"runs/{name}"), Path("runs", name)
    with pytest.warns(UserWarning, match="earlier release"):
        assert run(name) == json.loads((out / "summary.json").read_text())
    assert files("runs") == before

    (out / "summary.json").unlink()
    write_rows(out / "samples.jsonl", read_rows(out / "samples.jsonl")[:1])
    asked = []
    assert run(name, on_sample=asked.append, batch_size=1)["questions"] == 2
    assert len(asked) == 1 and outcomes(out) == whole
    assert run(name, limit=3, on_sample=asked.append)["questions"] == 3 and len(asked) == 2


@pytest.mark.parametrize("name", [name for name in CALLS if name not in FINISHED])
def test_an_interrupted_run_of_each_task_resumes(name):
    (first,), asked = read_rows(f"runs/{name}/samples.jsonl"), []
    assert run(name, on_sample=asked.append)["questions"] == 1 + len(asked)
    assert (
        read_rows(f"runs/{name}/samples.jsonl")[0]["metadata"]["results"]["seconds"]
        == first["metadata"]["results"]["seconds"]
    )


def test_other_settings_are_still_refused():
    for changes, message in [
        ({"model": "dream-tiny"}, "model content"),
        ({"quantize": "int8"}, "quantize is None there"),
        ({"stop_at_eos": False}, "stop_at_eos is True there"),
        ({"banned_ids": [3]}, "banned_ids"),
    ]:
        with pytest.raises(ValueError, match=message):
            run("folder", **changes)


def test_a_resumed_run_has_one_grader_throughout():
    (sample,) = read_rows("runs/gsm8k/samples.jsonl")
    sample["all_traces"][0]["text"] = sample["text"] = "Answer: 60 - 7 = 53 pens.\nSo she has 57 pens."
    write_rows(Path("runs/gsm8k/samples.jsonl"), [sample | {"generated_answer": "53"}])
    assert run("gsm8k")["correct"] == 1
    assert read_rows("runs/gsm8k/samples.jsonl")[0]["generated_answer"] == "57"


def test_old_and_new_runs_of_one_model_share_a_report(capsys):
    evaluate("countdown", LLADA, out="both/new", limit=2, gen_length=8, policy="topk")
    shutil.copytree("runs/countdown", "both/unfinished")
    old = Path(shutil.copytree("runs/folder", "both/old"))
    summary = json.loads((old / "summary.json").read_text())
    summary["hardware"] = json.loads(Path("both/new/summary.json").read_text())["hardware"]
    (old / "summary.json").write_text(json.dumps(summary))
    report = cli(capsys, "report", "both").out
    assert "sections" not in report and "1 of these 2 runs come from an earlier release" in report
    assert "unfinished: 1 of 2 questions" in report
    assert "damaged" not in cli(capsys, "report", "runs", "sweep").out


def test_a_sweep_finds_its_folders(capsys):
    before, command = files("sweep"), ["sweep", "inputs/grid.toml", "--out", "sweep"]
    for flags in ([], ["--set", "dtype=float32"]):
        assert cli(capsys, *command, *flags, "--dry-run").out.startswith("finished")
        assert "finished already" in cli(capsys, *command, *flags).err
        assert files("sweep") == before
    assert cli(capsys, *command, "--limit", 3).status == 0
    (samples,) = Path("sweep").glob("*/samples.jsonl")
    assert samples.read_bytes().startswith(
        next(content for path, content in before.items() if path.name == samples.name)
    )


def damaged_copies(document):
    """The document with each field in turn removed, or replaced by a value of another kind."""
    for key, value in document.items():
        yield {name: each for name, each in document.items() if name != key}
        for wrong in ("x", None, [[1]], float("nan"), 10**400):
            yield document | {key: wrong}
        if isinstance(value, dict):
            yield from (document | {key: each} for each in damaged_copies(value))


@pytest.mark.parametrize("name", ["summary.json", "samples.jsonl"])
def test_no_damaged_field_crashes_a_report(name):
    from dlmfast.experiments import methods, render, report, stored

    shutil.copytree("runs/bundled", "two/whole")
    path = Path(shutil.copytree("runs/bundled", "two/damaged"), name)
    first, *rest = [path.read_text()] if name == "summary.json" else path.read_text().splitlines()
    for document in damaged_copies(json.loads(first)):
        path.write_text("\n".join([json.dumps(document), *rest, ""]))
        runs, problems = stored.collect(["two"])
        rows = methods.pool(runs)
        baselines = methods.baselines(rows, "threshold")
        assert report.build(rows, baselines, problems) and "two/whole" in render.spreadsheet(rows, baselines)


@pytest.mark.parametrize("content", ["[" * 5000, '{"format_version": 1, "config": {"task": []}}', "\xff"])
def test_a_damaged_run_file_is_named(content, capsys):
    Path("runs/bundled/run.json").write_text(content, "latin-1")
    assert "run.json" in refusal(capsys, "eval", "--task", "sudoku", "--out", "runs/bundled")
