"""The KV pool, the prefixes that it shares, and the scheduler that admits by it."""

import copy
import random

import numpy as np
import pytest
import torch
from engine_support import MODELS_AND_CACHES, assert_same, finish, load, model_of, random_options
from support import random_prompts

import dlmfast
from dlmfast.engine import kv_pool
from dlmfast.engine.runner import Runner

BLOCK_CAUSAL = ["sdar-tiny", "llada2-tiny", "fast-dllm-v2-tiny", "a2d-qwen3-bd3lm-tiny"]
SHORT = {"gen_length": 8, "stop_at_eos": False}


@pytest.fixture
def passes(monkeypatch):
    """The lengths of the segments of each forward pass."""
    seen, launch = [], Runner.launch

    def record(self, batch):
        seen.append([len(each.tokens) for each in batch.segments])
        return launch(self, batch)

    monkeypatch.setattr(Runner, "launch", record)
    return seen


def audit(engine):
    """Every slot is free, or a running request's own, or in the tree, and is so once."""
    pool = engine.kv_pool
    if pool is None:
        return
    tables = [table for request in engine._scheduler.running for table in request._sequence.tables]
    nodes, stack = set(), [pool.tree.root, *(table.node.path()[-1] for table in tables)]
    while stack:
        nodes.add(node := stack.pop())
        stack += node.children.values()
    slots = np.concatenate([*(node.slots for node in nodes), *(table.slots[table.node.stop :] for table in tables)])
    assert sorted(slots) == np.flatnonzero(pool._states != kv_pool.FREE)[1:].tolist()
    assert len(slots) == pool.taken <= pool.limit and pool.allocated <= pool.limit
    for node in nodes:
        if node.parent is not None:
            assert node.users == sum(node in table.node.path() for table in tables)
            assert (node in pool.tree.unused) == (not node.users)
    assert pool.tree.unused_slots == sum(len(node.slots) for node in pool.tree.unused)
    if not engine.busy:
        assert not pool.in_use and (pool._states[slots] == kv_pool.FILLED).all()


def ask(engine, prompt, **options):
    request = engine.add(prompt, **SHORT | options)
    finish(engine)
    return request


@pytest.mark.parametrize(("name", "cache"), MODELS_AND_CACHES)
@pytest.mark.parametrize("seed", range(3))
def test_requests_that_come_and_go_over_a_small_pool_each_equal_their_decode_alone(name, cache, seed):
    rng, model = random.Random(f"{name} {cache} {seed}"), model_of(name)
    sizes = {"kv_cache_tokens": rng.randint(160, 220), "max_batch_tokens": [None, 12, 60][seed]}
    engine = dlmfast.Engine(model, rng.randint(2, 5), cache, graphs=seed == 1, lookahead=rng.choice([0, 2]), **sizes)
    stems, asked, results, aborted = random_prompts(30, 30), {}, {}, set()
    for _ in range(30):
        if rng.random() < 0.5:
            # After an empty prompt all masks score alike, so rounding, which a batch changes, would pick among them.
            prompt = rng.choice(stems)[: rng.randint(0, 30)] + random_prompts(rng.randint(1, 6), seed=len(asked))[0]
            options = random_options(rng) | {"block_length": rng.choice([4, 4, 5])}
            asked[engine.add(prompt, **options)] = prompt, options
        if rng.random() < 0.3:
            engine.launch()
        if rng.random() < 0.15 and (live := [each for each in asked if each.finish_reason is None]):
            aborted.add(victim := rng.choice(live))
            assert engine.abort(victim).finish_reasons == ("abort",)
        if rng.random() < 0.03:
            engine.reset_prefix_cache()
        results.update(engine.step())
        audit(engine)
    results |= finish(engine)
    audit(engine)
    assert set(results) == set(asked) - aborted
    for request, result in results.items():
        prompt, options = asked[request]
        assert result.error is None
        alone = dlmfast.decode(model, prompt, cache=cache, **options)
        assert_same(result, alone, ("tokens", "order", "steps") + ("forwards",) * (not engine.config.lookahead))


@pytest.mark.parametrize("name", BLOCK_CAUSAL)
def test_samples_of_one_prompt_compute_it_once(name):
    (prompt,), engine = random_prompts(400), dlmfast.Engine(model_of(name))
    options = SHORT | {"block_length": 4, "temperature": 1.0}
    requests = [engine.add(prompt, seed=seed, **options) for seed in range(8)]
    results = finish(engine)
    assert sum(each.work.tokens for each in requests) < 900
    assert requests[0].cached_tokens == 0 and all(each.cached_tokens >= 396 for each in requests[1:])
    assert_same(results[requests[5]], dlmfast.decode(model_of(name), prompt, seed=5, **options))


@pytest.mark.parametrize("name", BLOCK_CAUSAL)
def test_the_next_turn_reuses_the_prompt_and_the_answer(name):
    (prompt, more), engine = random_prompts(40, 8), dlmfast.Engine(model_of(name))
    turn = prompt + ask(engine, prompt, gen_length=16, block_length=4).settled() + more
    second = ask(engine, turn, block_length=4)
    assert second.cached_tokens == 52  # an answer's last block is never computed with its final tokens
    assert_same(second.result(), dlmfast.decode(model_of(name), turn, block_length=4, **SHORT))


def test_a_prefix_is_shared_only_on_the_same_grid_and_when_asked():
    (prompt,), engine = random_prompts(41), dlmfast.Engine(model_of("a2d-qwen3-bd3lm-tiny"))
    ask(engine, prompt, block_length=4)
    asked = [(prompt[:40], 4), (prompt, 8), (prompt[:37], 4)]
    assert [ask(engine, ids, block_length=block).cached_tokens for ids, block in asked] == [0, 0, 37]
    for name, options in (("sdar-tiny", {"prefix_caching": False}), ("llada-tiny", {"cache": "prefix"})):
        engine = dlmfast.Engine(model_of(name), **options)
        assert [ask(engine, prompt).cached_tokens for _ in range(2)] == [0, 0] and not engine.kv_pool.layers


def test_the_least_recently_used_prefix_goes_first():
    (a, b, c), engine = random_prompts(40, 40, 40), dlmfast.Engine(model_of("sdar-tiny"), kv_cache_tokens=90)
    cached = [ask(engine, prompt, gen_length=4).cached_tokens for prompt in (a, b, a, c, a, b)]
    assert cached == [0, 0, 40, 0, 40, 4]  # c took from b only what it needed


@pytest.mark.parametrize("how", ["update_weights", "in place", "cast"])
def test_new_weights_void_the_known_prefixes(how):
    model, (prompt,) = copy.deepcopy(model_of("sdar-tiny")), random_prompts(40)
    engine = dlmfast.Engine(model)
    ask(engine, prompt)
    with pytest.raises(ValueError, match="vocabulary"):
        engine.add([10**6])
    if how == "update_weights":
        engine.add([1, 2])  # also while the engine is busy
        model.update_weights({"model.embed_tokens.weight": model.embedding.weight.flip(0)})
    elif how == "in place":
        model.layers[0].attention_norm.neg_()
    else:
        model.bfloat16()
    again = ask(engine, prompt)
    assert again.cached_tokens == 0
    assert_same(again.result(), dlmfast.decode(model, prompt, **SHORT))


def test_a_failed_pass_leaves_no_prefix_that_it_did_not_compute():
    model, (prompt,) = copy.deepcopy(model_of("sdar-tiny")), random_prompts(40)
    engine = dlmfast.Engine(model, max_batch_tokens=24)
    first, second = engine.add(prompt, **SHORT), engine.add(prompt, **SHORT)
    engine.step()
    hook = model.layers[0].qkv.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.step()
    hook.remove()
    audit(engine)
    engine.abort(first)
    assert_same(finish(engine)[second], dlmfast.decode(model, prompt, **SHORT))
    assert second.cached_tokens == 24


def test_keys_that_a_nan_may_have_reached_are_not_kept():
    model, (prompt,) = copy.deepcopy(model_of("sdar-tiny")), random_prompts(40)
    model.embedding.register_forward_hook(lambda _, ids, out: out.masked_fill((ids[0] == 491)[:, None], torch.nan))
    engine = dlmfast.Engine(model, backend="torch")
    assert ask(engine, [*prompt, 491]).finish_reason == "error"
    assert_same(ask(engine, prompt).result(), dlmfast.decode(model, prompt, **SHORT))


@pytest.mark.parametrize(("name", "cache"), [("sdar-tiny", None), ("llada-tiny", "dual")])
def test_a_request_waits_for_room_or_is_refused_with_the_sizes(name, cache):
    engine = dlmfast.Engine(model_of(name), cache=cache, kv_cache_tokens=100)
    with pytest.raises(ValueError, match=r"104 tokens.*kv_cache_tokens allows 100 tokens.*shorten the prompt"):
        engine.add([1] * 96, **SHORT)
    with pytest.raises(ValueError, match=r"120 tokens.*twice its 60 because of cfg_scale"):
        engine.add([1] * 52, cfg_scale=1, **SHORT)
    first, second, small = (engine.add(prompt, **SHORT) for prompt in random_prompts(52, 92, 4))
    engine.step()
    assert engine.stepped == [first] and engine.num_waiting == 2
    assert list(finish(engine)) == [first, second, small] and second.queued_seconds > first.queued_seconds


def test_without_a_limit_the_free_memory_is_one(monkeypatch):
    engine = dlmfast.Engine(model_of("sdar-tiny"))
    monkeypatch.setattr(kv_pool, "SMALL_BYTES", 0)
    monkeypatch.setattr(kv_pool, "free_bytes", lambda _: 101 * engine.kv_pool.slot_bytes / kv_pool.FREE_SHARE)
    with pytest.raises(torch.cuda.OutOfMemoryError, match="cpu has room for 10[01] tokens"):
        engine.add([1] * 96, **SHORT)
    requests = [engine.add(prompt, **SHORT) for prompt in random_prompts(52, 52)]
    engine.step()
    assert engine.num_running == 1 and list(finish(engine)) == requests


def test_the_cache_is_allocated_on_demand_and_freed_when_idle(monkeypatch):
    engine = dlmfast.Engine(model_of("sdar-tiny"), kv_cache_tokens=100_000)
    ask(engine, [1] * 40)
    assert engine.kv_pool.allocated == 48
    engine.reset_prefix_cache()
    assert not engine.kv_pool.layers
    engine = dlmfast.Engine(model_of("sdar-tiny"))
    monkeypatch.setattr("dlmfast.engine.runner.total_bytes", lambda _: 1000)
    ask(engine, [1] * 40)
    assert not engine.kv_pool.layers and not engine.kv_pool.taken


@pytest.mark.parametrize("budget", [None, 64])
def test_a_long_prompt_is_computed_in_chunks_beside_a_running_request(passes, budget):
    model, (short, long, late) = model_of("sdar-tiny"), random_prompts(8, 900, 12)
    engine = dlmfast.Engine(model, max_batch_tokens=budget)
    running = engine.add(short, gen_length=64, policy="topk", stop_at_eos=False)
    engine.step()
    arrived, overtaking = engine.add(long, **SHORT), engine.add(late, **SHORT)
    engine.step()
    assert engine.stepped == [running, overtaking]
    while not arrived.forwards:
        engine.step()
        assert running in engine.stepped
    assert max(map(sum, passes)) <= (budget or 256 + 16)
    assert_same(finish(engine)[arrived], dlmfast.decode(model, long, **SHORT))


def test_only_a_request_that_cannot_be_split_exceeds_the_budget_and_all_take_turns(passes):
    engine = dlmfast.Engine(model_of("llada-tiny"), cache="dual", lookahead=3, max_batch_tokens=20)
    requests = [engine.add(prompt, policy="topk", **SHORT) for prompt in random_prompts(30, 5, 5, 5, 40)]
    for _ in range(8):
        engine.step()
    assert all(each.forwards >= 2 for each in requests)
    finish(engine)
    assert sorted(each for each in passes if sum(each) > 20) == [[38], [48]]


def test_many_samples_do_not_hold_up_a_later_call():
    llm = dlmfast.LLM(*load("sdar-tiny"), batch_size=4)
    engine, many = llm._prepare([llm._encoder.plain("a")], 128, None, None, None, None, dict(SHORT))
    engine.add(many)
    engine.step()
    llm.generate("b", gen_length=4)
    assert sum(each.done for each in many) <= 12


def test_text_calls_beside_requests_on_the_engine_itself():
    llm = dlmfast.LLM(*load("sdar-tiny"))
    expected = llm.generate("a", gen_length=12)
    own = llm.engine.add([1, 2, 3], gen_length=4)
    assert llm.generate("a", gen_length=12)[0].token_ids == expected[0].token_ids
    assert_same(own.result(), dlmfast.decode(llm.model, [1, 2, 3], 4))
    stream = llm.stream("a", gen_length=12)
    finish(llm.engine)
    assert "".join(stream) == expected[0].text


def test_launching_the_next_pass_before_the_text_is_made_changes_no_answer(passes):
    llm, options = dlmfast.LLM(*load("sdar-tiny")), {"n": 3, "gen_length": 16, "temperature": 1.0, "seed": 0}
    options["stop"] = llm.generate("a", **options)[0].text[5:8]
    expected = [each.token_ids for each in llm.generate(["a", "b"], **options)]
    llm._text_engine._launch_early = True
    assert [each.token_ids for each in llm.generate(["a", "b"], **options)] == expected
    audit(llm.engine)
    passes.clear()
    with llm.stream("a", gen_length=16, policy="topk") as stream:
        next(stream)
        assert len(passes) == stream._completion.request.forwards + 1
    assert not llm.engine.busy and llm.engine.step() == []
