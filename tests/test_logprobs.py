"""`logit_bias`, `top_logprobs` and `top_p=0`."""

import pytest
import torch
from engine_support import assert_same, finish, model_of
from support import BACKENDS, Scripted, device_of, noise, tiny

import dlmfast
from dlmfast.options import DecodeParams

PLAIN = {"gen_length": 4, "mask_id": 7, "policy": "topk"}


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_bias_is_added_to_the_logits_of_its_request_alone(backend):
    table = noise(5, 8).to(device_of(backend))
    bias, before = torch.tensor([0, 3, 0, 0, -2.5, 0, 0, 0], device=table.device), table.clone()
    engine, options = dlmfast.Engine(Scripted(table), backend=backend), PLAIN | {"temperature": 1, "seed": 3}
    requests = [engine.add([0], **options, logit_bias=each) for each in ({1: 3, 4: -2.5}, None, '{"4": -2.5, "1": 3}')]
    results = finish(engine)
    for request, logits in zip(requests, (table + bias, table, table + bias), strict=True):
        expected = dlmfast.decode(Scripted(logits.cpu()), [0], **options)
        assert_same(results[request], expected)
        torch.testing.assert_close(results[request].logprobs, expected.logprobs)
    assert torch.equal(table, before)


@pytest.mark.parametrize("bias", [{1: 101}, {-1: 1}, {"x": 1}, {1: "2"}, {1: float("nan")}, [1], "{", {503: 1}])
def test_a_bad_bias_is_refused(bias):
    with pytest.raises(ValueError, match="logit_bias"):
        dlmfast.decode(tiny("llada-tiny"), [1], 2, logit_bias=bias)


def test_a_bias_has_one_spelling():
    assert DecodeParams(logit_bias={3: 1, 2: 0}).logit_bias == {"3": 1.0}
    assert DecodeParams(logit_bias={}).logit_bias is None


@pytest.mark.parametrize("backend", BACKENDS)
def test_top_p_0_is_greedy(backend):
    model = Scripted(noise(5, 8).to(device_of(backend)))
    sampled = dlmfast.decode(model, [0], **PLAIN, temperature=5, top_p=0, backend=backend)
    assert_same(sampled, dlmfast.decode(model, [0], **PLAIN, backend=backend))


@pytest.mark.parametrize("policy", ["topk", "dico"])
def test_top_logprobs_leave_out_the_mask_and_banned_tokens(policy):
    table = noise(5, 8)
    engine = dlmfast.Engine(Scripted(table))
    request = engine.add([0], **PLAIN | {"policy": policy}, banned_ids=[2], top_logprobs=20)
    finish(engine)
    expected = table[1:].index_fill(1, torch.tensor(2), -torch.inf).log_softmax(1)
    for listed, row in zip(request.top_logprobs(), expected, strict=True):
        assert [token for token, _ in listed] == [each for each in row.argsort(descending=True) if each not in (2, 7)]
        assert [value for _, value in listed] == pytest.approx([float(row[token]) for token, _ in listed], abs=1e-6)


@pytest.mark.parametrize(("name", "cache"), [("dream-tiny", "dual"), ("fast-dllm-v2-tiny", None)])
def test_the_likeliest_token_is_the_greedy_one_also_with_drafts(name, cache):
    engine = dlmfast.Engine(model_of(name), cache=cache, lookahead=3)
    request = engine.add([5, 6, 7], gen_length=10, block_length=4, policy="topk", top_logprobs=2, stop_at_eos=False)
    result = finish(engine)[request]
    tokens, logprobs = zip(*(listed[0] for listed in request.top_logprobs()), strict=True)
    assert list(tokens) == result.tokens[0].tolist() and logprobs == pytest.approx(
        result.logprobs[0].tolist(), abs=1e-5
    )
