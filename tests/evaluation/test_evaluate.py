"""Whole runs: their figures, their votes, and their files."""

import json
import re
import shutil
import sys
import time

import numpy as np
import pytest
import scipy.stats
import torch
import transformers
from evaluation_support import DREAM, LLADA, ROWS, Parrot, cli, outcomes, read_rows, refusal, write_rows
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import dlmfast
from dlmfast.engine.work import Work
from dlmfast.evaluation import evaluate, traces
from dlmfast.evaluation.flops import read_shape
from dlmfast.evaluation.metrics import wilson
from dlmfast.evaluation.settings import policy_name
from dlmfast.evaluation.voting import read_strategy
from dlmfast.utils import text


@pytest.fixture(scope="module")
def llada():
    return dlmfast.load(LLADA, "cpu")


@pytest.fixture
def words(tmp_path):
    return write_rows(tmp_path / "words.jsonl", ROWS["gsm8k"])


def samples_of(*arguments, **settings):
    samples = []
    summary = evaluate(*arguments, on_sample=samples.append, **settings)
    return summary, sorted(samples, key=lambda sample: sample["index"])


@pytest.mark.parametrize("protocol", ["corrected", "paper"])
@pytest.mark.parametrize("task", ROWS)
def test_each_task_runs_from_the_command_line(task, protocol, capsys, tmp_path):
    data, out = write_rows(tmp_path / "data.jsonl", ROWS[task]), tmp_path / "out"
    (tmp_path / "system.txt").write_text("Be brief.")
    shared = ["--task", task, "--data", data, "--protocol", protocol, "--run-code"]
    shared += [] if shutil.which("bwrap") else ["--no-sandbox"]
    flags = ["--shots", 1, "--shots-file", data, "--system-file", tmp_path / "system.txt"] * (protocol == "paper")
    model = DREAM if protocol == "paper" else LLADA
    result = cli(capsys, "eval", *shared, *flags, "--model", model, "--gen-length", 8, "--limit", 2, "--out", out)
    assert result.status == 0 and f"{protocol} protocol" in result.out
    assert re.search(r"strategy +accuracy.* SRR +TPS +avg tokens +TFLOPs +time", result.out)
    assert re.search(r"accuracy 0\.0%  TPS \d.* left", result.err)

    samples, summary = read_rows(out / "samples.jsonl"), json.loads((out / "summary.json").read_text())
    assert [sample["index"] for sample in samples] == list(range(min(2, len(ROWS[task]))))
    assert samples[0].keys() >= {"question", "gold_answer", "generated_answer", "correct"}
    trace_fields = {"trace_id", "text", "num_tokens", "min_conf", "mean_conf", "answer", "selected"}
    assert samples[0]["all_traces"][0].keys() >= trace_fields
    assert samples[0]["metadata"].keys() == {"strategy", "config", "results"}
    assert summary["protocol"] == samples[0]["metadata"]["config"]["protocol"] == protocol
    assert (summary["dataset"]["size"], summary["dataset"]["subset_size"]) == (len(ROWS[task]), len(samples))
    assert (summary["model"]["name"], summary["model"]["precision"]) == (model, "float32")
    assert protocol != "paper" or summary["positions"] == summary["budget"] == 8 * len(samples)
    if task != "math500":  # its worker takes seconds to start
        again = cli(capsys, "grade", *shared, "--outputs", out / "samples.jsonl").out.splitlines()
        assert [json.loads(line)["answer"] for line in again] == [sample["generated_answer"] for sample in samples]


def test_the_figures_are_those_of_decode(llada, words):
    model, tokenizer = llada
    settings = {"gen_length": 24, "block_length": 8, "policy": "threshold:threshold=0.7", "cache": "dual"}
    summary, samples = samples_of("qa", llada, data=words, batch_size=3, **settings)
    result = dlmfast.decode(model, [text.encode(tokenizer, row["question"]) for row in ROWS["gsm8k"]], **settings)
    ends = (model.config.eos_token_id, model.config.eot_token_id)
    kept = [text.before_end(row, ends) for row in result.tokens.tolist()]
    assert [sample["text"] for sample in samples] == [text.Detokenizer(tokenizer)(ids) for ids in kept]
    assert [sample["metadata"]["results"]["forwards"] for sample in samples] == result.forwards.tolist()
    assert summary["srr"] == pytest.approx(result.srr)
    assert summary["tokens_per_forward"] == pytest.approx(sum(map(len, kept)) / int(result.forwards.sum()))
    assert summary["token_efficiency"] == pytest.approx(sum(map(len, kept)) / (4 * 24))
    assert summary["early_stop_rate"] == (result.order < 0).any(1).float().mean()
    assert summary["tps"] * summary["seconds"] == pytest.approx(int((result.order >= 0).sum()))


def test_accuracy_and_what_is_cut(words):
    parrot = Parrot(lambda prompt: "7<|eot_id|> 57" if "half" in prompt else "57", 16)
    corrected, samples = samples_of("gsm8k", parrot.pair, data=words, gen_length=16, block_length=8)
    assert [sample["correct"] for sample in samples] == [True, False, False, True]
    assert (corrected["accuracy"], corrected["early_stop_rate"], corrected["tflops"]) == (50, 1, None)
    assert all("user" in prompt for prompt in parrot.prompts)

    parrot.prompts.clear()
    paper, samples = samples_of("gsm8k", parrot.pair, data=words, gen_length=16, protocol="paper", shots=0)
    assert samples[3]["text"] == "7 57"
    assert (paper["accuracy"], paper["scores"]) == (25, {"flexible-extract": 25, "strict-match": 0})
    assert paper["positions"] == 64 and paper["tokens"] == corrected["tokens"]
    assert not any("user" in prompt for prompt in parrot.prompts)


def test_seconds_leave_out_warm_up_and_grading(words, monkeypatch):
    now = [0.0]

    def spend(seconds):
        now[0] += seconds
        return "1"

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    parrot = Parrot(lambda _: spend(1), 4)
    summary = evaluate("qa", parrot.pair, data=words, gen_length=4, policy="topk", on_sample=lambda _: spend(100))
    assert summary["seconds"] == pytest.approx(summary["forwards"]) and now[0] > 400 + summary["forwards"]


def test_errors_are_recorded_and_counted(tmp_path):
    rows = [ROWS["mbpp"][1], ROWS["mbpp"][2], ROWS["mbpp"][1] | {"text": "Long. " * 500}]
    parrot = Parrot(lambda prompt: "while 1: pass" if "add 3" in prompt else "def add(x): return x+2", 24, 400)
    settings = {"data": write_rows(tmp_path / "rows.jsonl", rows), "run_code": True, "sandbox": False}
    with pytest.warns(UserWarning, match="2 of 3 samples have an error"):
        summary, samples = samples_of("mbpp", parrot.pair, gen_length=24, grader_timeout=1, **settings)
    assert [sample["error"] and sample["error"]["kind"] for sample in samples] == [None, "timeout", "too_long"]
    assert (summary["questions"], summary["correct"], summary["errors"]) == (3, 1, 2)
    assert summary["error_kinds"] == {"timeout": 1, "too_long": 1}


def test_a_run_in_which_no_prompt_fits_is_stored_and_fails(capsys, tmp_path):
    flags = ["--task", "sudoku", "--limit", 2, "--model", LLADA, "--gen-length", 5000, "--out", tmp_path]
    result = cli(capsys, "eval", *flags)
    assert result.status == 1 and "2 too_long" in result.err and "every sample failed" in result.err
    assert json.loads((tmp_path / "summary.json").read_text())["srr"] is None


@pytest.mark.parametrize("strategy", ["self_consistency:traces=3", "deepconf:traces=5,warmup=2,window=4,keep=0.5"])
def test_samples_depend_on_the_seed_and_not_on_the_batch(llada, tmp_path, strategy):
    def run(name, **settings):
        shared = {"strategy": strategy, "temperature": 1.5, "gen_length": 12, "limit": 3}
        evaluate("countdown", llada, out=tmp_path / name, **shared | settings)
        return outcomes(tmp_path / name)

    alone = run("alone", batch_size=1)
    assert alone == run("batched", batch_size=7)
    assert alone[:2] == run("fewer", limit=2)
    assert alone != run("other", seed=1)
    assert len(set(alone[0][2])) > 1
    assert len({traces.trace_seed(seed, i, t) for seed in range(4) for i in range(4) for t in range(4)}) == 64


@pytest.mark.parametrize("cache", [None, "dual"])
def test_deepconf_stops_traces_and_saves_passes(llada, words, cache):
    settings = {
        "data": words,
        "temperature": 1.5,
        "gen_length": 24,
        "block_length": 12,
        "policy": "topk",
        "cache": cache,
    }
    full, whole = samples_of("qa", llada, strategy="deepconf:traces=8,window=4", **settings)
    early, stopped = samples_of("qa", llada, strategy="deepconf:traces=8,window=4,warmup=3,keep=0.5", **settings)
    assert early["forwards"] < full["forwards"] and early["confidence_stop_rate"] > 0 == full["confidence_stop_rate"]
    for before, after in zip(whole, stopped, strict=True):
        bar = np.median([trace["weight"] for trace in before["all_traces"][:3]])
        for old, new in zip(before["all_traces"], after["all_traces"], strict=True):
            if new["stopped"] == "confidence":
                assert new["trace_id"] >= 3 and old["weight"] < bar and not new["voted"] and new["answer"] is None
            else:
                assert new["text"] == old["text"]


def test_a_vote_is_reported(words):
    class Unsure(Parrot):
        def forward(self, ids):
            logits = super().forward(ids)
            logits[:, -2, self.tokenizer.convert_tokens_to_ids("8")] = 19.0
            return logits

    settings = {"data": words, "gen_length": 2, "temperature": 1, "strategy": "self_consistency:traces=41"}
    summary, samples = samples_of("qa", Unsure(lambda _: "7", 2).pair, **settings)
    results, lines = samples[3]["metadata"]["results"], samples[3]["all_traces"]
    sevens = sum(line["answer"] == "7" for line in lines)
    assert 20 < sevens < 41 and samples[3]["correct"] and summary["accuracy"] == 25
    assert [(vote["answer"], vote["votes"]) for vote in results["top_votes"]] == [("7", sevens), ("8", 41 - sevens)]
    assert (results["unique_answers"], results["consensus_strength"]) == (2, pytest.approx(sevens / 41, abs=1e-6))
    assert [line["selected"] for line in lines] == [line["answer"] == "7" for line in lines]
    assert (results["min_conf"], results["max_conf"]) == pytest.approx((1 / (1 + np.e), 1 / (1 + 1 / np.e)), abs=1e-4)


def test_votes_by_hand():
    def winner(strategy, answers, confidences):
        vote = read_strategy(strategy).vote(answers, [np.array(each) for each in confidences], str.__eq__)
        return answers[vote.tally[0][0][0]]

    answers, confidences = ["a", "b", "a", None], [[0.3, 0.3], [0.9, 0.9], [0.4, 0.4], [1.0]]
    assert winner("self_consistency", answers, confidences) == "a"
    assert winner("self_consistency", [None, "b", "a"], [[1]] * 3) == "b"
    assert winner("deepconf:keep=1", answers, confidences) == "b"
    assert winner("deepconf:keep=1", answers, [[0.5], [0.9], [0.5], [1]]) == "a"
    assert winner("deepconf:keep=0.1", answers, [[0.5], [0.9], [0.5], [1]]) == "b"
    trace = np.array([1.0] * 9 + [0.2, 0.4] + [1.0] * 9 + [0.8])
    weights = {"lowest": 0.3, "bottom": (0.3 + 0.6) / 2, "tail": 0.9, "mean": 19.4 / 21}
    for score, weight in weights.items():
        assert read_strategy(f"deepconf:window=2,score={score}").weight(trace) == pytest.approx(weight)


@pytest.mark.parametrize("cache", [None, "prefix", "dual"])
@pytest.mark.parametrize("folder", [LLADA, DREAM])
def test_flops_are_those_that_torch_counts(folder, cache, words, monkeypatch):
    pair = dlmfast.load(folder, "cpu")
    monkeypatch.setattr(traces.TimedEngine, "_warm_up", lambda *_: None)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        # torch cannot count what our own kernels compute.
        options = {"cache": cache, "backend": "torch", "suffix_window": 2, "refresh_every": 2 if cache else 1}
        summary = evaluate("qa", pair, data=words, limit=1, gen_length=12, block_length=6, **options)
    assert summary["tflops"] * 1e12 == pytest.approx(counter.get_total_flops())
    assert summary["model"]["parameters"] == sum(tensor.numel() for tensor in pair[0].parameters())


def test_flops_of_a_llama_config():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=3, vocab_size=50, attn_implementation="eager")
    model, shape, work = transformers.LlamaForCausalLM(config), read_shape(vars(config)), Work(10, 100, 10, 100, 10)
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 10, dtype=torch.long))
    assert shape.by_layer(work) == pytest.approx(counter.get_total_flops(), rel=1e-3)  # RoPE's angles are a product too
    assert shape.rule_of_thumb(work) == 2 * 10 * sum(p.numel() for p in model.parameters() if p.ndim == 2)
    assert read_shape(vars(transformers.BertConfig())) is None


@pytest.mark.parametrize(("correct", "total"), [(0, 5), (5, 5), (37, 164), (1, 1319)])
def test_the_interval_is_wilsons(correct, total):
    interval = scipy.stats.binomtest(correct, total).proportion_ci(method="wilson")
    assert wilson(correct, total) == pytest.approx([100 * interval.low, 100 * interval.high], abs=1e-4)


def test_a_policy_has_one_name():
    assert policy_name("topk:k=1") == "topk"
    assert policy_name("dico: seeds=8,margin=inf,threshold=0.95,factor=2.0") == "dico:factor=2,margin=inf,seeds=8"


def test_the_bundled_model_is_the_default():
    summary = evaluate("sudoku", limit=20, policy="topk")
    assert summary["accuracy"] >= 90 and summary["srr"] == 1
    assert (summary["model"]["name"], summary["config"]["gen_length"]) == ("bundled", dlmfast.bundled.SUDOKU_LENGTH)
    assert (
        evaluate("sudoku", dlmfast.load(dlmfast.bundled.FOLDER), limit=20, policy="topk")["tokens"] == summary["tokens"]
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--task", "gsm8"], "did you mean 'gsm8k'"),
        (["--task", "qa"], "needs --data"),
        (["--task", "qa", "--protocol", "paper"], "no protocol for the task qa"),
        (["--task", "qa", "--data", "absent.csv"], "absent.csv cannot be read"),
        (["--task", "countdown", "--model", "bundled"], "--model"),
        (["--policy", "dico:seed=2"], "did you mean 'seeds'"),
        (["--limit", "0"], "limit must be an integer of at least 1"),
        (["--gen-length", "0"], "gen_length must be"),
        (["--temperature", "nan"], "temperature must be"),
        (["--grader-timeout", "0"], "grader_timeout must be"),
        (["--strategy", "deepconf"], "needs a temperature"),
        (["--strategy", "deepconf:warmup=8"], "warmup must be at most 7"),
        (["--strategy", "deepconf:warmup=2,score=mean"], "needs score=lowest"),
        (["--strategy", "self-consistency"], "did you mean 'self_consistency'"),
    ],
)
def test_a_mistake_is_refused_before_the_model_loads(flags, message, capsys, tmp_path):
    command = ["eval", "--task", "sudoku", "--model", tmp_path, "--out", tmp_path / "out", *flags]
    assert message in refusal(capsys, *command)
    assert not (tmp_path / "out").exists()


def test_the_bundled_model_names_the_question_that_it_cannot_read(words):
    with pytest.raises(ValueError, match=r"question 1 \(.*words.jsonl\).*--model"):
        evaluate("qa", data=words)


def test_a_missing_extra_is_named_and_other_tasks_need_none(llada, words, capsys, tmp_path, monkeypatch):
    for module in ("math_verify", "pyarrow", "lm_eval", "matplotlib"):
        monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / "rows.parquet").write_bytes(b"PAR1")
    for task, data in (("math500", words), ("gsm8k", tmp_path / "rows.parquet")):
        assert "'eval' extra" in refusal(capsys, "grade", "--task", task, "--data", data, "--outputs", data)
    assert "'lm-eval' extra" in refusal(capsys, "lm-eval", "--tasks", "gsm8k")
    assert evaluate("gsm8k", llada, data=words, gen_length=4)["questions"] == 4


def test_python_mistakes(llada):
    with pytest.raises(ValueError, match="did you mean 'gen_length'"):
        evaluate("sudoku", llada, genlength=8)
    with pytest.raises(ValueError, match=r"\(model, tokenizer\)"):
        evaluate("sudoku", llada[0])
