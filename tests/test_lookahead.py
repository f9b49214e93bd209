"""Lookahead changes the number of passes, and nothing else."""

import copy
import random

import pytest
import torch
from engine_support import MODELS_AND_CACHES, assert_same, finish, load, model_of, random_options
from support import FAMILIES, Scripted, device_of, loaded, peaked, random_prompts, tiny

import dlmfast
from dlmfast import bundled
from dlmfast.engine import lookahead
from dlmfast.ops.buffers import SamplerOutput

MASK = 7
SAME = ("tokens", "order", "steps")


@pytest.mark.parametrize(("name", "cache"), MODELS_AND_CACHES)
def test_same_tokens_order_and_draws(name, cache):
    rng, model = random.Random(f"{name} {cache}"), model_of(name)
    digits = dlmfast.Constraint((loaded(name) if name in FAMILIES else load(name))[1], regex="[0-9]+(,[a-z]+)*")
    asked = []
    for seed in range(10):
        options = random_options(rng) | {"gen_length": rng.randint(8, 16), "block_length": rng.randint(5, 12)}
        # A low temperature, so that drafts of drawn tokens are reached too.
        options["temperature"] = rng.choice([0, 0, 0.1, 1.0])
        options |= {"constraint": digits, "banned_ids": (), "eos_id": None} if seed % 3 == 0 else {}
        asked.append((random_prompts(rng.randint(0, 12), seed=seed)[0], options))

    def run(**config):
        engine = dlmfast.Engine(model, cache=cache, **config)
        requests = [engine.add(prompt, **options) for prompt, options in asked]
        results = finish(engine)
        assert [result.error for result in results.values() if result.error] == []
        return [results[request] for request in requests]

    expected = run()
    for config in ({"lookahead": 1, "batch_size": 3, "graphs": True}, {"lookahead": 7}):
        results = run(**config)
        for result, plain in zip(results, expected, strict=True):
            assert_same(result, plain, SAME)
            torch.testing.assert_close(result.confidence, plain.confidence, atol=1e-3, rtol=0)
    assert sum(each.forwards for each in results) < sum(each.forwards for each in expected)


@pytest.mark.kernels
@pytest.mark.parametrize(("name", "cache"), [("dream-tiny", "dual"), ("fast-dllm-v2-tiny", "exact")])
def test_drafts_read_their_requests_cache_in_tritons_attention(name, cache):
    model = copy.deepcopy(model_of(name)).to(device_of("triton"))
    options = {"gen_length": 4, "block_length": 4, "policy": "topk", "cache": cache, "stop_at_eos": False}
    prompt = next(
        prompt
        for prompt in random_prompts(*[4] * 20)
        if dlmfast.decode(model_of(name), prompt, lookahead=1, **options).forwards < 4
    )
    result = dlmfast.decode(model, prompt, backend="triton", graphs=True, lookahead=1, **options)
    assert_same(result, dlmfast.decode(model_of(name), prompt, **options), SAME)
    assert result.forwards < 4


@pytest.mark.parametrize(
    ("options", "forwards"),
    [
        ({"policy": "topk"}, 4),
        ({"policy": "topk:k=2"}, 3),
        ({"policy": "topk", "temperature": 0.01, "seed": 0}, 4),
    ],
)
def test_scores_that_never_change_make_every_draft_a_hit(options, forwards):
    """The first pass takes one step, and each later one four."""
    model = Scripted(peaked([1, 2, 3] * 4, [30 + 9 * (5 * i % 12) for i in range(12)]))
    result = dlmfast.decode(model, [], 12, mask_id=MASK, lookahead=3, **options)
    assert_same(result, dlmfast.decode(Scripted(model.table), [], 12, mask_id=MASK, **options), SAME)
    assert result.forwards.tolist() == [len(model.calls)] == [forwards]


def test_a_users_policy_sees_only_real_steps():
    class Leftmost:
        def __init__(self):
            self.seen = []

        def select(self, scores, state):
            self.seen.append((state.steps, scores.token.tolist()))
            state.memory["uncopyable"] = (each for each in ())
            return scores.masked.nonzero()[:2, 0]

    plain, ahead, table = Leftmost(), Leftmost(), peaked([1] * 12, range(120, 0, -10))
    dlmfast.decode(Scripted(table), [], 12, policy=plain, mask_id=MASK)
    result = dlmfast.decode(Scripted(table), [], 12, policy=ahead, mask_id=MASK, lookahead=3)
    assert ahead.seen == plain.seen and result.forwards < 6


def test_drafts_share_the_cache_count_as_work_and_need_no_second_read(monkeypatch):
    engine, reads = dlmfast.Engine(tiny("llada-tiny"), cache="dual", lookahead=3), []
    request = engine.add([1] * 50, gen_length=8, policy="topk")
    engine.step()
    read = SamplerOutput.read
    monkeypatch.setattr(SamplerOutput, "read", lambda self: reads.append(self) or read(self))
    engine.step()
    assert request.work.tokens == 58 + 4 * 8 and request.forwards == 2 and len(set(reads)) == 1
    assert engine.kv_pool.in_use == 58


def test_on_step_shows_all_that_a_pass_committed():
    steps, model = [], Scripted(peaked([1] * 5, [50, 40, 30, 20, 10]))
    dlmfast.decode(model, [], 5, policy="topk", mask_id=MASK, lookahead=3, on_step=steps.append)
    assert [step.committed.sum() for step in steps] == [1, 4]


def test_three_drafts_halve_the_bundled_models_passes():
    model, tokenizer = dlmfast.load("bundled", "cpu")
    rng, solution = random.Random(0), "4213134224313124"
    puzzles = ["".join(rng.choice(("0", digit)) for digit in solution) for _ in range(16)]
    prompts = [tokenizer(bundled.sudoku_prompt(puzzle))["input_ids"] for puzzle in puzzles]
    result = dlmfast.decode(model, prompts, bundled.SUDOKU_LENGTH, policy="topk", lookahead=3)
    assert result.steps.sum() / result.forwards.sum() > 1.9


def test_auto_makes_no_drafts_on_a_cpu():
    model = Scripted(peaked([1] * 6, range(6)))
    dlmfast.decode(model, [], 6, policy="topk", mask_id=MASK, lookahead="auto")
    assert [len(ids) for ids in model.calls] == [1] * 6


@pytest.mark.parametrize(
    ("seconds", "rows", "hits", "expected"),
    [
        (lambda tokens: max(tokens, 128), 1, True, 3),  # bound by the weights up to 128 tokens
        (lambda tokens: 1, 1, True, 7),
        (lambda tokens: tokens + 1, 1, False, 0),
        (lambda tokens: 1000 + tokens, 1, False, 0),  # cheap, but useless
        (lambda tokens: 1, 9, True, 0),  # a full batch
    ],
)
def test_auto_weighs_the_hit_rate_against_the_cost_of_rows(monkeypatch, seconds, rows, hits, expected):
    clock, counts = [0.0], []

    def model(ids):
        clock[0] += seconds(32 * len(ids))
        counts.append(len(ids) // rows - 1)
        table = peaked([1] * 32, range(400, 80, -10))
        # Without hits, the predicted tokens change with every commit.
        return torch.stack([table if hits else table.roll(int((row == MASK).sum()) % 2, 1) for row in ids])

    monkeypatch.setattr(lookahead, "has_spare_rows", lambda _: True)
    monkeypatch.setattr(lookahead.time, "perf_counter", lambda: clock[0])
    engine = dlmfast.Engine(model, batch_size=rows, lookahead="auto")
    for _ in range(rows * (12 if rows == 1 else 1)):
        engine.add([], gen_length=32, policy="topk", mask_id=MASK)
    finish(engine)
    assert max(set(counts[-20:]), key=counts[-20:].count) == expected


@pytest.mark.parametrize("value", [-1, 33, 1.5, "many", True])
def test_bad_values(value):
    with pytest.raises(ValueError, match="lookahead"):
        dlmfast.decode(tiny("llada-tiny"), [1], lookahead=value)
