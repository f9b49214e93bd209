"""`Engine`, as its clients see it."""

import copy
import inspect
import math
import weakref

import numpy as np
import pytest
import torch
from engine_support import TopFive, assert_same, finish
from plain import OfficialDream
from support import BACKENDS, CHECKPOINTS, Scripted, device_of, noise, peaked, random_prompts, tiny

import dlmfast
from dlmfast.models.formats import float as linear
from dlmfast.models.info import describe
from dlmfast.ops.buffers import SamplerOutput
from dlmfast.sampling.sampler import spawn_seed

MASK, END = 7, 6


def test_mixed_requests_share_one_pass_and_one_read(monkeypatch):
    model, reads, cpu = Scripted(noise(6, 8)), [], torch.Tensor.cpu
    engine = dlmfast.Engine(model)
    for options in ({"policy": "topk"}, {"policy": "dico"}, {"temperature": 1, "seed": 0}, {"banned_ids": [2]}):
        engine.add([1, 2], gen_length=4, mask_id=MASK, **options)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda self: reads.append(self.dtype) or cpu(self))
    engine.step()
    assert [ids.shape for ids in model.calls] == [(4, 6)] and reads == [torch.uint8]


def test_one_policy_is_one_decision_a_step(monkeypatch):
    engine, decisions, empty = dlmfast.Engine(tiny("llada-tiny")), [], SamplerOutput.empty
    for prompt in random_prompts(3, 9, 5):
        engine.add(prompt, gen_length=len(prompt), policy="threshold", banned_ids=[4, 5])
    monkeypatch.setattr(SamplerOutput, "empty", lambda *arguments: decisions.append(1) or empty(*arguments))
    engine.step()
    assert len(decisions) == 1


def test_a_request_with_bad_logits_or_a_broken_policy_fails_alone():
    def model(ids):
        logits = peaked([1, 2, 3, 4], [1, 2, 3, 4]).repeat(len(ids), 1, 1)
        logits[(ids[:, 0] == 5) & (ids[:, 3] != MASK)] = math.nan
        return logits

    class Broken:
        def select(self, scores, state):
            raise KeyError("mine")

    engine, options = dlmfast.Engine(model), {"gen_length": 3, "mask_id": MASK}
    good, bad = engine.add([0], policy="topk", **options), engine.add([5], policy="topk", **options)
    broken = engine.add([0], policy=Broken(), **options)
    results = finish(engine)
    assert results[good].tokens.tolist() == [[2, 3, 4]] and results[good].error is None
    assert "row 1 at step 1" in str(results[bad].error) and results[bad].tokens.tolist() == [[MASK, MASK, 4]]
    assert isinstance(results[broken].error, KeyError)
    assert [each.finish_reason for each in (good, bad, broken)] == ["length", "error", "error"]


def test_nan_in_one_requests_cache_reaches_no_other():
    model, (prompt, other) = copy.deepcopy(tiny("llada-tiny")), random_prompts(9, 30)
    options = {"gen_length": 8, "policy": "topk"}
    expected = dlmfast.decode(model, prompt, cache="dual", **options)
    model.embedding.register_forward_hook(lambda _, ids, out: out.masked_fill((ids[0] == 491)[:, None], math.nan))
    engine = dlmfast.Engine(model, batch_size=2, cache="dual")
    bad, *good = (engine.add(ids, **options) for ids in ([*other, 491], prompt, prompt))
    results = finish(engine)
    assert results[bad].error is not None
    for request in good:
        assert_same(results[request], expected)


def test_a_failed_pass_changes_no_request():
    model, options = copy.deepcopy(tiny("dream-tiny")), {"gen_length": 8, "temperature": 1.0, "seed": 3}
    engine = dlmfast.Engine(model, cache="prefix")
    request = engine.add([1, 2], **options)
    engine.step()
    hook = model.layers[1].qkv.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.step()
    hook.remove()
    assert engine.stepped == [request]
    assert_same(finish(engine)[request], dlmfast.decode(model, [1, 2], cache="prefix", **options))


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([[1], [2]], {}, "one row"),
        ([503], {}, "outside the vocabulary"),
        ([1], {"stop_at_eos": "false"}, "stop_at_eos must be true or false"),
        ([1], {"eos_id": "junk"}, "eos_id must be an integer"),
        ([1], {"gen_length": 10**9}, "gen_length must be at most"),
        ([1] * 2**17, {}, "the limit is 131,072"),
        ([1], {"temprature": 1}, "did you mean 'temperature'"),
        ([1], {"cache": "dual"}, "unknown option 'cache'"),
        ([1], {"policy": "best"}, "unknown policy"),
        ([1], {"constraint": "[0-9]+"}, "must be a dlmfast.Constraint"),
        ([1], {"priority": "high"}, "priority"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_at_add(prompt, options, cause):
    engine = dlmfast.Engine(tiny("llada-tiny"))
    with pytest.raises(ValueError, match=cause):
        engine.add(prompt, **options)
    assert not engine.busy and engine.step() == [] and engine.add([1]).id == 0


def test_infill_checks_the_options_that_it_does_not_use():
    for options in ({"eos_id": "junk"}, {"stop_at_eos": "false"}, {"gen_length": 4}):
        with pytest.raises(ValueError, match=next(iter(options))):
            dlmfast.infill(tiny("llada-tiny"), [1, 495], **options)


def test_progress_and_abort():
    engine = dlmfast.Engine(Scripted(peaked([0, 1, 2, END, 3], [0, 9, 2, 8, 1])), batch_size=1)
    options = {"gen_length": 4, "policy": "topk", "mask_id": MASK, "eos_id": END}
    last, first, dropped = (
        engine.add([0], priority=1, **options),
        engine.add([0], **options),
        engine.add([0], **options),
    )
    assert engine.abort(dropped).forwards.tolist() == [0]
    assert engine.step() == engine.step() == [] and engine.stepped == [first] and engine.num_waiting == 1
    assert first.settled() == [1] and first.last_step().committed.tolist() == [[False, False, True, False]]
    partial = engine.abort(first)
    assert partial.tokens.tolist() == [[1, MASK, END, MASK]] and partial.order.tolist() == [[0, -1, 1, -1]]
    assert first.work.tokens == 10
    assert list(finish(engine)) == [last] and last.settled() == [1, 2, END, END] and last.finish_reason == "stop"
    assert engine.abort(last).finish_reasons == ("stop",)
    with pytest.raises(ValueError, match="another engine"):
        engine.abort(dlmfast.Engine(tiny("llada-tiny")).add([1]))


def test_logprobs_do_not_underflow():
    table = peaked([MASK, 1], [200, 2])
    result = dlmfast.decode(Scripted(table), [], 2, mask_id=MASK)
    torch.testing.assert_close(result.logprobs[0], table.log_softmax(-1)[[0, 1], [0, 1]])
    assert result.confidence[0, 0] == 0


def test_a_remasking_policy_settles_whole_blocks_and_ends():
    class Fickle:
        def select(self, scores, state):
            return dlmfast.Decision(scores.masked.nonzero()[:1, 0], state.committed)

    engine = dlmfast.Engine(Scripted(peaked([END, 1, 2, 3, 4, 5], [9] * 6)))
    request, seen = engine.add([], gen_length=6, block_length=3, policy=Fickle(), mask_id=MASK), []
    while engine.busy:
        engine.step()
        seen.append(len(request.settled()))
    assert set(seen) == {0, 3, 6} and request.steps == 6 + 6 and request.settled() == [END, 1, 2, 3, 4, 5]


def test_sub_blocks_finish_from_left_to_right():
    model = Scripted(peaked([1] * 7, [1, 2, 3, 4, 5, 6, 7]))
    result = dlmfast.decode(model, [], 7, 5, "topk", mask_id=MASK, sub_block_length=2)
    assert result.order.tolist() == [[1, 0, 3, 2, 4, 6, 5]]


def test_spawned_seeds_differ_for_near_inputs():
    assert len({spawn_seed(*each) for each in np.ndindex(4, 4, 4)}) == 64


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("cache", [None, "dual"])
def test_16_bit_models_decode_close_to_fp32(dtype, cache):
    model, prompts = tiny("dream-tiny"), random_prompts(*range(4, 12))
    full, half = (
        dlmfast.decode(each, prompts, 8, 4, "topk:k=2", cache, stop_at_eos=False)
        for each in (model, copy.deepcopy(model).to(dtype))
    )
    assert (half.order >= 0).all() and (full.tokens == half.tokens)[full.order == 0].float().mean() >= 0.75


@pytest.mark.parametrize("wrap", [torch.nn.DataParallel, lambda model: torch.compile(model, backend="eager")])
@pytest.mark.parametrize("make", [lambda: tiny("dream-tiny"), OfficialDream], ids=["loaded", "official"])
def test_dream_inside_torchs_wrappers_decodes_ragged_prompts(wrap, make):
    prompts, options = random_prompts(3, 6), {"gen_length": 2, "policy": "topk:k=2"}
    assert_same(
        dlmfast.decode(wrap(make()), prompts, **options), dlmfast.decode(tiny("dream-tiny"), prompts, **options)
    )


def test_a_compiled_model_gives_its_logits():
    model, ids = tiny("llada-tiny"), torch.tensor(random_prompts(5, 5))
    torch.testing.assert_close(torch.compile(model)(ids).logits, model(ids).logits)


def test_a_finished_request_keeps_no_logits():
    engine = dlmfast.Engine(tiny("llada-tiny"))
    request = engine.add([1], gen_length=2, policy=TopFive())
    state = weakref.ref(request._sequence.policy_state)
    finish(engine)
    assert state() is None and request.result().tokens.shape == (1, 2)


@pytest.mark.parametrize("cache", ["prefix", "dual"])
@pytest.mark.parametrize("graphs", [False, True])
def test_weights_packed_for_the_cpu_give_the_same_tokens_with_a_cache(monkeypatch, cache, graphs):
    plain = tiny("dream-tiny")
    monkeypatch.setattr(linear, "PACK_FROM", 1)
    monkeypatch.setattr(linear.onednn, "is_faster", lambda _: torch.backends.mkldnn.is_available())
    packed, prompts = dlmfast.load(CHECKPOINTS / "dream-tiny", "cpu")[0], random_prompts(3, 9)
    assert packed.head.weight.is_mkldnn == torch.backends.mkldnn.is_available()
    actual, expected = (dlmfast.decode(model, prompts, 12, 5, cache=cache, graphs=graphs) for model in (packed, plain))
    assert_same(actual, expected)


@pytest.mark.parametrize("bad", [{"prompt": [9999]}, {"banned_ids": [9999]}, {"mask_id": 9999}])
def test_an_id_outside_a_bare_callables_vocabulary_fails_alone(bad):
    model, options = tiny("llada-tiny"), {"prompt": [1], "gen_length": 3, "mask_id": 495, "stop_at_eos": False}
    engine = dlmfast.Engine(lambda ids: model(ids).logits)
    good, wrong = engine.add(**options), engine.add(**options | bad)
    results = finish(engine)
    assert isinstance(results[wrong].error, ValueError) and "outside the vocabulary" in str(results[wrong].error)
    assert_same(results[good], dlmfast.decode(model, **options))


def test_signatures_name_every_option():
    decode, infill = (inspect.signature(function).parameters for function in (dlmfast.decode, dlmfast.infill))
    assert [decode[name].default for name in ("banned_ids", "batch_size", "graphs", "lookahead")] == [(), None, None, 0]
    assert decode.keys() - infill.keys() == {"prompt", "gen_length", "constraint", "suffix_window"}


def test_every_field_of_scores_is_a_tensor():
    scores = dlmfast.score(noise(2, 5))
    assert list(vars(scores)) == ["token", "confidence", "margin", "entropy", "log_odds"]
    assert scores.logits is None and scores.kl is None


def test_banning_every_token_is_refused_at_add():
    with pytest.raises(ValueError, match="banned_ids leaves no token"):
        dlmfast.Engine(tiny("llada-tiny")).add([1], banned_ids=range(503))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("shared", "launches"), [({}, 1), ({"top_p": 0.9}, 2), ({"cfg_scale": 1}, 1)])
def test_each_row_of_one_launch_has_its_own_sampling_settings(monkeypatch, backend, shared, launches):
    table, decisions, empty = noise(6, 40).to(device_of(backend)), [], SamplerOutput.empty

    def model(ids):
        return table * (1 + (ids[:, :1, None] == MASK))

    asked = [{"temperature": 0.3 * row, "seed": row, "gen_length": 4, "mask_id": MASK} for row in range(1, 9)]
    for row, options in enumerate(asked):
        options |= {name: value * (1 - row / 10) for name, value in shared.items()} | {"policy": "topk:k=4"}
        options |= {"top_k": row + 1} if "top_p" in shared and row % 2 else {}
    asked[0]["temperature"] *= "top_p" in shared  # a greedy row among those that draw
    engine = dlmfast.Engine(model, backend=backend, info=describe(model, table.device))
    requests = [engine.add([1, 2], **options) for options in asked]
    monkeypatch.setattr(SamplerOutput, "empty", lambda *arguments: decisions.append(1) or empty(*arguments))
    results = finish(engine)
    assert len(decisions) == launches
    for request, options in zip(requests, asked, strict=True):
        alone = dlmfast.decode(model, torch.tensor([1, 2], device=table.device), backend="torch", **options)
        assert results[request].tokens.tolist() == alone.tokens.tolist()
