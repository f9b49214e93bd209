"""The engine's options reach an evaluation, and its failures reach the user."""

import functools
import json
import re
from pathlib import Path

import pytest
import torch
from evaluation_support import LLADA, ROWS, SDAR, Parrot, cli, read_rows, refusal, write_rows

import dlmfast
from dlmfast.evaluation import evaluate
from dlmfast.evaluation.settings import DEFAULTS
from dlmfast.options import DecodeParams, EngineConfig, LoadConfig, options_of
from dlmfast.utils import text

SUDOKU = ["eval", "--task", "sudoku", "--limit", 2]


@pytest.fixture
def words(tmp_path):
    return write_rows(tmp_path / "words.jsonl", ROWS["gsm8k"])


def test_every_option_is_a_setting_and_is_stored():
    names = options_of(DecodeParams, EngineConfig).keys()
    assert names <= DEFAULTS.keys() and names <= evaluate("sudoku", limit=1)["config"].keys()


def test_banned_and_end_ids_from_the_command_line(words, capsys, tmp_path):
    model, tokenizer = dlmfast.load(LLADA)
    prompt = text.encode(tokenizer, ROWS["gsm8k"][0]["question"])
    banned = dlmfast.decode(model, prompt, 12).tokens[0, 0].item()
    tokens = dlmfast.decode(model, prompt, 12, banned_ids=[banned], stop_at_eos=False).tokens[0].tolist()
    flags = ["--banned-ids", banned, "--eos-id", tokens[5], "--no-stop-at-eos", "--gen-length", 12]
    result = cli(capsys, "eval", "--task", "qa", "--data", words, "--model", LLADA, "--out", tmp_path / "out", *flags)
    assert result.status == 0, result.err
    sample = read_rows(tmp_path / "out" / "samples.jsonl")[0]
    assert sample["text"] == text.Detokenizer(tokenizer)(text.before_end(tokens, tokens[5:6]))
    assert sample["metadata"]["results"]["positions"] == 12


@pytest.mark.parametrize("block_length", [None, 16])
@pytest.mark.parametrize("folder", sorted(Path(SDAR).parent.glob("*-tiny")), ids=lambda folder: folder.name)
def test_each_family_is_decoded_as_decode_does_by_default(folder, block_length, words):
    (model, tokenizer), samples = dlmfast.load(folder), []
    summary = evaluate(
        "qa", folder, data=words, limit=1, gen_length=20, block_length=block_length, on_sample=samples.append
    )
    result = dlmfast.decode(model, text.encode(tokenizer, ROWS["gsm8k"][0]["question"]), 20, block_length)
    assert samples[0]["text"] == text.Detokenizer(tokenizer)(
        text.before_end(result.tokens[0].tolist(), dlmfast.Engine(model).info.end_ids)
    )
    assert summary["forwards"] == result.forwards.item() and summary["tflops"] > 0


def test_lookahead_saves_passes_and_changes_no_answer():
    plain, ahead = (evaluate("sudoku", limit=3, policy="topk", lookahead=drafts) for drafts in (0, 3))
    assert (ahead["steps"], ahead["correct"]) == (plain["steps"], plain["correct"])
    assert ahead["mean_conf"] == pytest.approx(plain["mean_conf"], abs=1e-4) and ahead["forwards"] < plain["forwards"]


def test_a_familys_defaults_are_stored(words, tmp_path):
    run = functools.partial(evaluate, "qa", SDAR, data=words, limit=1, gen_length=8, out=tmp_path / "out")
    config = run()["config"]
    assert (config["policy"], config["block_length"], config["cache"]) == ("threshold", 4, "exact")
    assert run(policy="threshold:threshold=0.9", cache="exact")["config"] == config
    with pytest.raises(ValueError, match="cache is 'exact' there"):
        run(cache="none")


def test_answers_match_a_regex_or_a_schema(words, capsys, tmp_path):
    command = ["eval", "--task", "qa", "--data", words, "--model", LLADA, "--gen-length", 8, "--out"]
    assert cli(capsys, *command, tmp_path / "regex", "--regex", "[0-9]{2}").status == 0
    assert all(re.fullmatch("[0-9]{2}", row["text"]) for row in read_rows(tmp_path / "regex" / "samples.jsonl"))
    assert "constraint is 'regex [0-9]{2}' there" in refusal(capsys, *command, tmp_path / "regex", "--regex", "a")

    (schema := tmp_path / "schema.json").write_text('{"enum": [1, "a"]}', "utf-16")
    assert cli(capsys, *command, tmp_path / "schema", "--json-schema", schema).status == 0
    assert all(json.loads(row["text"]) in (1, "a") for row in read_rows(tmp_path / "schema" / "samples.jsonl"))
    assert "4 of 4 samples" in cli(capsys, *command, tmp_path / "schema", "--json-schema", '{"enum":[1,"a"]}').err


def test_answers_that_reach_gen_length_are_counted(words, capsys, tmp_path):
    replies = {"half": "7", "lorry": "2125\nQuestion: and on and on and on and on and on"}
    parrot = Parrot(lambda prompt: next((v for k, v in replies.items() if k in prompt[-120:]), "so " * 40), 16)
    assert evaluate("gsm8k", parrot.pair, data=words, gen_length=16)["cut_off"] == 3
    # An answer that a stop string ends is complete.
    shots = write_rows(tmp_path / "shots.jsonl", ROWS["gsm8k"][:1])
    assert evaluate("gsm8k", parrot.pair, data=words, gen_length=16, shots=1, shots_file=shots)["cut_off"] == 2
    result = cli(capsys, *SUDOKU, "--gen-length", 10, "--out", tmp_path / "out")
    assert "2 of 2 answers were cut off by gen_length" in result.out
    assert re.search(r"accuracy.* tokens/pass +tokens/s +cut off +SRR", result.out) and "padding" in result.out


def test_tags_that_are_special_tokens_reach_the_grader(words):
    parrot = Parrot(lambda _: "<answer>7</answer> in 3 steps", 16)
    parrot.tokenizer.add_special_tokens({"additional_special_tokens": ["<answer>", "</answer>"]})
    parrot.config.vocab_size, samples = len(parrot.tokenizer), []
    evaluate("gsm8k", parrot.pair, data=words, gen_length=16, on_sample=samples.append)
    assert {sample["generated_answer"] for sample in samples} == {"7"}


def test_two_policies_get_a_warning(capsys, tmp_path):
    result = cli(capsys, *SUDOKU, "--model", "bundled", "--policy", "topk", "--policy", "factor", "--out", tmp_path)
    assert result.status == 0 and "only --policy factor counts" in result.err and "factor" in result.out


@pytest.mark.parametrize("failure", [lambda: torch.empty(1 << 60, dtype=torch.uint8), lambda: bytearray(1 << 60)])
def test_a_lack_of_memory_is_one_line_and_a_smaller_batch_resumes(failure, capsys, tmp_path, monkeypatch):
    from dlmfast.models.transformer import Transformer

    def logits(self, batch, backend, whole=Transformer.logits):
        started = (tmp_path / "samples.jsonl").stat().st_size
        return failure() if started and len(batch.input_ids) > 150 else whole(self, batch, backend)

    monkeypatch.setattr(Transformer, "logits", logits)
    command = [*SUDOKU, "--limit", 12, "--policy", "topk", "--out", tmp_path]
    assert re.search("out of memory.*batch.size", refusal(capsys, *command, "--batch-size", 6))
    assert "6 of 12 samples were in" in cli(capsys, *command, "--batch-size", 1).err


@pytest.mark.parametrize("name", [*DEFAULTS, *options_of(LoadConfig), "on_sample", "progress", "out"])
def test_every_argument_is_checked(name):
    with pytest.raises(ValueError):
        evaluate(**{"task": "sudoku", "limit": 1, name: object()})


def test_the_going_fast_sweep_counts_fewer_flops_under_each_approximation(words, tmp_path, capsys):
    config = Path(__file__).parents[2] / "configs" / "going-fast.toml"
    settings = [f"--set={each}" for each in (f"data={words}", "shots=0", "gen_length=192", "policy=topk:k=16")]
    cli(
        capsys,
        "sweep",
        config,
        "--model",
        LLADA,
        "--limit",
        1,
        *settings,
        "--set=stop_at_eos=false",
        "--out",
        tmp_path / "o",
    )
    summaries = [json.loads(path.read_text()) for path in (tmp_path / "o").rglob("summary.json")]
    keys = "cache", "suffix_window", "refresh_every"
    flops = {tuple(each["config"][key] for key in keys): each["tflops"] for each in summaries}
    order = [(None, None, 1), (None, 96, 1), ("dual", 96, 1), ("dual", 96, 2), ("dual", 96, 4)]
    assert len(flops) == 8 and [flops[key] for key in order] == sorted({flops[key] for key in order}, reverse=True)
