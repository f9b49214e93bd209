"""A stored result belongs to exactly what produced it, however that is spelled."""

import functools
import importlib
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from evaluation_support import LLADA, ROWS, cli, outcomes, read_rows, refusal, write_rows

import dlmfast
from dlmfast.evaluation import digests, evaluate
from dlmfast.evaluation.content import of_code
from dlmfast.evaluation.source import Source
from dlmfast.models.formats import float as linear

SMALL = {"limit": 2, "gen_length": 4}
FLAGS = ["eval", "--task", "countdown", "--limit", 2, "--gen-length", 4]
POLICY = """
from helper import BAR

class Mine:
    def __init__(self, k=1):
        self._k = k

    def select(self, scores, state):
        return scores.confidence > BAR
"""


@pytest.fixture
def model(tmp_path):
    return Path(shutil.copytree(LLADA, tmp_path / "model"))


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module, and makes the next import read it as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    names = set()

    def forget():
        importlib.invalidate_caches()
        for name in names:
            sys.modules.pop(name, None)

    def write(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        names.add(name)
        forget()

    yield write
    forget()


def flip_a_middle_bit(model):
    shard = max(model.glob("*.safetensors"), key=lambda path: path.stat().st_size)
    content = bytearray(shard.read_bytes())
    assert len(content) > 2 * 65536 + 8
    content[len(content) // 8 * 4] ^= 1
    shard.write_bytes(content)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (flip_a_middle_bit, "model content"),
        (lambda model: edit_json(model / "config.json", rope_theta=100.0), "model content"),
        (lambda model: edit_json(model / "tokenizer_config.json", chat_template="{{ 1 }}"), "tokenizer content"),
        (lambda model: (model / "chat_template.jinja").write_text("{{ 1 }}"), "tokenizer content"),
    ],
)
def test_a_changed_checkpoint_is_refused_by_name(model, tmp_path, capsys, change, name):
    command = [*FLAGS, "--model", model, "--out", tmp_path / "runs" / "before"]
    assert cli(capsys, *command).status == 0
    (model / "trainer_state.json").write_text("{}")
    assert "2 of 2 samples were in" in cli(capsys, *command).err
    change(model)
    assert name in refusal(capsys, *command)
    assert cli(capsys, *command[:-1], tmp_path / "runs" / "after").status == 0
    assert "stand in 2 sections" in cli(capsys, "report", tmp_path / "runs").out


def test_large_files_get_the_same_digest_from_several_threads(monkeypatch):
    shards = digests.weight_files(Path(LLADA))
    alone = digests.of_files(shards)
    monkeypatch.setattr(digests, "_THREADS_FROM", 0)
    monkeypatch.setattr(digests, "_CHUNK", 1000)
    assert len(shards) == 3 and digests.of_files(shards) == alone


def test_an_adapter_and_the_quantisation_are_part_of_a_run(tmp_path):
    def save_adapter(value):
        width, stem = (
            json.loads(Path(LLADA, "config.json").read_text())["d_model"],
            "base_model.model.model.transformer",
        )
        factors = {"A": torch.full((1, width), value), "B": torch.ones(width, 1)}
        tensors = {f"{stem}.blocks.0.q_proj.lora_{name}.weight": each for name, each in factors.items()}
        safetensors.torch.save_file(tensors, adapter / "adapter_model.safetensors")

    (adapter := tmp_path / "adapter").mkdir()
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["blocks.0.q_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    save_adapter(0.1)
    run = functools.partial(evaluate, "countdown", LLADA, out=tmp_path / "out", **SMALL)
    summary = run(adapter=adapter, quantize="int8")
    assert (summary["model"]["quantize"], summary["model"]["adapter"]) == ("int8", str(adapter))
    with pytest.raises(ValueError, match="quantize is 'int8' there and None here"):
        run(adapter=adapter)
    save_adapter(0.2)
    for other in (adapter, None):
        with pytest.raises(ValueError, match="adapter content"):
            run(adapter=other, quantize="int8")


def test_a_loaded_model_is_known_by_every_weight_and_its_tokenizer(tmp_path):
    model, tokenizer = dlmfast.load(LLADA, "cpu")
    run = functools.partial(evaluate, "countdown", (model, tokenizer), out=tmp_path, **SMALL)
    assert run() == run() == evaluate("countdown", dlmfast.load(LLADA, "cpu"), out=tmp_path, **SMALL)
    model.embedding.weight.data[100, 7] += 1
    with pytest.raises(ValueError, match="model content"):
        run()
    tokenizer.add_tokens(["new"])
    with pytest.raises(ValueError, match="tokenizer content"):
        run()


def test_a_named_policy_is_known_by_its_source(module, tmp_path, capsys):
    command = ["eval", "--task", "sudoku", "--limit", 2, "--out", tmp_path / "runs" / "first", "--policy"]
    module("helper", "BAR = 0.9")
    module("mine", POLICY)
    assert cli(capsys, *command, "mine.Mine").status == 0
    module("mine", f"# A comment changes nothing.\n{POLICY}")
    assert "2 of 2 samples were in" in cli(capsys, *command, "mine.Mine:k=1.0").err
    assert "policy content" in refusal(capsys, *command, "mine.Mine:k=2")
    module("helper", "BAR = 0.5")
    assert "policy content" in refusal(capsys, *command, "mine.Mine")
    module("helper", "BAR = 0.9")
    module("mine", POLICY.replace(">", "<"))
    assert "policy content" in refusal(capsys, *command, "mine.Mine")
    assert cli(capsys, *command, "mine.Mine", "--out", tmp_path / "runs" / "second").status == 0
    assert cli(capsys, "report", tmp_path / "runs").out.count("| mine.Mine (code ") >= 2


def test_a_grader_is_known_by_its_source(module, tmp_path, capsys):
    data = write_rows(tmp_path / "rows.jsonl", ROWS["gsm8k"])
    command = [*FLAGS, "--task", "qa", "--data", data, "--model", LLADA, "--out", tmp_path / "out", "--grader"]
    module("marks", "def judge(text, gold):\n    return True\n")
    assert cli(capsys, *command, "marks.judge").status == cli(capsys, *command, "marks.judge").status == 0
    assert "grader is 'marks.judge' there" in refusal(capsys, *command, "exact")
    module("marks", "def judge(text, gold):\n    return False\n")
    assert "grader content" in refusal(capsys, *command, "marks.judge")


class Holder:
    def __init__(self, value):
        self.value, self.itself = value, self

    def select(self, scores, state):
        return []


def closing_over(number):
    return lambda: number


@pytest.mark.parametrize(
    "make",
    [
        lambda n: [1, n],
        lambda n: {"a": {"b": (n,)}},
        lambda n: {"x", "y", n},
        lambda n: np.where(np.arange(5000) == 2500, n, 0),
        lambda n: torch.full((3,), n, dtype=torch.bfloat16),
        lambda n: Holder(n),
        lambda n: functools.partial(max, n),
        lambda n: [lambda: 1, lambda: 2][n - 1],
        lambda n: [min, max][n - 1],
        closing_over,
    ],
)
def test_a_policy_object_is_known_by_its_attributes(make):
    assert of_code(Holder(make(1))) == of_code(Holder(make(1))) != of_code(Holder(make(2)))


def test_a_changed_list_attribute_is_refused(tmp_path):
    run = functools.partial(evaluate, "sudoku", out=tmp_path, limit=1, policy=(policy := Holder([1])))
    assert run() == run()
    policy.value.append(2)
    with pytest.raises(ValueError, match="policy content"):
        run()


def test_a_constant_that_a_script_sets_is_part_of_a_policy(module):
    module("helper", "BAR = 0.9")
    module("mine", POLICY)
    mine = importlib.import_module("mine")
    first = of_code(mine.Mine())
    mine.BAR = 0.5
    second = of_code(mine.Mine())
    mine.Mine.width = [4]
    assert len({first, second, of_code(mine.Mine())}) == 3


@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"dtype": "bfloat16"}])
def test_weights_in_any_layout_have_a_digest(options, monkeypatch):
    monkeypatch.setattr(linear, "PACK_FROM", 1)
    (model, _), (twin, _) = pair = dlmfast.load(LLADA, "cpu", **options), dlmfast.load(LLADA, "cpu", **options)
    config = evaluate("countdown", pair[0], **SMALL)["config"]
    assert config["model_digest"] == digests.of_model(twin) and config["quantize"] == options.get("quantize")
    name = "model.transformer.blocks.0.ff_out.weight"
    model.update_weights({name: torch.ones(model.arch.shapes()[name])})
    assert digests.of_model(model) != digests.of_model(twin)


def test_a_policy_in_a_script_is_known_by_its_code_and_not_by_the_rest():
    def digest(source):
        exec(source, script := {"__name__": "__main__"})
        return of_code(script["Mine"]())

    source = POLICY.replace("from helper import BAR", "BAR = 0.9")
    assert digest(source) == digest(f"limit = 20\n{source}")
    assert len({digest(source), digest(source.replace(">", "<")), digest(source.replace("0.9", "0.8"))}) == 3


@pytest.mark.parametrize(
    "spelling",
    [
        {"dtype": "float32"},
        {"dtype": torch.float32},
        {"dtype": "auto"},
        {"policy": "dico:seeds=4", "block_length": 128, "stop_at_eos": True, "banned_ids": [9, 5, 5]},
        {"cache": "none", "top_p": 1, "temperature": 0, "chat": True, "lookahead": 0},
    ],
)
def test_equal_spellings_are_one_run(spelling, tmp_path, monkeypatch):
    settings = SMALL | {"dtype": "fp32", "banned_ids": (5, 9), "out": tmp_path}
    summary = evaluate("countdown", LLADA, **settings)
    monkeypatch.delattr(Source, "get")
    assert evaluate("countdown", LLADA, **settings | spelling) == summary
    with pytest.raises(ValueError, match="dtype is 'float32' there and 'bfloat16' here"):
        evaluate("countdown", LLADA, **settings | spelling | {"dtype": "bf16"})


@pytest.mark.parametrize("from_file", [False, True])
def test_a_higher_limit_extends_a_run(from_file, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", ROWS["countdown"]) if from_file else None
    run = functools.partial(evaluate, "countdown", LLADA, data=data, gen_length=4, temperature=1)
    run(limit=2, out=tmp_path / "grown")
    kept, new = (tmp_path / "grown" / "samples.jsonl").read_text(), []
    assert run(limit=3, out=tmp_path / "grown", on_sample=new.append)["questions"] == 3
    assert [sample["index"] for sample in new] == [2]
    assert (tmp_path / "grown" / "samples.jsonl").read_text().startswith(kept)
    run(limit=3, out=tmp_path / "whole")
    assert outcomes(tmp_path / "grown") == outcomes(tmp_path / "whole")


def test_the_manuals_example_extends_a_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    manual = (Path(__file__).parents[2] / "docs" / "results.md").read_text("utf-8")
    first, second = (cli(capsys, *line.split()[1:]) for line in manual.splitlines() if line.startswith("dlmfast eval"))
    assert first.status == second.status == 0 and "10 of 20 samples were in" in second.err


def test_other_questions_do_not_extend_a_run(tmp_path):
    run = functools.partial(evaluate, "countdown", LLADA, out=tmp_path / "out", gen_length=4)
    run(data=write_rows(tmp_path / "rows.jsonl", ROWS["countdown"][:2]))
    with pytest.raises(ValueError, match="data content"):
        run(data=write_rows(tmp_path / "rows.jsonl", ROWS["countdown"][::-1]))


def interrupt(sample):
    raise KeyboardInterrupt


def test_an_interrupted_run_takes_a_smaller_batch_and_limit(tmp_path, capsys):
    with pytest.raises(KeyboardInterrupt):
        evaluate("sudoku", out=tmp_path, limit=50, policy="topk", on_sample=interrupt)
    summary = evaluate("sudoku", out=tmp_path, limit=10, policy="topk", batch_size=2)
    assert (summary["questions"], summary["batch_sizes"]) == (10, [2, 8])
    assert "Resumed with another batch size" in cli(capsys, "report", tmp_path).out
    with pytest.warns(UserWarning, match="its speed is that of batch 2"):
        assert evaluate("sudoku", out=tmp_path, limit=10, policy="topk", batch_size=4) == summary


def test_a_sweep_extends_and_resumes_its_runs(tmp_path, capsys):
    def sweep(*flags):
        assert cli(capsys, "sweep", tmp_path / "grid.toml", "--out", out, *flags).status == 0
        return sorted(path.parent for path in out.glob("*/run.json"))

    out = tmp_path / "out"
    (tmp_path / "grid.toml").write_text('task = "sudoku"\ndtype = ["fp32", "float32"]')
    (folder,) = sweep("--limit", 2)
    kept = read_rows(folder / "samples.jsonl")
    (folder,) = sweep("--limit", 4)
    assert read_rows(folder / "samples.jsonl")[:2] == kept

    (folder / "summary.json").unlink()
    write_rows(folder / "samples.jsonl", kept)
    (folder,) = sweep("--limit", 4, "--set", "batch_size=2")
    assert json.loads((folder / "summary.json").read_text())["batch_sizes"] == [2, 8]
    assert len(sweep("--limit", 4, "--set", "batch_size=1")) == 2  # a finished run keeps its batch size
    assert "Not whole" not in cli(capsys, "report", out).out
