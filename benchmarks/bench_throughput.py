"""The GPU's headline figures: tokens a second by batch size, and where a step's time goes.

The weights are random, so the schedule is fixed. The GPU check gives each model a process of its own: a fault in one
kernel spoils all that follow it, a profiler can slow its process for good, and a second profile can come back empty.
"""

import gc
import time
from types import SimpleNamespace

import pytest
import torch
from timeline import profile_parts, seconds_by_kernel
from workloads import TINY_LLADA, TINY_SDAR, add_requests, random_prompt, step_times

import dlmfast
from dlmfast.loading.memory import check_fit
from dlmfast.models import synthetic
from dlmfast.models.architecture import read_architecture
from dlmfast.models.synthetic import LLADA2_MINI, LLADA_8B, SDAR_8B, llada2_config, random_model

TINY = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
TINY |= {"vocab_size": 300, "mask_token_id": 299, "intermediate_size": 96}
TINY_MOE = TINY | {"num_experts": 8, "moe_intermediate_size": 16, "expert_intermediate_size": 16}
# The shape, its stand-in for a rehearsal, the cache, the block's length, tokens a pass, and batch sizes.
MODELS = {
    "LLaDA2.0-mini": (LLADA2_MINI, llada2_config(64, 2, 4, 2, 96, 300, 8, 16), None, 32, 3, (1, 16, 64)),
    "SDAR-8B": (SDAR_8B, TINY_SDAR, None, 4, 2, (1, 16, 32, 64)),
    "LLaDA-8B": (LLADA_8B, TINY_LLADA, "dual", 32, 3, (1, 16, 64)),
    # LLaDA2.1 has LLaDA2.0-mini's shape.
    "Nemotron-8B": (synthetic.NEMOTRON_8B, synthetic.NEMOTRON_8B | TINY, None, 32, 3, (1, 16)),
    "iLLaDA": (synthetic.ILLADA_8B, synthetic.ILLADA_8B | TINY, "dual", 32, 3, (1, 16)),
    "LLaDA-MoE": (synthetic.LLADA_MOE_7B, synthetic.LLADA_MOE_7B | TINY_MOE, "dual", 32, 3, (1, 16)),
    "SDAR-30B-A3B": (synthetic.SDAR_30B, synthetic.SDAR_30B | TINY_MOE, None, 4, 2, (1, 16)),
}
# With LLaDA-8B's half a megabyte of keys and values a token, 64 such requests take 17 GB.
PROMPT, ANSWER = 256, 256
# Few enough to stay inside a first block of 32, so that none is a pass over the whole sequence.
PROFILED_STEPS = 8


@pytest.fixture(scope="module", params=[(name, kind) for kind in ("bf16", "int8") for name in MODELS], ids="-".join)
def case(request, device, tiny):
    if not tiny and device.type != "cuda":
        pytest.skip("a GPU benchmark")
    name, weights = request.param
    config, tiny_config, cache, block, tokens_a_step, batches = MODELS[name]
    if not tiny:
        gc.collect()  # the model before, with its graphs
        try:
            check_fit(read_architecture(config), device, torch.bfloat16, None if weights == "bf16" else weights)
        except ValueError as error:
            pytest.skip(str(error))
    prompt, answer = (32, 32) if tiny else (PROMPT, ANSWER)
    sizes = {"prompt": prompt, "answer": answer, "block": block, "tokens_a_step": tokens_a_step}
    return SimpleNamespace(
        model=random_model(tiny_config if tiny else config, device, torch.bfloat16, int8=weights == "int8"),
        cache=cache,
        batches=(1, 2) if tiny else batches,
        options={"gen_length": answer, "block_length": block, "policy": f"topk:k={tokens_a_step}"},
        facts={"device": device.type, "model": name, "weights": weights, **sizes},
    )


def start(case, batch, prompt=None, **options):
    # An engine that kept its prefixes would spare the timed decode its prompts, and would not pass on its graphs.
    engine = dlmfast.Engine(case.model, batch_size=batch, cache=case.cache, prefix_caching=False)
    prompts = [random_prompt(prompt or case.facts["prompt"], seed) for seed in range(batch)]
    return engine, add_requests(engine, prompts, **case.options | options)


def warm_decode(case, batch, **options):
    """The seconds of each step of a second decode. The first compiles kernels, captures graphs and sizes the cache."""
    step_times(start(case, batch, **options)[0])
    return step_times(start(case, batch, **options)[0])


def test_tokens_a_second(keep, case):
    """Of whole decodes, with the passes over the prompts."""
    for batch in case.batches:
        times = warm_decode(case, batch)
        values = {"tokens a second": batch * case.facts["answer"] / sum(times), "passes": len(times)}
        keep({"group": "throughput", "case": "decode", **case.facts, "batch": batch, "values": values})


def test_suffix_window_and_refresh_every(keep, case, tiny):
    if case.cache != "dual":
        pytest.skip("block-causal models ignore both options")
    batch, prompt, options = 2 if tiny else 16, 40 if tiny else 1000, {"suffix_window": 96, "refresh_every": 4}
    seconds = {
        "both options": sum(warm_decode(case, batch, prompt=prompt, **options)),
        "plain": sum(warm_decode(case, batch, prompt=prompt)),
    }
    facts = {**case.facts, "prompt": prompt, "batch": batch, **options}
    keep({"group": "opening", "case": "decode", **facts, "seconds": seconds})


def test_profile(keep, case, device, tiny):
    """The profiler slows the host but hardly the device, so the step is timed without it, and the kernels with it."""
    if case.facts["weights"] != "bf16":
        pytest.skip("one profile for each model")

    def after_the_prompts(batch):
        engine, requests = start(case, batch)
        step_times(engine, until=lambda: all(request.steps for request in requests))
        return engine

    def steps(engine):
        started = time.perf_counter()
        for _ in range(PROFILED_STEPS):
            engine.step()
        seconds = (time.perf_counter() - started) / PROFILED_STEPS
        assert engine.num_running == engine.config.batch_size, "a request failed or finished"
        return seconds

    def step_seconds(batch):
        engine = after_the_prompts(batch)
        seconds = steps(engine)
        engine.abort_all()
        return seconds

    # The largest first, since a cache that grows drops the graphs. The best of three leaves out the cold one.
    batches = sorted(case.batches, reverse=True)
    whole = {batch: min(step_seconds(batch) for _ in range(1 if tiny else 3)) for batch in batches}
    profiled = {}
    with profile_parts(device) as (part, kernels):
        for batch in batches:
            engine = after_the_prompts(batch)
            with part(f"batch {batch}"):
                profiled[batch] = steps(engine)
            engine.abort_all()
    for batch in case.batches:
        by_kernel = {name: time / PROFILED_STEPS for name, time in seconds_by_kernel(kernels[f"batch {batch}"]).items()}
        busy = sum(by_kernel.values())
        seconds = {"step": whole[batch], "device busy": busy, "host's gap": whole[batch] - busy}
        seconds["step under the profiler"] = profiled[batch]
        keep(
            {"group": "profile", "case": "step", **case.facts, "batch": batch, "seconds": seconds, "kernels": by_kernel}
        )
