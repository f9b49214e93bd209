"""`score` and the whole decision, beside plain torch. The cases that carry a target come first."""

import pytest
import torch

from dlmfast.bench.comparison import Comparison
from dlmfast.bench.kernels import compare_decision, compare_score
from dlmfast.sampling.policies import STEPWISE

LLADA_VOCAB = 126464
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ROWS = [1, 8, 32, 256, 1024, 4096, 8192]
VOCABS = [1024, 4096, 16384, 65536, LLADA_VOCAB, 262144]


@pytest.fixture
def sized(tiny):
    return lambda rows, vocab: (min(rows, 4), vocab // 256) if tiny else (rows, vocab)


def labelled(comparison, label, rounds):
    comparison.facts["case"], comparison.rounds = label, rounds
    return comparison


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_score(run_comparison, device, sized, tiny, dtype):
    compiled = dtype == torch.bfloat16 or (dtype == torch.float32 and not tiny)
    rows = 4096 if device.type == "cuda" else 256
    comparison = compare_score(*sized(rows, LLADA_VOCAB), dtype, device, compiled, every_backend=True)
    run_comparison(labelled(comparison, "headline", 9))


@pytest.mark.parametrize(("policy", "rows"), [("threshold", 32), ("factor", 32), ("threshold", 256), ("dico", 256)])
def test_decision_on_a_fresh_block(run_comparison, device, sized, policy, rows):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    run_comparison(
        labelled(compare_decision(policy, *sized(rows, LLADA_VOCAB), dtype, device, masked_share=1), "fresh", 7)
    )


def test_two_threads(run_comparison, device, sized):
    if device.type != "cpu":
        pytest.skip("a CPU benchmark")
    one = compare_score(*sized(256, LLADA_VOCAB), torch.float32, device)

    def on_two(name):
        return lambda: (torch.set_num_threads(2), one.variants[name]())

    variants = {name: one.variants[name] for name in ("dlmfast", "read")}
    variants |= {f"{name}, two threads": on_two(name) for name in variants}
    run_comparison(Comparison("threads", one.facts, variants, device, rounds=25))


@pytest.mark.parametrize("vocab", VOCABS)
def test_score_by_vocabulary(run_comparison, device, sized, vocab):
    run_comparison(labelled(compare_score(*sized(256, vocab), torch.bfloat16, device), "by vocabulary", 3))


@pytest.mark.parametrize("rows", ROWS)
def test_by_rows(run_comparison, device, sized, rows):
    # On a CPU, 8,192 rows of LLaDA's vocabulary would need 16 GB for the float64 baseline.
    vocab = LLADA_VOCAB if device.type == "cuda" else 16384
    score = compare_score(*sized(rows, vocab), torch.bfloat16, device)
    decision = compare_decision("factor", *sized(rows, vocab), torch.bfloat16, device)
    score.variants |= {f"decision: {name}": decision.variants[name] for name in ("dlmfast", "torch, masked rows")}
    run_comparison(labelled(score, "by rows", 3))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("policy", STEPWISE)
def test_decision(run_comparison, device, sized, policy, dtype):
    run_comparison(labelled(compare_decision(policy, *sized(128, LLADA_VOCAB), dtype, device), "by policy", 3))
