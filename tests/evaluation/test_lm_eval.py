import json
import math
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from evaluation_support import DREAM, LLADA, ROWS, SDAR, read_rows, write_rows

import dlmfast
from dlmfast.experiments import harness
from dlmfast.experiments.harness import DiffusionLM
from dlmfast.utils import text


def requests(*pairs):
    return [SimpleNamespace(args=pair) for pair in pairs]


def test_loglikelihood_is_that_of_llm():
    lm = DiffusionLM(LLADA, device="cpu", cfg_scale=1.5, cache="dual")
    ((estimate, _),) = lm.loglikelihood(requests(("The answer:", "7#9")))
    expected = dlmfast.LLM(lm.model, lm.tokenizer).loglikelihood("The answer:", "7#9", cfg_scale=1.5)
    assert [estimate] == pytest.approx(expected, abs=1e-4)


def test_a_rolling_likelihood_covers_each_token_once_and_is_called_a_bound(monkeypatch):
    monkeypatch.setattr(harness, "WINDOW", 4)
    lm = DiffusionLM(SDAR, device="cpu")
    with pytest.warns(UserWarning, match="lower bound"):
        values = lm.loglikelihood_rolling(requests(("7#9#7#9",), ("",)))
    ids, llm = lm.tokenizer("7#9#7#9")["input_ids"], dlmfast.LLM(lm.model, lm.tokenizer)
    windows = llm.loglikelihood([[], ids[2:3], ids[5:6]], [ids[:3], ids[3:6], ids[6:]])
    assert len(ids) == 7 and values == pytest.approx([sum(windows), 0])
    assert "upper bound" in lm.get_model_info()["perplexity_note"]


def test_a_score_depends_on_its_request_alone():
    one, other = ("It is ", "a long way"), ("", "Nothing before")
    scores = DiffusionLM(DREAM, device="cpu", mc_num=8).loglikelihood(requests(one, other, ("It is", " a long way")))
    batched = DiffusionLM(DREAM, device="cpu", mc_num=8, batch_size=5).loglikelihood(requests(other, one))
    assert [score for score, _ in batched] == pytest.approx([scores[1][0], scores[0][0]], rel=1e-4)
    lm = DiffusionLM(DREAM, device="cpu")
    assert lm.encoder.pair(*one) == lm.encoder.pair("It is", " a long way")


def test_is_greedy_follows_topk():
    lm = DiffusionLM(LLADA, device="cpu")
    context = lm.tokenizer("Once upon")["input_ids"]
    greedy = dlmfast.decode(lm.model, context, 4, 4, "topk", stop_at_eos=False).tokens[0].tolist()
    right, wrong = (lm.scorer.pair(context, [*greedy[:3], greedy[3] + off]) for off in (0, 1))
    assert lm.scorer.is_greedy(right) and not lm.scorer.is_greedy(wrong)


def test_generate_until_is_decode_cut_at_the_stop():
    arguments = f"pretrained={LLADA},gen_length=16,policy=dico:seeds=2,rule=threshold,guidance=none"
    lm = DiffusionLM.create_from_arg_string(arguments, {"device": "cpu", "batch_size": "2"})
    policy, prompts = "dico:guidance=none,rule=threshold,seeds=2", ["A short one", "And a longer question?"]
    result = dlmfast.decode(lm.model, lm.tokenizer(prompts)["input_ids"], 16, policy=policy)
    whole = [text.Detokenizer(lm.tokenizer)(text.before_end(row, lm.info.end_ids)) for row in result.tokens.tolist()]
    stop = whole[1][3:5]
    answers = lm.generate_until(requests((prompts[0], {"until": []}), (prompts[1], {"until": ["never", stop]})))
    assert answers == [whole[0], whole[1].partition(stop)[0]]
    assert (lm.get_model_info()["srr"], lm.get_model_info()["policy"]) == (pytest.approx(result.srr), policy)
    sampled = requests(*[(prompts[1], {"do_sample": True, "temperature": 2.0})] * 3)
    assert len(set(lm.generate_until(sampled))) == 3 and lm.generate_until(sampled) == lm.generate_until(sampled)


def test_arguments_as_lm_eval_passes_them():
    arguments = f"pretrained={LLADA},gen_length=4,trust_remote_code=True,quantize=int8,cache=none,lookahead=0,eos_id=7"
    lm = DiffusionLM.create_from_arg_string(f"{arguments},banned_ids={' '.join(map(str, range(20, 400)))}")
    context = lm.tokenizer("Once")["input_ids"]
    tokens = dlmfast.decode(lm.model, context, 4, eos_id=7, banned_ids=range(20, 400)).tokens[0].tolist()
    assert lm.generate_until(requests(("Once", {}))) == [text.Detokenizer(lm.tokenizer)(text.before_end(tokens, [7]))]
    assert lm.get_model_info()["quantize"] == lm.model.quantize == "int8"
    assert DiffusionLM("bundled", seeds=2).policy == "dico:seeds=2"


def test_a_block_causal_family_keeps_its_defaults():
    lm = DiffusionLM(SDAR, gen_length=8, mc_num=2)
    tokens = dlmfast.decode(lm.model, lm.tokenizer("Once")["input_ids"], 8).tokens[0].tolist()
    assert lm.generate_until(requests(("Once", {}))) == [
        text.Detokenizer(lm.tokenizer)(text.before_end(tokens, lm.info.end_ids))
    ]
    assert lm.policy == "threshold" and lm.loglikelihood(requests(("Once", " upon")))[0][0] < 0


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_bad_logits_are_an_error_and_not_a_score(value):
    lm = DiffusionLM(LLADA, device="cpu")
    lm.model.final_norm.data[0] = value
    with pytest.raises(ValueError, match="logits at token 0 of a continuation"):
        lm.loglikelihood(requests(("Once", "7")))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"genlength": 8}, "did you mean 'gen_length'"), ({"batch_size": "auto"}, "a number"), ({"mc_num": 0}, "mc_num")],
)
def test_mistakes_are_refused_before_the_model_loads(arguments, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        DiffusionLM(str(tmp_path), **arguments)


@pytest.mark.heavy
def test_the_real_lm_eval_runs_both_kinds_of_task(tmp_path):
    choices = [{"question": "Is snow white?", "choices": ["yes", "not at all"], "label": 0}] * 2
    kinds = {
        "words": (ROWS["gsm8k"], {"doc_to_target": "answer", "generation_kwargs": {"until": ["Question:"]}}),
        "picks": (choices, {"doc_to_target": "label", "doc_to_choice": "choices", "output_type": "multiple_choice"}),
    }
    for name, (rows, settings) in kinds.items():
        files = {"data_files": {"test": write_rows(tmp_path / f"{name}.jsonl", rows)}}
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
        task |= {"doc_to_text": "Question: {{question}}\nAnswer:", **settings}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task))
    command = [sys.executable, "-m", "dlmfast", "lm-eval", "--model", "dlmfast", "--tasks", "words,picks"]
    command += ["--model_args", f"pretrained={LLADA},gen_length=8,policy=topk:k=2,mc_num=4,stop_at_eos=false"]
    command += ["--include_path", ".", "--device", "cpu", "--batch_size", "2", "--output_path", "out"]
    command += ["--log_samples", "--apply_chat_template", "--trust_remote_code"]
    environment = os.environ | {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "policy=topk:k=2 srr=2.00 tps=" in done.stdout
    results = json.loads(next(tmp_path.glob("out/*/results_*.json")).read_text())
    assert "exact_match,none" in results["results"]["words"] and "acc,none" in results["results"]["picks"]
    assert results["config"]["srr"] == 2 and results["config"]["tps"] > 0
    scored = read_rows(next(tmp_path.glob("out/*/samples_picks_*.jsonl")))[0]["filtered_resps"]
    assert len(scored) == 2 and all(float(score) < 0 for score, _ in scored)
