"""Results that earlier releases stored still open, report and resume.

The first release wrote all of stored/released, and the second all of stored/released-2, by the calls in each folder's
calls.json. The runs named after a built-in task were then cut down to their first sample.
"""

import contextlib
import importlib
import json
import shutil
import warnings
from pathlib import Path

import pytest
from evaluation_support import CHECKPOINTS, LLADA, cli, outcomes, read_rows, refusal, write_rows

import dlmfast
from dlmfast.evaluation import evaluate
from dlmfast.experiments import methods, render, report, stored

FIRST, SECOND = "released", "released-2"
STORED = Path(__file__).parent / "stored"
CALLS = json.loads((STORED / FIRST / "calls.json").read_text())
FINISHED = [(path.parts[-4], path.parent.name) for path in sorted(STORED.glob("released*/runs/*/summary.json"))]

pytestmark = pytest.mark.filterwarnings("ignore:.*earlier release")


@pytest.fixture
def release():
    return FIRST


@pytest.fixture(autouse=True)
def folder(release, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / release, tmp_path / "released"))
    monkeypatch.syspath_prepend(STORED / release / "inputs")


def run(name, **changes):
    call = json.loads(Path("calls.json").read_text())[name] | changes
    if isinstance(model := call.get("model"), list):
        call["model"] = dlmfast.load(CHECKPOINTS / model[0], "cpu")
    elif model is not None:
        call["model"] = CHECKPOINTS / model
    if call.get("policy") == "OBJECT":
        call["policy"] = importlib.import_module("stored_policy").Sure(0.8)
    elif call.get("policy") == "HOLDER":
        call["policy"] = importlib.import_module("users_code").Holder()
    return evaluate(out=f"runs/{name}", **call)


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*.json*")}


@pytest.mark.parametrize(("release", "name"), FINISHED)
def test_a_finished_run_opens_unchanged_and_a_cut_one_resumes(release, name):
    before, whole, out = files("runs"), outcomes(f"runs/{name}"), Path("runs", name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert run(name) == json.loads((out / "summary.json").read_text())
    assert files("runs") == before
    assert any("earlier release" in str(each.message) for each in caught) == (release == FIRST)

    (out / "summary.json").unlink()
    write_rows(out / "samples.jsonl", read_rows(out / "samples.jsonl")[:1])
    asked = []
    assert run(name, on_sample=asked.append, batch_size=1)["questions"] == 2
    assert len(asked) == 1 and outcomes(out) == whole
    summary = run(name, limit=3, on_sample=asked.append, prefix_caching=False, max_batch_tokens=4096)
    assert (summary["questions"], len(asked), summary["versions"]["dlmfast"]) == (3, 2, dlmfast.__version__)


@pytest.mark.parametrize("name", [name for name in CALLS if (FIRST, name) not in FINISHED])
def test_an_interrupted_run_of_each_task_resumes(name):
    (first,), asked = read_rows(f"runs/{name}/samples.jsonl"), []
    assert run(name, on_sample=asked.append)["questions"] == 1 + len(asked)
    assert (
        read_rows(f"runs/{name}/samples.jsonl")[0]["metadata"]["results"]["seconds"]
        == first["metadata"]["results"]["seconds"]
    )


@pytest.mark.parametrize("release", [FIRST, SECOND])
def test_other_settings_are_still_refused():
    for changes, message in [
        ({"model": "dream-tiny"}, "model content"),
        ({"quantize": "int8"}, "quantize is None there"),
        ({"stop_at_eos": False}, "stop_at_eos is True there"),
        ({"banned_ids": [3]}, "banned_ids"),
        ({"suffix_window": 2}, "suffix_window is None there"),
        ({"refresh_every": 2}, "refresh_every is 1 there"),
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


@pytest.mark.parametrize("release", [SECOND])
def test_the_second_release_is_not_taken_for_the_first(capsys):
    evaluate("sudoku", out="runs/new", limit=2, policy="topk")
    runs, problems = stored.collect(["runs", "sweep"])
    assert not problems and len(runs) == len(list(Path().rglob("summary.json")))
    assert {run.summary["versions"]["dlmfast"] for run in runs} == {"0.1.0", dlmfast.__version__}
    assert len({run.setup.content for run in runs if run.setup.model == "bundled"}) == 1
    assert "earlier release" not in cli(capsys, "report", "runs/new", "runs/folder").out


@pytest.mark.parametrize("release", [FIRST, SECOND])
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


def test_a_sweep_that_was_resumed_keeps_its_folder(capsys):
    (summary,), command = Path("sweep").glob("*/summary.json"), ["sweep", "inputs/grid.toml", "--out", "sweep"]
    summary.unlink()
    assert cli(capsys, *command).status == 0
    assert "finished already" in cli(capsys, *command).err
    assert list(Path("sweep").glob("*/summary.json")) == [summary]


@contextlib.contextmanager
def edited(path):
    """A JSON file's content, or the first sample, which is written back."""
    rows = read_rows(path) if path.suffix == ".jsonl" else [json.loads(path.read_text())]
    yield rows[0]
    write_rows(path, rows)


@pytest.mark.parametrize("release", [FIRST, SECOND])
def test_unknown_fields_survive(capsys):
    note = {"note": ["mine", "\udcff"]}
    with edited(Path("sweep/sweep.json")) as index:
        ((name, entry),) = index["runs"].items()
        index |= note
        entry |= note
    for file in ("run.json", "samples.jsonl", "summary.json"):
        with edited(Path("sweep", name, file)) as record:
            record |= note
    assert stored.collect(["sweep"])[0][0].summary["note"] == note["note"]
    Path("sweep", name, "summary.json").unlink()
    assert cli(capsys, "sweep", "inputs/grid.toml", "--out", "sweep").status == 0
    index, run_file = (json.loads(Path("sweep", file).read_text()) for file in ("sweep.json", f"{name}/run.json"))
    records = [index, index["runs"][name], run_file, read_rows(f"sweep/{name}/samples.jsonl")[0]]
    assert [record["note"] for record in records] == [note["note"]] * 4


def test_text_that_is_not_unicode_is_no_damage():
    with edited(Path("runs/bundled/summary.json")) as summary:
        summary["model"]["name"] = "caf\udce9"  # how Python reads a Latin-1 path
    with edited(Path("runs/bundled/samples.jsonl")) as sample:
        sample["all_traces"][0]["text"] = "\ud83d"
    (found,), problems = stored.collect(["runs/bundled"])
    assert (found.setup.model, problems) == ("caf\udce9", [])


@pytest.mark.parametrize("release", [FIRST, SECOND])
@pytest.mark.parametrize(
    ("file", "field", "value", "message"),
    [
        ("run.json", "config.questions", ..., "run.json is damaged: config.questions is missing"),
        ("run.json", "config.top_p", 7, "run.json is damaged: top_p must be a number in [0, 1], not 7"),
        ("summary.json", "tps", float("nan"), "summary.json is damaged: tps is nan"),
        ("summary.json", "policy", "topk:k", "summary.json is damaged: policy is 'topk:k'"),
        ("summary.json", "hardware.devices", ["a\n\udcff", 1], "summary.json is damaged: hardware.devices.1 is 1"),
        ("samples.jsonl", "correct", 1, "samples.jsonl, line 1 is damaged: correct is 1"),
        ("samples.jsonl", "metadata.results.tokens", "9\n", "line 1 is damaged: metadata.results.tokens is '9\\n'"),
        ("samples.jsonl", "metadata.results.mean_conf", None, "mean_conf is null"),
        ("../sweep.json", "runs", [], "sweep.json is damaged: runs is []"),
    ],
)
def test_damage_is_named_by_file_and_field(file, field, value, message):
    (folder,) = (path.parent for path in Path("sweep").glob("*/run.json"))
    with edited(folder / file) as table:
        *parents, name = field.split(".")
        for parent in parents:
            table = table[parent]
        table.pop(name) if value is ... else table.update({name: value})
    if file == "run.json":
        (folder / "summary.json").unlink()
    ((_, cause),) = stored.collect(["sweep", "runs/bundled"])[1]
    assert message in cause and "\n" not in cause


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
