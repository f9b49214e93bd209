"""A run that is killed, starved or damaged resumes; another one is refused."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from evaluation_support import LLADA, MORTAL, cli, outcomes, read_rows, refusal

from dlmfast.evaluation import evaluate
from dlmfast.evaluation.source import Source

SETTINGS = {"limit": 12, "gen_length": 8, "batch_size": 2, "temperature": 1.0}
FLAGS = ["eval", "--task", "countdown", "--model", LLADA]
FLAGS += [part for name, value in SETTINGS.items() for part in (f"--{name.replace('_', '-')}", str(value))]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    evaluate("countdown", LLADA, out=(out := tmp_path_factory.mktemp("finished")), **SETTINGS)
    return out


@pytest.fixture
def out(finished, tmp_path):
    return Path(shutil.copytree(finished, tmp_path / "out"))


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.heavy
def test_a_killed_run_keeps_what_it_finished(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("mortal.py").write_text(MORTAL)
    flags = [*FLAGS, "--policy", "mortal.Mortal", "--out"]
    killed = subprocess.run([sys.executable, "-m", "dlmfast", *flags, "cut"], env=os.environ | {"DIE_AT": "50"})
    assert killed.returncode == -signal.SIGKILL
    kept = Path("cut/samples.jsonl").read_text().splitlines()
    # The warm-up takes 4 steps and a question at most 8, and a batch of 2 was in flight.
    assert (50 - 4) // 8 - 1 <= len(kept) < 12
    assert f"{len(kept)} of 12 samples were in cut already" in cli(capsys, *flags, "cut").err
    cli(capsys, *flags, "whole")
    assert outcomes("cut") == outcomes("whole")
    assert set(kept) < set(Path("cut/samples.jsonl").read_text().splitlines())


def test_a_full_disk_ends_the_run_cleanly(finished, capsys, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (9000, limits[1]))
    try:
        error = refusal(capsys, *FLAGS, "--out", tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "samples.jsonl cannot be written" in error and "resumes" in error
    assert (tmp_path / "samples.jsonl").stat().st_size == 9000
    assert cli(capsys, *FLAGS, "--out", tmp_path).status == 0
    assert outcomes(tmp_path) == outcomes(finished)


def test_a_finished_run_loads_no_model_and_changes_nothing(out, monkeypatch):
    before = files(out)
    monkeypatch.delattr(Source, "get")
    assert evaluate("countdown", LLADA, out=out, **SETTINGS) == json.loads(before["summary.json"])
    assert files(out) == before


@pytest.mark.parametrize("damage", ["line", "summary", "merge"])
def test_damage_is_repaired(out, finished, capsys, damage):
    lines = (out / "samples.jsonl").read_bytes().splitlines(keepends=True)
    if damage == "line":
        (out / "samples.jsonl").write_bytes(b"".join([lines[0], b"\0\0\n", b'{"index": 2}\n', *lines[3:]])[:-9])
    elif damage == "summary":
        (out / "summary.json").write_text("{")
    else:
        (out / "samples.1.jsonl").write_bytes(lines[5])
    result = cli(capsys, *FLAGS, "--out", out)
    assert damage != "line" or ("line 2 is damaged" in result.err and "9 of 12 samples" in result.err)
    assert outcomes(out) == outcomes(finished) and files(out).keys() == files(finished).keys()
    summaries = [json.loads((folder / "summary.json").read_text()) for folder in (out, finished)]
    assert summaries[0]["forwards"] == summaries[1]["forwards"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--policy", "topk"], "policy is 'dico' there and 'topk' here"),
        (["--limit", "11"], "questions is 12 there and 11 here"),
        (["--seed", "1"], "data content"),
        (["--model", LLADA.replace("llada", "dream")], "model content"),
    ],
)
def test_another_configuration_is_refused(out, capsys, flags, message):
    before = files(out)
    assert message in refusal(capsys, *FLAGS, *flags, "--out", out)
    assert files(out) == before


def test_a_model_is_known_by_its_content(out, tmp_path):
    model = shutil.copytree(LLADA, tmp_path / "moved")
    assert evaluate("countdown", model, out=out, **SETTINGS)["questions"] == 12
    with max(model.glob("*.safetensors")).open("r+b") as weights:
        weights.seek(-4, os.SEEK_END)
        weights.write(bytes(4))
    with pytest.raises(ValueError, match="model content"):
        evaluate("countdown", model, out=out, **SETTINGS)


def test_a_second_live_run_is_refused(finished, tmp_path, capsys):
    errors = []
    evaluate(
        "countdown",
        LLADA,
        out=tmp_path,
        on_sample=lambda _: errors.append(refusal(capsys, *FLAGS, "--out", tmp_path)),
        **SETTINGS,
    )
    assert "another run is writing" in errors[0]
    assert outcomes(tmp_path) == outcomes(finished)


@pytest.mark.parametrize("name", ["samples.jsonl", "summary.json", "run.json"])
def test_another_programs_files_are_left_alone(name, capsys, tmp_path):
    (tmp_path / name).write_text('{"mine": 1}\n')
    assert name in refusal(capsys, *FLAGS, "--out", tmp_path)
    assert read_rows(tmp_path / name) == [{"mine": 1}]


def test_a_run_that_stored_nothing_does_not_hold_the_folder(capsys, tmp_path):
    assert "dtype" in refusal(capsys, *FLAGS, "--dtype", "float33", "--out", tmp_path)
    assert cli(capsys, *FLAGS, "--out", tmp_path).status == 0


def test_a_later_format_is_refused(out, capsys):
    (out / "run.json").write_text(json.dumps({"format_version": 99}))
    assert "upgrade dlmfast" in refusal(capsys, *FLAGS, "--out", out)
