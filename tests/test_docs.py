"""Runs the manual's examples, with tiny checkpoints in place of the real ones. The evaluation pages have their own."""

import re
import shlex
from pathlib import Path

import pytest
from support import CHECKPOINTS

from dlmfast.cli import main

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", *(f"docs/{name}.md" for name in ("python", "policies", "models", "migration", "command-line"))]
PAGES += [
    "docs/caches.md",
    "docs/chat.md",
    "docs/constraints.md",
    "docs/going-fast.md",
    "docs/rollouts.md",
    "docs/int8.md",
    "docs/text.md",
    "docs/training.md",
]
STAND_INS = {
    "GSAI-ML/LLaDA-8B-Instruct": "llada-tiny",
    "Dream-org/Dream-v0-Instruct-7B": "dream-tiny",
    "FacebookAI/roberta-base": "dream-tiny",
}


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace, ran = (ROOT / page).read_text("utf-8"), {}, 0
    for name, tiny in STAND_INS.items():
        text = text.replace(name, (CHECKPOINTS / tiny).as_posix())
    for language, code in re.findall(r"```(python|diff|sh)\n(.*?)```", text, re.DOTALL):
        if language == "sh":
            commands = [shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines()]
            for command in (each for each in commands if each and each[0].endswith("dlmfast")):
                assert main(command[1:]) == 0, command
                ran += 1
        else:
            after = "\n".join(line[1:] for line in code.splitlines() if not line.startswith("-"))
            exec(after if language == "diff" else code, namespace)
            ran += 1
    assert ran


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(#([^)]*))?\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor
