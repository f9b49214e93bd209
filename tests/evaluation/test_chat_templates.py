"""A run's prompts follow the family's template defaults and the user's template, and never mix with other ones."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from chat_support import ROOM, Parrot, tokenizer_with
from evaluation_support import LLADA, SDAR, cli, outcomes

from dlmfast.evaluation import evaluate
from dlmfast.experiments.harness import DiffusionLM
from dlmfast.models.families import FAMILIES

QWEN = Path(SDAR).with_name("a2d-qwen3-mdlm-tiny")
THINKING = "{{ messages[-1].content }}{% if enable_thinking is false %}<think> quick{% endif %}"


def run(model, out, limit=2, **settings):
    return evaluate("countdown", model, out=out, limit=limit, gen_length=8, device="cpu", **settings)


@pytest.fixture
def thinker(tmp_path):
    folder = shutil.copytree(QWEN, tmp_path / "qwen-mdlm")
    (folder / "chat_template.jinja").write_text(THINKING)
    return folder


def test_a_run_from_before_the_defaults_goes_on_with_its_own_prompts(thinker, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(FAMILIES, "a2d-qwen3-mdlm", replace(FAMILIES["a2d-qwen3-mdlm"], template_defaults={}))
        run(thinker, tmp_path / "begun", limit=1)
        old = run(thinker, tmp_path / "old")
        run(QWEN, tmp_path / "unaffected", limit=1)
    with pytest.warns(UserWarning, match="keeps those prompts"):
        resumed = run(thinker, tmp_path / "begun")
    new = run(thinker, tmp_path / "new")
    assert outcomes(tmp_path / "begun") == outcomes(tmp_path / "old") != outcomes(tmp_path / "new")
    assert resumed["config"]["prompt_digest"] == old["config"]["prompt_digest"] != new["config"]["prompt_digest"]
    assert run(QWEN, tmp_path / "unaffected")["config"]["prompt_digest"] == old["config"]["prompt_digest"]


def test_a_named_template_is_known_by_its_content(tmp_path, capsys):
    (template := tmp_path / "mine.jinja").write_text(THINKING)
    first = run(LLADA, tmp_path / "run", limit=1, chat_template=template)
    with pytest.raises(ValueError, match="prompt content"):
        run(LLADA, tmp_path / "run")
    grid = f'task = "countdown"\nmodel = "{LLADA}"\nlimit = 1\ngen_length = 8\nchat_template = "moved.jinja"\n'
    (tmp_path / "grid.toml").write_text(grid)
    template.rename(tmp_path / "moved.jinja")
    cli(capsys, "sweep", tmp_path / "grid.toml", "--out", tmp_path / "sweep", "--device", "cpu")
    (stored,) = (tmp_path / "sweep").glob("*/run.json")
    assert json.loads(stored.read_text())["config"]["prompt_digest"] == first["config"]["prompt_digest"]


def test_lm_eval_has_the_defaults(thinker):
    lm = DiffusionLM(thinker, device="cpu")
    assert lm.apply_chat_template([{"role": "user", "content": "a"}]) == "a<think> quick"
    assert lm.chat_template(True) == "{% set enable_thinking = False %}" + THINKING


def test_lm_evals_stop_strings_may_hold_special_tokens():
    tokenizer = tokenizer_with("<|im_start|>")
    lm = DiffusionLM((Parrot(tokenizer, "7<|im_start|>user b"), tokenizer), gen_length=ROOM, policy="topk:k=50")
    asked = [SimpleNamespace(args=("a", {"until": until})) for until in (["<|im_start|>user"], "<|im_start|>", [""])]
    assert lm.generate_until(asked) == ["7", "7", "7user b"]
