"""A step of LLaDA-8B and Dream-7B through `Engine` on a GPU, in bf16 and int8.

The weights are random, so the schedule is fixed. Each time is a whole `Engine.step` by the host's clock.
"""

import statistics
from types import SimpleNamespace

import pytest
import torch
from workloads import add_requests, random_prompt, step_times

import dlmfast
from dlmfast.models.synthetic import DREAM_7B, LLADA_8B, llada_config, random_model

MODELS = {"LLaDA-8B": LLADA_8B, "Dream-7B": DREAM_7B}
DRAFTS = (0, 1, 3, 7)


@pytest.fixture(scope="module", params=[(name, kind) for name in MODELS for kind in ("bf16", "int8")], ids="-".join)
def case(request, device, tiny):
    name, weights = request.param
    if not (tiny and name == "LLaDA-8B") and device.type != "cuda":
        pytest.skip("a GPU benchmark")
    config, prompt, answer, block = (
        (llada_config(32, 2, 2, 64, 300), 24, 16, 8) if tiny else (MODELS[name], 1000, 256, 32)
    )
    facts = {"model": name, "weights": weights, "prompt": prompt, "answer": answer, "block": block}
    model = random_model(config, device, torch.bfloat16, int8=weights == "int8")
    facts |= {"group": "engine step", "device": device.type}
    return SimpleNamespace(model=model, facts=facts, prompt=prompt, answer=answer, block=block)


def decode_times(case, prompt=None, rows=1, lookahead=0, **options):
    """The seconds of each step of one dual-cache decode. The first is a whole-sequence pass."""
    engine = dlmfast.Engine(case.model, batch_size=rows, cache="dual", lookahead=lookahead)
    options = {"gen_length": case.answer, "block_length": case.block, "policy": "topk:k=4", **options}
    add_requests(engine, [random_prompt(prompt or case.prompt, row) for row in range(rows)], **options)
    return step_times(engine)


def warm_step_times(case, **options):
    decode_times(case, **options)
    return decode_times(case, **options)


def test_step(benchmark, keep, case):
    times = benchmark.pedantic(warm_step_times, (case,), rounds=1)
    sampled = warm_step_times(case, temperature=0.2, top_p=0.95, seed=0)
    seconds = {
        "cached step": statistics.median(times),
        "whole-sequence step": statistics.median(times[:: case.block // 4]),
        "cached step with top-p": statistics.median(sampled),
        "cached step at batch 8": statistics.median(warm_step_times(case, rows=8, gen_length=2 * case.block)),
    }
    keep({**case.facts, "case": "step", "seconds": seconds})


def test_unseen_prompt_lengths(benchmark, keep, case):
    """Each length is decoded twice. Whatever a library plans or compiles for a new shape slows the first time only."""
    benchmark.pedantic(decode_times, (case,), rounds=1)
    lengths = [case.prompt - less for less in (3, 10, 17)]
    first, second = zip(*((sum(decode_times(case, n)), sum(decode_times(case, n))) for n in lengths), strict=True)
    keep(
        {**case.facts, "case": "unseen", "seconds": {"unseen": statistics.mean(first), "seen": statistics.mean(second)}}
    )


def test_lookahead(benchmark, keep, case):
    def cached_pass(drafts):
        return statistics.median(warm_step_times(case, lookahead=drafts, policy="topk:k=1", gen_length=2 * case.block))

    seconds = benchmark.pedantic(lambda: {f"{drafts} drafts": cached_pass(drafts) for drafts in DRAFTS}, rounds=1)
    keep({**case.facts, "case": "lookahead", "seconds": seconds})
