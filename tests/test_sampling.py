import math

import numpy as np
import pytest
import torch
from scipy import stats
from support import BACKENDS, Scripted, device_of, interpreted, noise, random_prompts, same_filters, tiny

import dlmfast
from dlmfast.ops import backends
from dlmfast.ops.buffers import Banned, SamplerInput, logit_scale
from dlmfast.ops.interface import Backend

LOGITS = torch.tensor([2.0, 1.0, 0.5, -math.inf, 0.0, -1.0, -1.5, 9.0])
MASK = 7


def sample(backend, count, logits=LOGITS, mask_id=MASK, **options):
    model = Scripted(logits.to(device_of(backend)).expand(count, -1))
    return dlmfast.decode(model, [], count, count, f"topk:k={count}", mask_id=mask_id, backend=backend, **options)


def check_against_the_reference(backend, *arguments, **options):
    """The interpreter is too slow for enough draws to judge frequencies by, so its draws must be the reference's."""
    actual, expected = (sample(each, 24, *arguments, **options) for each in (backend, "torch"))
    assert torch.equal(actual.tokens, expected.tokens) and len(actual.tokens.unique()) > 1
    torch.testing.assert_close(actual.confidence, expected.confidence, rtol=1e-5, atol=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"temperature": 1.3}, [0, 1, 2, 4, 5, 6]),
        ({"temperature": 0.7, "banned_ids": [0, 5]}, [1, 2, 4, 6]),
        ({"temperature": 1.0, "top_k": 3}, [0, 1, 2]),
        ({"temperature": 1.0, "top_p": 0.7}, [0, 1]),  # 0.55, then 0.76
        ({"temperature": 2.0, "top_p": 0.7, "top_k": 5}, [0, 1, 2]),  # 0.36, 0.58, 0.74
    ],
)
def test_frequencies_fit(backend, options, kept):
    if interpreted(backend):
        return check_against_the_reference(backend, seed=0, **options)
    results = [sample(backend, 1024, seed=seed, **options) for seed in range(8)]
    tokens = torch.cat([result.tokens[0] for result in results])
    counts = tokens.bincount(minlength=8)[kept].numpy()
    assert counts.sum() == len(tokens)
    expected = (LOGITS[kept].double() / options["temperature"]).softmax(0).numpy() * len(tokens)
    assert stats.chisquare(counts, expected).pvalue > 1e-3
    # The confidence is the drawn token's, without temperature or filters.
    scored = LOGITS.index_fill(0, torch.tensor(options.get("banned_ids", []), dtype=torch.int64), -math.inf)
    torch.testing.assert_close(results[0].confidence[0], scored.softmax(0)[results[0].tokens[0]], rtol=1e-5, atol=0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_long_tail_of_rare_tokens_gets_its_share(backend):
    logits = torch.full((9000,), -9.0)  # each one in 17,000; together a half
    logits[4000] = 0
    if interpreted(backend):
        return check_against_the_reference(backend, logits, 0, temperature=1.0, seed=1)
    tokens = sample(backend, 4096, logits, 0, temperature=1.0, seed=1).tokens[0]
    tail, weight = tokens[tokens != 4000], 8998 * math.exp(-9)
    assert stats.binomtest(len(tail), len(tokens), weight / (1 + weight)).pvalue > 1e-3
    assert stats.chisquare(np.histogram(tail, 5, (0, 9000))[0]).pvalue > 1e-3


def draw(backend, logits, uniform, temperature=1.0, **fields):
    device = device_of(backend)
    uniform = torch.tensor([uniform], dtype=torch.float64, device=device)
    job = SamplerInput(
        logits.to(device).expand(*uniform.shape, -1), scale=logit_scale(temperature), uniform=uniform, **fields
    )
    return backends.resolve(backend, device).decide(job).token[0].tolist()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_token_of_one_in_a_trillion_keeps_its_interval(backend):
    """fp32 noise could never reach it."""
    logits = torch.full((5000,), -math.inf)
    logits[[10, 20, 4500]] = torch.tensor([0, math.log(1e-12), math.log(1e-12)])
    uniform = [0.0, 1 - 2.1e-12, 1 - 1.9e-12, 1 - 1.1e-12, 1 - 0.9e-12, 1 - 2**-53]
    tokens = draw(backend, logits, uniform)
    # A chunk's own sum is fp32, so the second token's interval may lie up to its width further left.
    assert tokens[0] == tokens[1] == 10 and tokens[3] == 20 and tokens[4] == tokens[5] == 4500


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("temperature", [1e-300, 0.3, 1e300])
def test_what_is_ruled_out_is_never_drawn(backend, temperature):
    logits = torch.tensor([50, -math.inf, 1, 1, 60, -math.inf])
    assert draw(backend, logits, [0, 1 - 2**-53], temperature, mask_id=0, banned=Banned((4,))) == [2, 3]


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_back_ends_draw_the_same_tokens(backend, dtype):
    logits, uniform = (noise(20011) * 3).to(dtype), np.random.default_rng(0).random(8).tolist()
    fields = {"mask_id": 2048, "banned": Banned(tuple(range(0, 20011, 3)))}
    assert draw(backend, logits, uniform, 0.9, **fields) == draw("torch", logits, uniform, 0.9, **fields)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("options", [{}, {"top_p": 0.5}, {"top_k": 2}])
def test_bad_logits_are_reported_when_sampling(backend, options):
    with pytest.raises(ValueError, match="row 0 at step 0"):
        sample(backend, 2, LOGITS.index_fill(0, torch.tensor([6]), math.nan), temperature=1.0, **options)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"top_k": 2}, [1, 2, 3]),
        ({"top_p": 0.55}, [1, 2]),
        ({"top_p": 0.999, "top_k": 2}, [1, 2, 3]),
        ({"top_k": 99}, range(5)),
    ],
)
def test_ties_at_the_cut(options, kept):
    logits = torch.tensor([[0.1, 0.4, 0.2, 0.2, 0.1]]).log()
    Backend().truncate(logits, same_filters(logits, 1.0, options.get("top_p"), options.get("top_k")))
    assert logits[0].isfinite().nonzero().flatten().tolist() == list(kept)


def test_seeds():
    def run(prompts, **options):
        return dlmfast.decode(
            tiny("llada-tiny"), prompts, 16, stop_at_eos=False, temperature=2.0, **options
        ).tokens.tolist()

    prompt, other = random_prompts(6, 9)
    first, second = run([prompt, prompt], seed=3)
    assert first != second and run([other, prompt, prompt], seed=[0, 4, 3])[1:] == [second, first]
    torch.manual_seed(0)
    unseeded = run(prompt)
    assert run(prompt) != unseeded
    torch.manual_seed(0)
    dlmfast.decode(tiny("llada-tiny"), prompt, 4)  # neither a greedy call
    run(prompt, seed=1)  # nor a seeded one draws from torch's generator
    assert run(prompt) == unseeded


def test_guidance_extrapolates_from_a_masked_prompt():
    def model(ids):
        conditional, unconditional = [1.0, 0.9, -math.inf, 0], [1.0, 0.0, -math.inf, 0]
        return torch.tensor([[unconditional if row[0] == 3 else conditional] * 2 for row in ids])

    assert dlmfast.decode(model, [0], 1, mask_id=3).tokens.item() == 0
    guided = dlmfast.decode(model, [0], 1, mask_id=3, cfg_scale=1.0)
    torch.testing.assert_close(guided.confidence[0, 0], torch.tensor([1, 1.8, 0]).softmax(0)[1])
    assert guided.tokens.item() == 1
