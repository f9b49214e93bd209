"""What `suffix_window` and `refresh_every` save on a CPU, at LLaDA-8B's width, in int8, after a long prompt.

The last layer does little for a prompt's rows, so a model of few layers gains a little less than the real one would.
"""

import functools
from types import SimpleNamespace

import pytest
import torch
from workloads import CPU, TINY_LLADA, add_requests, llada_8b_layers, random_prompt, step_times, tiled_model

import dlmfast
from dlmfast.bench.comparison import Comparison

pytestmark = pytest.mark.usefixtures("on_a_cpu")

BLOCK, TOKENS_A_STEP, WINDOW, REFRESH = 32, 3, 96, 4


@pytest.fixture
def case(tiny):
    model = tiled_model(TINY_LLADA if tiny else llada_8b_layers(4), torch.bfloat16, int8=True)
    prompt = random_prompt(40 if tiny else 1000, seed=0)
    facts = {"layers": model.arch.layers, "prompt": len(prompt), "block": BLOCK, "tokens_a_step": TOKENS_A_STEP}
    return SimpleNamespace(model=model, prompt=prompt, facts=facts | {"suffix_window": WINDOW})


def decode(case, gen_length, tokens, **options):
    """Decodes the first `tokens` of an answer."""
    engine = dlmfast.Engine(case.model, batch_size=1, cache="dual")
    options |= {"gen_length": gen_length, "block_length": BLOCK, "policy": f"topk:k={TOKENS_A_STEP}"}
    [request] = add_requests(engine, [case.prompt], **options)
    step_times(engine, until=lambda: len(request.settled()) >= tokens)
    engine.abort(request)


def test_both_options(run_comparison, case):
    plain = functools.partial(decode, case, 256, 256)
    variants = {"both options": functools.partial(plain, suffix_window=WINDOW, refresh_every=REFRESH), "plain": plain}
    facts = {"case": "decode", **case.facts, "refresh_every": REFRESH, "answer": 256}
    # The best of the rounds leaves out the cold one.
    run_comparison(Comparison("opening", facts, variants, CPU, rounds=2, threads=2), warm_up=False)


def test_first_block_of_a_long_answer(run_comparison, case):
    variants = {
        f"answer {length}": functools.partial(decode, case, length, BLOCK, suffix_window=WINDOW)
        for length in (4000, 256)
    }
    facts = {"case": "first block", **case.facts}
    run_comparison(Comparison("opening", facts, variants, CPU, rounds=3, threads=2), warm_up=False)
