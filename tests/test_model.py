import copy
import pickle

import numpy as np
import pytest
import torch
from plain import Cached, Plain
from safetensors.torch import load_file
from support import BACKENDS, CHECKPOINTS, FAMILIES, backend_of, interpreted, random_prompts, tiny

import dlmfast
from dlmfast.models.formats import float as linear
from dlmfast.models.forward_batch import Segment, forward_batch, pack
from dlmfast.models.synthetic import dream_config, random_model
from dlmfast.sampling.policies import STEPWISE

OFFICIAL = load_file(CHECKPOINTS / "logits.safetensors")


def batch_of(model, segment, cache=None):
    return forward_batch(pack([segment]), model.device, cache)


def assert_official(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_the_official_classes(name):
    model = tiny(name)
    assert_official(model(OFFICIAL[f"{name}.single.input_ids"]).logits, OFFICIAL[f"{name}.single.logits"])
    assert_official(Plain(name).run(OFFICIAL[f"{name}.single.input_ids"])[0], OFFICIAL[f"{name}.single.logits"])
    mask = OFFICIAL[f"{name}.padded.attention_mask"]
    padded = model(OFFICIAL[f"{name}.padded.input_ids"], attention_mask=mask).logits
    assert_official(padded[mask == 1], OFFICIAL[f"{name}.padded.logits"][mask == 1])


@pytest.mark.kernels
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_logits_through_the_layer_kernels(name, dtype):
    model = copy.deepcopy(tiny(name, "triton")).to(dtype)
    ids, expected = OFFICIAL[f"{name}.single.input_ids"][0].numpy(), OFFICIAL[f"{name}.single.logits"][0]
    batch = batch_of(model, Segment(ids, 0, len(ids), np.arange(len(ids))))
    fused, unfused = (
        (model.logits(batch, ops).float().cpu() - expected).norm() for ops in map(backend_of, ("triton", "torch"))
    )
    assert fused <= max(1.5 * unfused, 1e-5 * expected.norm())
    assert fused <= max(20 * torch.finfo(dtype).eps, 1e-5) * expected.norm()


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("mode", ["prefix", "dual"])
def test_cached_logits_match_fast_dllm(backend, mode):
    model, (start, end) = tiny("llada-tiny", backend), OFFICIAL["llada-tiny.cache.block"].tolist()
    before, after = (OFFICIAL[f"llada-tiny.cache.{key}"][0].numpy() for key in ("fill_ids", "input_ids"))
    arch, stop = model.arch, len(before) if mode == "prefix" else end
    cache = torch.full((arch.layers, 2, arch.kv_heads, 3 + len(before), arch.head_dim), torch.nan, device=model.device)
    slots = 3 + np.random.default_rng(0).permutation(len(before))
    model.logits(batch_of(model, Segment(before, 0, len(before), [0], slots), cache), backend_of(backend))
    cached = Segment(after[start:stop], start, len(after), range(stop - start), slots)
    logits = model.logits(batch_of(model, cached, cache), backend_of(backend))
    assert_official(logits, OFFICIAL[f"llada-tiny.cache.{mode}_logits"][0])


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("mode", ["prefix", "dual"])
@pytest.mark.parametrize("policy", STEPWISE)
@pytest.mark.parametrize("prompt_length", [0, 9])
def test_caches_follow_their_definition(name, mode, policy, prompt_length):
    prompt, options = random_prompts(prompt_length), {"policy": policy, "stop_at_eos": False, "seed": 0}
    # With no prompt all positions would tie, so the first block holds one token.
    block_length = 8 if prompt_length else 1
    expected = dlmfast.decode(Cached(name, mode, prompt_length, block_length), prompt, 20, block_length, **options)
    actual = dlmfast.decode(tiny(name), prompt, 20, block_length, cache=mode, **options)
    assert torch.equal(actual.tokens, expected.tokens) and torch.equal(actual.order, expected.order)
    torch.testing.assert_close(actual.confidence, expected.confidence, atol=2e-4, rtol=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", FAMILIES)
def test_the_narrow_pass_changes_no_token(backend, name):
    prompt, options = random_prompts(11), {"gen_length": 6 if interpreted(backend) else 24, "stop_at_eos": False}
    plain = Plain(name)
    plain.forward = lambda ids: plain.run(ids)[0]
    expected = dlmfast.decode(plain, prompt, block_length=5, backend="torch", **options)
    actual = dlmfast.decode(tiny(name, backend), prompt, block_length=5, backend=backend, **options)
    assert torch.equal(actual.tokens, expected.tokens)


def test_only_masked_rows_reach_the_last_mlp_and_the_head():
    model, rows = copy.deepcopy(tiny("llada-tiny")), {}
    last = model.layers[-1]
    for name, module in {"kv": last.qkv, "query": last.query, "mlp": last.gate_up, "head": model.head}.items():
        module.register_forward_hook(lambda _, x, y, name=name: rows.setdefault(name, []).append(y.shape[:-1].numel()))
    dlmfast.decode(model, random_prompts(50), 8, 4, "topk:k=3", stop_at_eos=False)
    assert rows == {"kv": [58] * 4, "query": [4, 1, 4, 1], "mlp": [4, 1, 4, 1], "head": [4, 1, 4, 1]}


def test_a_packed_model_copies_casts_and_saves(monkeypatch):
    config, ids = dream_config(64, 2, 4, 2, 96, 200), torch.tensor([[1, 2, 3, 4]])
    plain = random_model(config)
    monkeypatch.setattr(linear, "PACK_FROM", 1)
    model = random_model(config)
    assert model.head.weight.is_mkldnn == linear.onednn.is_faster(torch.float32)
    assert sum(p.numel() for p in model.parameters()) == sum(p.numel() for p in plain.parameters())
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    reloaded = copy.deepcopy(model)
    reloaded.load_state_dict({name: tensor * 0 for name, tensor in model.state_dict().items()})
    assert not reloaded(ids).logits.any()
    reloaded.load_state_dict(model.state_dict())
    for each in (model, reloaded, pickle.loads(pickle.dumps(model)), copy.deepcopy(model).double().float().to("cpu")):
        torch.testing.assert_close(each(ids).logits, plain(ids).logits, atol=1e-4, rtol=0)
    assert model.bfloat16()(ids).logits.dtype == torch.bfloat16


@pytest.mark.parametrize("name", FAMILIES)
def test_a_compiled_model_can_be_called(name):
    ids, mask = torch.tensor([[1, 2, 3], [4, 5, 6]]), torch.tensor([[0, 1, 1], [1, 1, 1]])
    assert torch.equal(torch.compile(tiny(name))(ids, attention_mask=mask).logits, tiny(name)(ids, mask).logits)


def test_fp32_stays_fp32_under_autocast():
    model, ids = tiny("llada-tiny"), torch.tensor([[1, 2, 3]])
    with torch.autocast("cpu", torch.bfloat16):
        inside = model(ids).logits
    assert torch.equal(inside, model(ids).logits)


@pytest.mark.parametrize(
    ("ids", "mask", "cause"),
    [([1, 2], None, "batch, length"), ([[503]], None, "outside the vocabulary"), ([[1]], torch.ones(1, 2), "shape")],
)
def test_bad_input_to_the_model(ids, mask, cause):
    with pytest.raises(ValueError, match=cause):
        tiny("llada-tiny")(torch.tensor(ids), mask)
