"""Decoding for the newer families: block grids, the exact cache, and Fast-dLLM v2's shift."""

import copy
import itertools
import json

import pytest
import torch
from engine_support import BLOCK_CAUSAL, assert_same, finish, model_of
from support import DATA, random_prompts

import dlmfast

CASES = json.loads((DATA / "families" / "cases.json").read_text())
NAMES = sorted({case["checkpoint"] for case in CASES})
OPTIONS = ("gen_length", "block_length", "policy")


def cases_of(name):
    return [case for case in CASES if case["checkpoint"] == name]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("cache", [None, "none"])
def test_conformance_alone(name, cache):
    for case in cases_of(name):
        result = dlmfast.decode(model_of(name), case["prompt"], cache=cache, **{key: case[key] for key in OPTIONS})
        assert result.tokens.tolist() == [case["tokens"]], case


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("config", [{}, {"batch_size": 3, "graphs": True, "lookahead": 3}, {"backend": "torch"}])
def test_conformance_in_one_batch(name, config):
    engine, cases = dlmfast.Engine(model_of(name), **config), cases_of(name)
    requests = [engine.add(case["prompt"], **{key: case[key] for key in OPTIONS}) for case in cases]
    results = finish(engine)
    assert [results[request].tokens[0].tolist() for request in requests] == [case["tokens"] for case in cases]


@pytest.mark.parametrize("name", BLOCK_CAUSAL)
def test_the_exact_cache_changes_nothing(name):
    model, prompts = model_of(name), random_prompts(0, 1, 6, 13)
    for block_length, options in itertools.product((1, 6), ({}, {"temperature": 1.0, "cfg_scale": 0.5, "seed": 1})):
        cached, uncached = (
            dlmfast.decode(model, prompts, 9, block_length, "dico", cache, **options) for cache in (None, "none")
        )
        assert_same(cached, uncached)
    mask = model.config.mask_token_id
    row = [5, mask, 6, 7, mask, mask, 8, 9, 10, 11, 12, 13, mask, 14]
    cached, uncached = (dlmfast.infill(model, row, block_length=4, cache=cache) for cache in ("exact", "none"))
    assert_same(cached, uncached)
    assert mask not in cached.tokens


def passes(name, prompt_length, *arguments, **options):
    """For each pass of one decode: its first position, its tokens, and its rows of logits."""
    model, seen = copy.copy(model_of(name)), []

    def logits(batch, backend):
        seen.append((int(batch.positions[0]), len(batch.input_ids), len(batch.logits_indices)))
        return model_of(name).logits(batch, backend)

    model.logits = logits
    dlmfast.decode(model, random_prompts(prompt_length), *arguments, stop_at_eos=False, **options)
    return seen


def test_a_finished_block_is_stored_by_the_next_blocks_first_pass():
    # The absolute grid: two prompt tokens share the first block, and the last is decoded whole.
    assert passes("sdar-tiny", 10, 5, 4, "topk:k=2") == [(0, 12, 2), (8, 8, 4), (12, 4, 2)]
    # A grid from the prompt's end, whose last block shrinks.
    assert passes("a2d-qwen3-bd3lm-tiny", 10, 5, 4, "topk:k=2") == [(0, 14, 4), (10, 4, 2), (10, 5, 1)]
    # With shifted logits, the pass that stores a block gives the next one's first token.
    assert passes("fast-dllm-v2-tiny", 8, 8, 4, "topk:k=3") == [(0, 8, 1), (8, 4, 3), (8, 4, 1), (12, 4, 3)]


@pytest.mark.parametrize(
    ("name", "explicit"),
    [
        ("sdar-tiny", {"block_length": 4, "policy": "threshold:threshold=0.9", "cache": "exact"}),
        ("llada2-tiny", {"block_length": 32, "policy": "threshold:threshold=0.95", "cache": "exact"}),
        ("a2d-qwen3-mdlm-tiny", {"block_length": 32, "policy": "topk", "cache": "none"}),
        ("llada-tiny", {"block_length": 128, "policy": "dico", "cache": "none"}),
    ],
)
def test_each_family_has_its_defaults(name, explicit):
    model = model_of(name)
    assert_same(dlmfast.decode(model, [1, 2, 3], 36), dlmfast.decode(model, [1, 2, 3], 36, **explicit))


def test_fast_dllm_v2_finishes_sub_blocks_of_eight_in_turn(monkeypatch):
    model = model_of("fast-dllm-v2-tiny")
    monkeypatch.setattr(model.config, "bd_size", 32, raising=False)
    order = dlmfast.decode(model, random_prompts(32), 32, stop_at_eos=False).order.view(4, 8)
    assert order[0, 0] == 0 and (order[:-1].amax(1) < order[1:].amin(1)).all()


def test_fast_dllm_v2s_first_token_is_the_argmax_at_any_temperature():
    model, prompt = model_of("fast-dllm-v2-tiny"), random_prompts(8)
    expected = model(torch.tensor(prompt), block_length=4).logits[0, -1].argmax()
    assert (dlmfast.decode(model, prompt * 4, 4, 4, temperature=9.0, seed=0).tokens[:, 0] == expected).all()


def test_an_end_token_in_the_surplus_is_no_stop():
    model, prompt = model_of("sdar-tiny"), random_prompts(8)
    whole = dlmfast.decode(model, prompt, 4, 4, eos_id=[]).tokens[0].tolist()
    cut = dlmfast.decode(model, prompt, 1, 4, eos_id=list(set(whole) - {whole[0]}))
    assert cut.tokens.tolist() == [whole[:1]] and cut.finish_reasons == ("length",)


def test_the_exact_cache_is_refused_where_it_would_not_be_exact():
    with pytest.raises(ValueError, match="needs a block-causal model"):
        dlmfast.Engine(model_of("llada-tiny"), cache="exact")
