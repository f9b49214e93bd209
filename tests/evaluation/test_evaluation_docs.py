"""Runs the manual's examples, with a tiny checkpoint for the real model and small samples for the hub's data."""

import csv
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
from evaluation_support import LLADA, ROWS, cli, write_rows

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "configs", "configs", ignore=shutil.ignore_patterns("data"))


def examples(page):
    """Writes the blocks that name a file. Yields each Python block as text, and each command as its arguments."""
    manual = (ROOT / "docs" / page).read_text(encoding="utf-8").replace("GSAI-ML/LLaDA-8B-Instruct", LLADA)
    blocks = re.findall(r"(?ms)^```(\w+) ?(\S*)\n(.*?)^```", manual)
    assert blocks
    for language, filename, code in blocks:
        if filename:
            Path(filename).write_text(code)
        elif language == "python":
            yield code
        elif language == "sh":
            yield from (shlex.split(line.removeprefix("dlmfast ")) for line in code.replace("\\\n", " ").splitlines())


def run_here(page, capsys):
    for example in examples(page):
        if isinstance(example, str):
            exec(example, {})
        else:
            result = cli(capsys, *example)
            assert result.status == 0, (example, result.err)


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
def test_evaluation(capsys, tmp_path, monkeypatch):
    def download(repository, filename, **_):
        task = next(task for task in ROWS if task in repository.lower().replace("-", ""))
        return write_rows(tmp_path / "hub.jsonl", ROWS[task] if "train" in filename else ROWS[task][:1])

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    run_here("evaluation.md", capsys)


@pytest.mark.heavy
def test_experiments_with_the_bundled_models_whole_sweep(capsys):
    config = Path("configs/bundled.toml")
    config.write_text(config.read_text().replace("limit = 300", "limit = 40"))
    run_here("experiments.md", capsys)
    with open("runs/bundled/report/report.csv", newline="") as file:
        runs = {row["policy"]: row for row in csv.DictReader(file)}
    assert len(runs) == 13 and float(runs["topk"]["accuracy"]) >= 95
    assert float(runs["threshold:threshold=0.3"]["srr"]) > float(runs["threshold"]["srr"]) > 2
    assert Path("runs/bundled/report/plot-1.png").exists()


@pytest.mark.slow
def test_lm_eval(tmp_path):
    # In processes of their own, since `datasets` reads where its cache is on import.
    environment = os.environ | {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    for example in examples("lm-eval.md"):
        arguments = ["-c", example] if isinstance(example, str) else ["-m", "dlmfast", *example]
        done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
        assert done.returncode == 0 and "exact_match" in done.stdout, done.stderr
