"""Runs the manual's examples, with a tiny checkpoint for the real model and small samples for the hub's data."""

import re
import shlex
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from evaluation_support import LLADA, ROWS, cli, write_rows

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
@pytest.mark.parametrize("page", ["evaluation.md"])
def test_the_examples_run(page, capsys, tmp_path, monkeypatch):
    def download(repository, filename, **_):
        task = next(task for task in ROWS if task in repository.lower().replace("-", ""))
        return write_rows(tmp_path / "hub.jsonl", ROWS[task] if "train" in filename else ROWS[task][:1])

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    manual = (ROOT / "docs" / page).read_text().replace("GSAI-ML/LLaDA-8B-Instruct", LLADA)
    blocks = re.findall(r"(?ms)^```(\w+) ?(\S*)\n(.*?)^```", manual)
    assert blocks
    for language, filename, code in blocks:
        if filename:
            Path(filename).write_text(code)
        elif language == "python":
            exec(code, {})
        elif language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                program, *arguments = shlex.split(line)
                result = cli(capsys, *arguments)
                assert (program, result.status) == ("dlmfast", 0), (line, result.err)
