"""`suffix_window` and `refresh_every`, which shorten the pass that opens a block."""

import json
import random

import pytest
import torch
from engine_support import BLOCK_CAUSAL, assert_same, finish, load, model_of, random_options
from plain import OfficialLlada, Plain
from support import BACKENDS, CHECKPOINTS, FAMILIES, loaded, random_prompts, tiny

import dlmfast

CASES = [json.loads(line) for line in (CHECKPOINTS / "opening.jsonl").read_text().splitlines()]
KEYS = ("gen_length", "block_length", "policy", "suffix_window", "refresh_every")


def add(engine, case):
    return engine.add(case["prompt"], stop_at_eos=False, **{key: case[key] for key in KEYS})


@pytest.mark.parametrize("case", CASES, ids=range(len(CASES)))
def test_a_case_alone(case):
    engine = dlmfast.Engine(tiny(case["checkpoint"]), cache=case["cache"])
    request = add(engine, case)
    assert finish(engine)[request].tokens[0].tolist() == case["tokens"]
    assert request.forwards == case["forwards"] and request.work.tokens <= case["rows"]


@pytest.mark.parametrize("config", [{}, {"lookahead": 3}, {"graphs": True, "lookahead": 1}, {"max_batch_tokens": 64}])
@pytest.mark.parametrize(("name", "cache"), sorted({(case["checkpoint"], case["cache"]) for case in CASES}))
def test_the_cases_in_a_ragged_batch(name, cache, config):
    cases = [case for case in CASES if (case["checkpoint"], case["cache"]) == (name, cache)]
    engine = dlmfast.Engine(tiny(name), cache=cache, **config)
    requests = [add(engine, case) for case in cases]
    results = finish(engine)
    assert [results[each].tokens[0].tolist() for each in requests] == [case["tokens"] for case in cases]


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_back_end(backend):
    options = {"cache": "dual", "policy": "topk:k=2", "suffix_window": 1, "refresh_every": 3, "stop_at_eos": False}
    (prompt,) = random_prompts(3)
    expected = dlmfast.decode(tiny("dream-tiny"), prompt, 6, 2, backend="torch", **options)
    actual = dlmfast.decode(tiny("dream-tiny", backend), prompt, 6, 2, backend=backend, **options)
    assert actual.tokens.tolist() == expected.tokens.tolist()


class ByDefinition:
    """Both options as a callable for one row: whole passes, with absent keys masked and stale ones swapped in."""

    def __init__(self, name, mode, start, block_length, window, every):
        self.model, self.settings = Plain(name), (mode, start, block_length, window, every)
        self.config, self.block, self.stored = self.model.config, None, None

    def __call__(self, ids):
        mode, start, size, window, every = self.settings
        length, shift = ids.shape[1], self.model.dream
        number = int((ids[0, start:] == self.config.mask_token_id).nonzero()[0]) // size
        first = start + number * size
        present = torch.arange(length) < first + size + (length if window is None else window)
        present[-1] = True
        live = slice(0, None)
        if mode != "none" and number == self.block:
            live = slice(max(first - shift, 0), first + size if mode == "dual" else None)
        elif mode != "none" and number % every:
            live = slice(max(first - size - shift, 0), None)
        logits, self.stored = self.model.run(ids, present[None], self.stored, live)
        self.block = number
        return logits


@pytest.mark.parametrize("seed", range(24))
def test_random_settings_follow_the_definition(seed):
    rng = random.Random(seed)
    name, mode = rng.choice(FAMILIES), rng.choice(["none", "prefix", "dual", "dual"])
    (prompt,), size = random_prompts(rng.randint(1, 9), seed=seed), rng.randint(2, 5)
    window, every = rng.choice([None, 0, 1, 3, 6]), 1 if mode == "none" else rng.randint(1, 4)
    options = {"gen_length": rng.randint(7, 19), "block_length": size, "policy": "topk", "stop_at_eos": False}
    expected = dlmfast.decode(ByDefinition(name, mode, len(prompt), size, window, every), prompt, **options)
    actual = dlmfast.decode(tiny(name), prompt, cache=mode, suffix_window=window, refresh_every=every, **options)
    assert_same(actual, expected)
    torch.testing.assert_close(actual.confidence, expected.confidence, atol=1e-4, rtol=0)


@pytest.mark.parametrize("cache", ["none", "prefix", "dual"])
@pytest.mark.parametrize("name", FAMILIES)
def test_any_policy_and_sampler_share_a_pass_with_drafts(name, cache):
    rng, (model, tokenizer) = random.Random(name + cache), loaded(name)
    digits = dlmfast.Constraint(tokenizer, regex="[0-9]+")
    engine, expected = dlmfast.Engine(model, batch_size=5, cache=cache, lookahead=2), {}
    for index, prompt in enumerate(random_prompts(*range(12))):
        options = random_options(rng) | {"gen_length": rng.randint(9, 20), "block_length": rng.randint(2, 5)}
        options |= {"suffix_window": rng.choice([None, 0, 2, 5]), "refresh_every": 1 if cache == "none" else index + 1}
        options |= {0: {"policy": "klass"}, 1: {"constraint": digits, "banned_ids": (), "eos_id": None}}.get(
            index % 4, {}
        )
        expected[engine.add([7, *prompt], **options)] = dlmfast.decode(model, [7, *prompt], cache=cache, **options)
    for request, result in finish(engine).items():
        assert_same(result, expected[request], ("tokens", "order", "steps"))


def test_masks_outside_the_window_cost_nothing():
    def first_pass(gen_length):
        engine = dlmfast.Engine(tiny("llada-tiny"), cache="dual")
        request = engine.add([1] * 10, gen_length=gen_length, block_length=8, suffix_window=16)
        engine.step()
        return request.work.tokens, request.work.pairs

    assert first_pass(4000) == first_pass(64) == (35, 35 * 35)


@pytest.mark.parametrize("cache", [None, "none"])
@pytest.mark.parametrize("name", BLOCK_CAUSAL)
def test_block_causal_models_ignore_both(name, cache):
    model, options = model_of(name), {"gen_length": 12, "block_length": 4, "cache": cache, "stop_at_eos": False}
    both = {"suffix_window": 0, "refresh_every": 3}
    assert_same(dlmfast.decode(model, [5, 6], **options, **both), dlmfast.decode(model, [5, 6], **options))
    row = [5, load(name)[0].config.mask_token_id, 6]
    assert_same(dlmfast.infill(model, row, **both), dlmfast.infill(model, row))


def test_where_one_cannot_apply_it_is_refused_by_name():
    model = tiny("llada-tiny")
    with pytest.raises(ValueError, match="refresh_every=2 needs cache='prefix' or cache='dual'"):
        dlmfast.decode(model, [1], 8, refresh_every=2)
    with pytest.raises(ValueError, match="infilling takes no suffix_window"):
        dlmfast.infill(model, [1, 495, 2], suffix_window=4)
    with pytest.raises(ValueError, match=r"suffix_window cannot apply .* dlmfast\.convert"):
        dlmfast.decode(OfficialLlada(True), [1], 8, suffix_window=4)
    for name, value in [("suffix_window", -1), ("refresh_every", 0), ("suffix_window", 1.5)]:
        with pytest.raises(ValueError, match=name):
            dlmfast.decode(model, [1], 8, cache="dual", **{name: value})


def test_an_official_object_with_a_cache_takes_both():
    options = {"cache": "dual", "suffix_window": 2, "refresh_every": 2, "stop_at_eos": False}
    official, ours = (dlmfast.decode(m, [1, 2], 16, 4, **options) for m in (OfficialLlada(True), tiny("llada-tiny")))
    assert_same(official, ours)
