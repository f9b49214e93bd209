"""`LLM.loglikelihood`, against the mean over every order of unmasking."""

import itertools
import math

import pytest
import torch
from engine_support import BLOCK_CAUSAL, load
from support import FAMILIES, loaded, random_prompts

import dlmfast


def llm_of(name, **options):
    return dlmfast.LLM(*(loaded(name) if name in FAMILIES else load(name)), **options)


def by_enumeration(model, context, continuation, block_length, cfg_scale=0):
    decoding, mask, tokens = model.arch.decoding, model.config.mask_token_id, context + continuation
    origin, total = decoding.grid_origin(len(context)), 0
    blocks = {"block_length": block_length} if decoding.block_causal else {}
    positions = range(len(context), len(tokens))
    for _, block in itertools.groupby(positions, lambda at: blocks and (at - origin) // block_length):
        block = list(block)
        for order in itertools.permutations(block):
            row = tokens[: block[0]] + [mask] * len(block)
            for at in order:
                rows = torch.tensor([row, [mask] * len(context) + row[len(context) :]])
                given, without = model(
                    rows, **({"block_length": len(block)} if decoding.token_causal else blocks)
                ).logits[:, at - decoding.shift]
                logprob = (given + cfg_scale * (given - without)).log_softmax(-1)[tokens[at]]
                total, row[at] = total + float(logprob) / math.factorial(len(block)), tokens[at]
    return total


@pytest.mark.parametrize("cfg_scale", [0, 1.5])
@pytest.mark.parametrize("name", FAMILIES + BLOCK_CAUSAL)
def test_it_equals_the_mean_over_all_orders(name, cfg_scale):
    llm = llm_of(name, batch_size=5)
    # The model's own call counts blocks from position 0, so a grid that starts at the prompt's end must agree with it.
    lengths = (3, 6, 9) if llm.model.arch.decoding.block_grid == "prompt_end" else (1, 6, 8)
    contexts = random_prompts(*lengths)
    continuations = random_prompts(1, 3, 4, seed=1) if name in FAMILIES else random_prompts(1, 6, 9, seed=1)
    expected = [by_enumeration(llm.model, *pair, 3, cfg_scale) for pair in zip(contexts, continuations, strict=True)]
    actual = llm.loglikelihood(contexts, continuations, block_length=3, cfg_scale=cfg_scale)
    assert actual == pytest.approx(expected, abs=1e-3)


def test_draws_are_unbiased_and_follow_the_seed():
    llm, (context, continuation) = llm_of("llada-tiny", batch_size=32), random_prompts(4, 5)
    (exact,) = llm.loglikelihood(context, continuation)
    estimates = torch.tensor([llm.loglikelihood(context, continuation, 20, seed)[0] for seed in range(20)])
    assert 0 < estimates.std() < 0.05 * -exact and abs(estimates.mean() - exact) < estimates.std()
    together = llm.loglikelihood([[1], context], [[2] * 7, continuation], 20, seed=3)
    assert together[1] == pytest.approx(float(estimates[3]), abs=1e-3)


@pytest.mark.parametrize(("name", "rows"), [("sdar-tiny", 400 + 7 * 3), ("llada-tiny", 7 * 403)])
def test_only_masks_get_logits_and_a_block_causal_context_is_computed_once(name, rows, monkeypatch):
    llm, seen = llm_of(name), []
    logits = llm.model.logits
    monkeypatch.setattr(llm.model, "logits", lambda batch, backend: seen.append(batch) or logits(batch, backend))
    llm.loglikelihood(*random_prompts(400, 3))
    assert [sum(len(getattr(each, field)) for each in seen) for field in ("input_ids", "logits_indices")] == [rows, 12]


def test_texts_and_ids_agree_and_the_cache_mode_does_not_matter():
    llm = llm_of("dream-tiny")
    context, continuation = (llm.tokenizer(each)["input_ids"] for each in ("It is", " so"))
    contexts, continuations = ["It is", "It is ", context, "It is", context], [" so", "so", " so", *[continuation] * 2]
    expected = llm_of("dream-tiny", cache="dual").loglikelihood(torch.tensor([context]), torch.tensor([continuation]))
    assert llm.loglikelihood(contexts, continuations) == pytest.approx(expected * 5, abs=1e-4)
    assert llm.loglikelihood("", "") == [0] and llm.loglikelihood([], []) == [] and llm.loglikelihood("", "a")[0] < 0


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ((["a", "b"], ["c"]), {}, "2 contexts for 1 continuations"),
        (([1], [495]), {}, "mask token"),
        (([1], [503]), {}, "a continuation holds the id 503"),
        ((None, "a"), {}, "contexts must be"),
        (("a", "b"), {"mc_num": 0}, "mc_num"),
        (("a", "b"), {"seed": -1}, "seed"),
        (("a", "b"), {"temperature": 1}, "temperature"),
    ],
)
def test_mistakes_are_refused(arguments, options, cause):
    llm = llm_of("llada-tiny")
    with pytest.raises(ValueError, match=cause):
        llm.loglikelihood(*arguments, **options)
    assert not llm.engine.busy
