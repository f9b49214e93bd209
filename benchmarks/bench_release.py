"""This checkout beside the one that `--beside` names, on a CPU. Both run the measuring functions in this file."""

import functools
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from new_process import IMPORTED_FROM, in_new_process
from workloads import (
    SDAR_06B,
    TINY_LLADA,
    TINY_SDAR,
    add_requests,
    llada_8b_layers,
    random_prompt,
    step_times,
    tiled_model,
)

import dlmfast
from dlmfast import _native
from dlmfast.models.synthetic import llada_config, random_model

pytestmark = pytest.mark.usefixtures("on_a_cpu")

TOY = llada_config(32, 1, 2, 64, 300)


@pytest.fixture
def compare(beside, keep, tiny):
    """Runs `measure` in the two checkouts by turns, and keeps the best time of each case that it returns."""

    def run(measure, rounds, threads, **facts):
        seconds = {}
        for _ in range(1 if tiny else rounds):
            for side, checkout in (("dlmfast", IMPORTED_FROM), ("other", beside.path)):
                figures = in_new_process(measure, tiny, env={"OMP_NUM_THREADS": str(threads)}, checkout=checkout)
                for case, figure in figures.items():
                    best = seconds.setdefault(case, {})
                    best[side] = min(figure, best.get(side, figure))
        for case, best in seconds.items():
            where = {"device": "cpu", "threads": threads, "beside": beside.commit}
            keep({"group": "release", "case": case, **where, **facts, "seconds": best})

    return run


def new_engine(model, batch, **options):
    # The back end is named, so that a checkout which was not built fails, and does not just look slow.
    return dlmfast.Engine(model, batch_size=batch, backend="cpu", **options)


def toy_requests(model, batch, drafts=0):
    engine = new_engine(model, batch, cache="dual", lookahead=drafts)
    prompts = [random_prompt(20, seed) for seed in range(batch)]
    add_requests(engine, prompts, gen_length=64, block_length=32, policy="topk:k=1")
    return engine


def toy_steps(tiny):
    """The mean step of a decode, with the forward pass."""
    model = random_model(TOY)

    def mean_step(batch):
        times = step_times(toy_requests(model, batch))
        return sum(times) / len(times)

    rounds = {128: 1, 1: 1} if tiny else {128: 3, 1: 30}
    return {f"toy step, batch {batch}": min(mean_step(batch) for _ in range(rounds[batch])) for batch in rounds}


def host_times(tiny):
    """The processor time of the mean step, less that of the forward pass and of the scoring kernels."""
    model, left_out = random_model(TOY), {}

    def timed(name, function, *arguments, **keywords):
        started = time.process_time()
        result = function(*arguments, **keywords)
        left_out[name] = left_out.get(name, 0) + time.process_time() - started
        return result

    for owner, name in ((model, "logits"), (_native, "score"), (_native, "select")):
        setattr(owner, name, functools.partial(timed, name, getattr(owner, name)))

    def host_time(drafts):
        engine = toy_requests(model, 2 if tiny else 64, drafts)
        left_out.clear()
        started = time.process_time()
        steps = len(step_times(engine))
        seconds = time.process_time() - started
        assert {"logits", "score"} <= set(left_out), "the engine no longer calls what this leaves out"
        return (seconds - sum(left_out.values())) / steps

    rounds = range(1 if tiny else 3)
    return {f"host time, batch 64, {drafts} drafts": min(host_time(drafts) for _ in rounds) for drafts in (0, 3)}


def longest_gap(tiny):
    """The longest that a running request waits for new settled tokens, until a long prompt has its own first."""
    engine = new_engine(tiled_model(TINY_SDAR if tiny else SDAR_06B), 2)
    options = {"gen_length": 1024, "policy": "topk:k=2"}
    [stream] = add_requests(engine, [random_prompt(32, seed=0)], **options)
    step_times(engine, until=stream.settled)
    [arrival] = add_requests(engine, [random_prompt(64 if tiny else 4000, seed=1)], **options)

    def gap():
        known = len(stream.settled())
        assert stream.finish_reason is None, "the stream ended before the prompt did"
        return sum(step_times(engine, until=lambda: len(stream.settled()) > known))

    gaps = []
    while not arrival.settled():
        gaps.append(gap())
    return {"longest gap": max(gaps)}


def long_prompt_decode(tiny):
    model = tiled_model(TINY_LLADA if tiny else llada_8b_layers(4), torch.bfloat16, int8=True)
    engine, (prompt, answer) = new_engine(model, 1, cache="dual"), (40, 64) if tiny else (1000, 256)
    add_requests(engine, [random_prompt(prompt, seed=0)], gen_length=answer, block_length=32, policy="topk:k=3")
    return {"dual cache": sum(step_times(engine))}


def likelihood(tiny):
    """lm-eval's score of 3 tokens after 400. The tiny checkpoint's tokenizer gives each of these characters a token."""
    from dlmfast.experiments.harness import DiffusionLM

    tokenizer = dlmfast.load(Path(__file__).parents[1] / "tests/data/families/sdar-tiny", "cpu")[1]
    shape = TINY_SDAR | {"vocab_size": 509} if tiny else SDAR_06B | {"num_hidden_layers": 7, "vocab_size": 37984}
    lm = DiffusionLM((tiled_model(shape | {"mask_token_id": 504}), tokenizer), batch_size=8)

    def seconds(context):
        started = time.perf_counter()
        lm.loglikelihood([SimpleNamespace(args=(context, "7#9"))])
        return time.perf_counter() - started

    # Two contexts, so that the second does not find its prefix known.
    return {"likelihood": min(seconds(f"{digit}#" * 200) for digit in "12")}


def test_likelihood(compare):
    compare(likelihood, rounds=1, threads=2, model="7 layers of Qwen3-0.6B")


def test_host_time(compare):
    compare(host_times, rounds=5, threads=1)


def test_toy_step(compare):
    compare(toy_steps, rounds=6, threads=1)


def test_longest_gap(compare):
    compare(longest_gap, rounds=1, threads=2, model="Qwen3-0.6B", prompt=4000, tokens_a_step=2)


def test_long_prompt_decode(compare):
    facts = {"model": "4 layers of LLaDA-8B", "weights": "int8", "prompt": 1000, "answer": 256, "tokens_a_step": 3}
    compare(long_prompt_decode, rounds=2, threads=2, **facts)
