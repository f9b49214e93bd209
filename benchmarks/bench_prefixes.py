"""What a block-causal model saves by computing a shared prefix once."""

import itertools

import pytest
from workloads import CPU, SDAR_06B, TINY_SDAR, add_requests, random_prompt, step_times, tiled_model

import dlmfast
from dlmfast.bench.comparison import Comparison

pytestmark = pytest.mark.usefixtures("on_a_cpu")


def test_rows_for_samples_of_one_prompt(keep):
    """A count, which depends on neither the model's size nor the processor."""
    samples, prompt, answer = 8, random_prompt(400, seed=0), 8
    engine = dlmfast.Engine(tiled_model(TINY_SDAR), batch_size=samples)
    options = {"gen_length": answer, "policy": "topk:k=1", "temperature": 1.0}
    requests = [engine.add(prompt, stop_at_eos=False, seed=seed, **options) for seed in range(samples)]
    step_times(engine)
    facts = {"case": "samples", "samples": samples, "prompt": len(prompt), "answer": answer, "tokens_a_step": 1}
    rows = sum(request.work.tokens for request in requests)
    keep({"group": "prefix", "device": "cpu", **facts, "values": {"rows": rows}})


def test_first_text_after_a_known_prefix(run_comparison, tiny):
    """From `add` to the answer's first settled token. Every request ends with a turn of its own."""
    prefix, turn = 64 if tiny else 4000, 32
    model, seeds = tiled_model(TINY_SDAR if tiny else SDAR_06B), itertools.count(1)
    engine = dlmfast.Engine(model, batch_size=1)

    def first_text(seed):
        prompt = random_prompt(prefix, seed) + random_prompt(turn, next(seeds))
        [request] = add_requests(engine, [prompt], gen_length=32, policy="topk:k=2")
        step_times(engine, until=request.settled)
        engine.abort(request)

    variants = {"known prefix": lambda: first_text(0), "new prefix": lambda: first_text(next(seeds))}
    facts = {"case": "first text", "model": "Qwen3-0.6B", "prefix": prefix, "turn": turn}
    first_text(0)
    run_comparison(Comparison("prefix", facts, variants, CPU, rounds=2, threads=2), warm_up=False)
