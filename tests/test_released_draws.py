"""Every client of the text layer draws from a seed what the released versions drew.

Each derives its answers' seeds by a rule of its own. data/released_draws.json holds what these functions return at
a9e35ba, so they use released names only.
"""

import contextlib
import io
import json
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from support import CHECKPOINTS, DATA

import dlmfast
from dlmfast.cli import main

MODELS = {"llada": CHECKPOINTS / "llada-tiny", "sdar": DATA / "families" / "sdar-tiny"}
PROMPTS = ["One", "And a longer one?", "One"]
SAMPLING = {"gen_length": 10, "temperature": 1.5, "seed": 7}
FLAGS = ["--device", "cpu", "--gen-length", "10", "--temperature", "1.5", "--seed", "7"]


def command(*arguments, lines):
    stdin, out = io.TextIOWrapper(io.BufferedReader(io.BytesIO("\n".join(lines).encode()))), io.StringIO()
    with patch("sys.stdin", stdin), contextlib.redirect_stdout(out):
        assert main([str(each) for each in arguments]) == 0
    return out.getvalue()


def llm(model, _):
    llm = dlmfast.LLM(model, device="cpu")
    outputs = llm.generate(PROMPTS[:2], n=2, **SAMPLING)
    outputs += llm.chat([[{"role": "user", "content": each}] for each in PROMPTS[:2]], **SAMPLING | {"seed": [3, 4]})
    return [[each.token_ids, each.finish_reason] for each in outputs]


def generate(model, _):
    records = map(json.loads, command("generate", "--model", model, "--json", *FLAGS, lines=PROMPTS).splitlines())
    return [[each[key] for key in ("policy", "tokens", "finish_reason", "forwards")] for each in records]


def chat(model, _):
    return command("chat", "--model", model, *FLAGS, lines=PROMPTS)


def server(model, _):
    from server_support import COMPLETIONS, serving

    with serving("--model", model) as running:
        body = {"prompt": PROMPTS[:2], "n": 2, "max_tokens": 10, "temperature": 1.5, "seed": 7}
        return [[each["text"], each["finish_reason"]] for each in running.call(COMPLETIONS, body)[1]["choices"]]


def evaluation(model, folder):
    (data := folder / "rows.jsonl").write_text("\n".join(json.dumps({"question": p, "answer": "1"}) for p in PROMPTS))
    samples, strategy = [], "deepconf:traces=4,warmup=2,window=2,keep=0.5"
    settings = SAMPLING | {"policy": "topk", "strategy": strategy, "device": "cpu", "on_sample": samples.append}
    summary = dlmfast.evaluation.evaluate("qa", model, data=data, **settings)
    traces = [trace for sample in sorted(samples, key=lambda each: each["index"]) for trace in sample["all_traces"]]
    figures = [summary[key] for key in ("positions", "tokens", "forwards", "cut_off", "confidence_stops")]
    return [figures, *([each[key] for key in ("text", "num_tokens", "stopped")] for each in traces)]


def lm_eval(model, _):
    from dlmfast.experiments.harness import DiffusionLM

    lm = DiffusionLM(model, device="cpu", gen_length=10, seed=7, batch_size=2)
    wishes = [{"do_sample": True, "temperature": 1.5}, {"until": ["e"]}, {"temperature": 2.0, "top_k": 9}]
    answers = lm.generate_until([SimpleNamespace(args=pair) for pair in zip(PROMPTS, wishes, strict=True)])
    return [*answers, *(lm.get_model_info()[key] for key in ("tokens_per_forward", "srr", "cut_off"))]


CLIENTS = [llm, generate, chat, server, evaluation, lm_eval]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("client", CLIENTS)
def test_a_seed_draws_what_it_drew(client, model, tmp_path):
    released = json.loads((DATA / "released_draws.json").read_text())
    assert client(MODELS[model], tmp_path) == released[f"{client.__name__} {model}"]
