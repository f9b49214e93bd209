"""The model side of the newer families: logits, ids, experts, and what is refused."""

import copy
import functools
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import BACKENDS, DATA, backend_of, device_of, noise
from torch.utils.flop_counter import FlopCounterMode

import dlmfast
from dlmfast.evaluation.flops import read_shape
from dlmfast.models import synthetic
from dlmfast.models.architecture import read_architecture
from dlmfast.models.forward_batch import Segment, forward_batch, pack
from dlmfast.models.info import describe
from dlmfast.ops.interface import Backend

FOLDER = DATA / "families"
NAMES = ["sdar-tiny", "llada2-tiny", "a2d-qwen3-mdlm-tiny", "a2d-qwen3-bd3lm-tiny", "fast-dllm-v2-tiny"]
OFFICIAL = load_file(FOLDER / "logits.safetensors")


@functools.cache
def model_of(name, backend="cpu", quantize=None):
    return dlmfast.load(FOLDER / name, device_of(backend), quantize=quantize)[0]


def weights_of(name):
    return {key: tensor.clone() for key, tensor in load_file(FOLDER / name / "model.safetensors").items()}


def blocks_of_4(name):
    return {} if "mdlm" in name else {"block_length": 4}


def run(model, backend, segment, cache=None):
    return model.logits(forward_batch(pack([segment]), model.device, cache), backend_of(backend)).cpu()


def changed(tmp_path, name, to=None, **changes):
    folder = shutil.copytree(FOLDER / name, tmp_path / (to or name))
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_logits_match_upstream_alone_and_padded(name):
    ids, expected = OFFICIAL[f"{name}.input_ids"], OFFICIAL[f"{name}.logits"]
    torch.testing.assert_close(model_of(name)(ids, **blocks_of_4(name)).logits, expected, atol=1e-3, rtol=0)
    pad = torch.nn.functional.pad
    rows, mask = (torch.cat([pad(each, (3, 0)), pad(each, (0, 3))]) for each in (ids, torch.ones_like(ids)))
    padded = model_of(name)(rows, mask, **blocks_of_4(name)).logits
    torch.testing.assert_close(padded[mask == 1].view(2, 24, -1), expected.expand(2, -1, -1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["sdar-tiny", "llada2-tiny"])
def test_a_pass_without_logits_fills_an_exact_cache(name, backend):
    model, ids = model_of(name, backend), OFFICIAL[f"{name}.input_ids"][0].numpy()
    arch, slots = model.arch, np.arange(12, 0, -1)
    cache = torch.full((arch.layers, 2, arch.kv_heads, 13, arch.head_dim), torch.nan, device=model.device)
    assert run(model, backend, Segment(ids[:8], 0, 8, [], slots[:8], 4), cache).shape == (0, arch.vocab)
    logits = run(model, backend, Segment(ids[8:12], 8, 12, [1, 3], slots, 4), cache)
    torch.testing.assert_close(logits, OFFICIAL[f"{name}.logits"][0, [9, 11]], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "ends", "block", "grid", "shift"),
    [
        ("sdar-tiny", {500, 502}, 4, "absolute", 0),
        ("llada2-tiny", {500, 502}, 32, "absolute", 0),
        ("a2d-qwen3-mdlm-tiny", {500, 502}, 32, None, 0),
        ("a2d-qwen3-bd3lm-tiny", {500, 502}, 32, "prompt_end", 0),
        ("fast-dllm-v2-tiny", {500, 502}, 32, "absolute", 1),
    ],
)
def test_ids_and_defaults(name, ends, block, grid, shift):
    model, tokenizer = dlmfast.load(FOLDER / name, "cpu")
    info = describe(torch.nn.DataParallel(model), model.device)
    assert (info.mask_id, tokenizer.mask_token_id, set(info.end_ids), info.shift) == (504, 504, ends, shift)
    assert (info.decoding.block_length, info.decoding.block_grid) == (block, grid)
    assert info.decoding == model.arch.decoding and tokenizer.chat_template


def test_the_config_may_give_the_block_length(tmp_path):
    model, ids = dlmfast.load(changed(tmp_path, "sdar-tiny", block_size=8), "cpu")[0], OFFICIAL["sdar-tiny.input_ids"]
    assert describe(model, model.device).decoding.block_length == 8
    assert torch.equal(model(ids).logits, model_of("sdar-tiny")(ids, block_length=8).logits)


def test_a_grid_from_the_prompts_end_begins_with_a_short_block():
    origin = model_of("a2d-qwen3-bd3lm-tiny").arch.decoding.grid_origin(5)
    counts = forward_batch(pack([Segment(np.arange(11), 0, 11, [], None, 4, origin)]), torch.device("cpu")).key_counts
    assert counts.tolist() == [1, 5, 5, 5, 5, 9, 9, 9, 9, 11, 11]


def test_qwen3s_variant_comes_from_its_name_or_the_user(tmp_path):
    def family(folder, **options):
        return dlmfast.load(folder, "cpu", **options)[0].arch.family

    unnamed = changed(tmp_path, "a2d-qwen3-mdlm-tiny", "mine")
    with pytest.raises(ValueError, match="a2d-qwen3-mdlm or a2d-qwen3-bd3lm.*family="):
        family(unnamed)
    assert family(FOLDER / "a2d-qwen3-mdlm-tiny", family="a2d-qwen3-bd3lm") == "a2d-qwen3-bd3lm"
    assert family(changed(tmp_path, "a2d-qwen3-mdlm-tiny", "Run-BD3LM/checkpoint-10")) == "a2d-qwen3-bd3lm"
    assert family(changed(tmp_path, "a2d-qwen3-mdlm-tiny", "b", dlmfast_family="a2d-qwen3-mdlm")) == "a2d-qwen3-mdlm"
    with pytest.raises(ValueError, match="does not say which"):
        family(changed(tmp_path, "a2d-qwen3-mdlm-tiny", "mdlm-to-bd3lm", _name_or_path="someone/qwen3-mdlm"))
    with pytest.raises(ValueError, match="family 'sdar' does not fit"):
        family(unnamed, family="sdar")


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("sdar-tiny", {"attention_bias": True}, "attention_bias"),
        ("sdar-tiny", {"use_sliding_window": True}, "use_sliding_window"),
        ("sdar-tiny", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("sdar-tiny", {"block_size": 0}, "block_size"),
        ("llada2-tiny", {"expert_capacity": 8, "block_size": 32}, "expert_capacity"),
        ("llada2-tiny", {"use_sliding_window": True}, "use_sliding_window"),
        ("llada2-tiny", {"use_qk_norm": False}, "use_qk_norm"),
        ("llada2-tiny", {"n_group": 5}, "routing is impossible"),
        ("llada2-tiny", {"num_experts_per_tok": 9}, "routing is impossible"),
        ("llada2-tiny", {"num_experts": 2**28}, "limit of .* tensors"),
        ("llada2-tiny", {"partial_rotary_factor": 0.2}, "partial_rotary_factor"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, name, changes, cause):
    with pytest.raises(ValueError, match=cause):
        dlmfast.load(changed(tmp_path, name, **changes))


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_experts_that_are_saved_as_stacks(tmp_path, file):
    folder, tensors = changed(tmp_path, "llada2-tiny", model_type="llada2_moe_veomni"), weights_of("llada2-tiny")
    for name in [name for name in tensors if ".experts.0." in name]:
        experts = [tensors.pop(name.replace(".experts.0.", f".experts.{index}.")) for index in range(16)]
        tensors[name.replace(".experts.0.", ".experts.").removesuffix(".weight")] = torch.stack(experts)
    (folder / "model.safetensors").unlink()
    (torch.save if file.endswith(".bin") else save_file)(tensors, folder / file)
    ids = OFFICIAL["llada2-tiny.input_ids"]
    assert torch.equal(dlmfast.load(folder, "cpu")[0](ids).logits, model_of("llada2-tiny")(ids).logits)


@pytest.mark.parametrize(("count", "quantize"), [(None, None), (0, "int8")])
def test_no_shared_expert_equals_one_whose_weights_are_zero(tmp_path, count, quantize):
    folder, tensors = changed(tmp_path, "llada2-tiny", num_shared_experts=count), weights_of("llada2-tiny")
    shared = {name: torch.zeros_like(tensors.pop(name)) for name in list(tensors) if "shared" in name}
    empty = {name: torch.empty(0, 40) for name in shared} if count == 0 else {}
    save_file(tensors | empty, folder / "model.safetensors")
    expected, ids = copy.deepcopy(model_of("llada2-tiny", quantize=quantize)), OFFICIAL["llada2-tiny.input_ids"]
    expected.update_weights(shared)
    assert torch.equal(dlmfast.load(folder, "cpu", quantize=quantize)[0](ids).logits, expected(ids).logits)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["mlp.gate.weight", "mlp.gate.expert_bias", "attention.dense.weight"])
def test_one_weight_that_is_not_finite_is_an_error_under_int8(tmp_path, name, value):
    folder, tensors = changed(tmp_path, "llada2-tiny"), weights_of("llada2-tiny")
    tensors[f"model.layers.1.{name}"].view(-1)[3] = value
    save_file(tensors, folder / "model.safetensors")
    model = dlmfast.load(folder, "cpu", quantize="int8")[0]
    with pytest.raises(ValueError, match="NaN"):
        dlmfast.decode(model, [1, 2, 3], gen_length=4, block_length=4)


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_routing_passes_on_one_value_that_is_not_finite(backend, value):
    route, device = backend_of(backend).route, device_of(backend)
    logits, bias = noise(2, 15).to(device), noise(15, seed=1).to(device)
    logits[1, 7] = value
    assert route(logits, bias, 3, 1, 2, 2.5)[1].isnan().all(1).tolist() == [False, True]
    bias[2] = value
    assert route(logits, bias, 3, 1, 2, 2.5)[1].isnan().all()


@pytest.mark.parametrize(("name", "block", "cause"), [("sdar-tiny", 0, "at least 1"), (NAMES[2], 4, "full attention")])
def test_a_bad_block_length(name, block, cause):
    with pytest.raises(ValueError, match=cause):
        model_of(name)(torch.tensor([[1]]), block_length=block)


@pytest.mark.parametrize("name", ["llada2-tiny", "a2d-qwen3-bd3lm-tiny"])
def test_int8_stays_close_and_survives_a_cast(name):
    model, expected = model_of(name, quantize="int8"), OFFICIAL[f"{name}.logits"]
    logits = model(OFFICIAL[f"{name}.input_ids"], block_length=4).logits
    assert 0 < ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.1
    assert model.head.weight.dtype == torch.int8
    cast = copy.deepcopy(model).double().float()
    assert torch.equal(cast(OFFICIAL[f"{name}.input_ids"], block_length=4).logits, logits)


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tokens_routing_does_not_depend_on_its_batch(backend, dtype):
    kernels, device = backend_of(backend), device_of(backend)
    x, router = noise(21, 200).to(device, dtype), (noise(20, 200, seed=1) / 14).to(device)

    def weights(rows):
        return kernels.route(kernels.router_logits(rows, router), router[:, 0].contiguous(), 4, 2, 3, 2.5)[1]

    torch.testing.assert_close(kernels.router_logits(x, router), (x.double() @ router.double().T).float())
    assert torch.equal(weights(x)[18:], weights(x[18:].clone()))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("groups", "size", "kept", "per_token"), [(8, 32, 4, 8), (3, 5, 2, 3), (1, 2, 1, 1)])
def test_routing_follows_its_definition(backend, groups, size, kept, per_token):
    logits, bias, device = noise(4, groups * size), noise(groups * size, seed=1) * 0.2, device_of(backend)
    logits[3] = torch.nan
    found = backend_of(backend).route(logits.to(device), bias.to(device), groups, kept, per_token, 2.5)
    chosen, weights = (each.cpu() for each in found)
    for token, scores in enumerate(logits[:3].sigmoid()):
        ranks = (scores + bias).tolist()
        best = sorted(range(groups), key=lambda group: -sum(sorted(ranks[group * size :][:size])[-2:]))[:kept]
        experts = sorted((e for e in range(groups * size) if e // size in best), key=lambda e: -ranks[e])[:per_token]
        assert chosen[token].tolist() == experts
        torch.testing.assert_close(
            weights[token], 2.5 * scores[experts] / (scores[experts].sum() if per_token > 1 else 1)
        )
    assert len(set(chosen[3].tolist()) & set(range(groups * size))) == per_token and weights[3].isnan().all()


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize(
    ("tokens", "hidden", "size", "dtype", "int8"),
    [
        (19, 70, 12, torch.float32, False),
        (5, 128, 128, torch.bfloat16, False),
        (70, 40, 20, torch.float16, False),
        (19, 70, 12, torch.float32, True),
        (5, 256, 64, torch.bfloat16, True),
    ],
)
def test_grouped_experts_equal_each_token_alone(backend, tokens, hidden, size, dtype, int8):
    # Every token takes expert 1 and none takes expert 0. The last token is padding, and holds NaN.
    chosen = torch.stack([2 + torch.arange(tokens) % 2, torch.ones(tokens, dtype=torch.long)], 1).int()
    x, shared, weights = (
        noise(tokens, hidden).to(dtype),
        noise(tokens, hidden, seed=1).to(dtype),
        noise(tokens, 2, seed=2),
    )
    x[-1] = torch.nan
    gate_up, down = (noise(4, 2 * size, hidden, seed=3) / hidden**0.5), (noise(4, hidden, size, seed=4) / size**0.5)

    def stack(floats):
        if not int8:
            return floats.to(dtype), None
        return tuple(each.unflatten(0, (4, -1)) for each in Backend().quantize(floats.flatten(0, 1)))

    def product(row, stack, expert):
        if int8:
            weight = stack[0][expert], stack[1][expert]
            return Backend().int8_linear(Backend().quantize(row), weight, None, dtype)
        return (row.float() @ stack[0][expert].float().T).to(dtype)

    stacks, expected = (stack(gate_up), stack(down)), shared.float().clone()
    for token, choice in np.ndindex(tokens, 2):
        gated = Backend().swiglu(product(x[token, None], stacks[0], chosen[token, choice]))
        expected[token] += weights[token, choice] * product(gated, stacks[1], chosen[token, choice])[0].float()

    device = device_of(backend)
    ops, moved = backend_of(backend), functools.partial(torch.utils._pytree.tree_map_only, torch.Tensor)
    x, *rest = moved(lambda each: each.to(device), (x, chosen, weights, *stacks, shared))
    actual = backend_of(backend).mix(ops.quantize(x) if int8 else x, *rest).float().cpu()
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-3 if int8 else 1e-5)
    assert (actual - expected)[:-1].norm() <= tolerance * expected[:-1].norm() and actual[-1].isnan().all()


@pytest.mark.parametrize("name", ["llada2-tiny", "a2d-qwen3-bd3lm-tiny"])
def test_convert_takes_an_official_object(name):
    official = torch.nn.Module()
    official.config = SimpleNamespace(**vars(model_of(name).config))
    for key, tensor in load_file(FOLDER / name / "model.safetensors").items():
        holder, (*path, leaf) = official, key.split(".")
        for part in path:
            if not hasattr(holder, part):
                is_matrix = key.endswith(f".{part}.weight") and tensor.ndim == 2 and part != "gate"
                holder.add_module(
                    part, torch.nn.Linear(1, 1, bias=False) if is_matrix or part == "lm_head" else torch.nn.Module()
                )
            holder = getattr(holder, part)
        setattr(holder, leaf, torch.nn.Parameter(tensor))
    ids = OFFICIAL[f"{name}.input_ids"]
    assert torch.equal(dlmfast.convert(official)(ids).logits, model_of(name)(ids).logits)


@pytest.mark.parametrize("name", ["sdar-tiny", "llada2-tiny"])
def test_flop_counts_equal_the_products_that_run(name):
    class Work:
        tokens, last_tokens, head_tokens, pairs, last_pairs = 10, 3, 3, 0, 0

    with FlopCounterMode(display=False) as counter:
        run(model_of(name), "torch", Segment(np.arange(10), 0, 10, np.arange(3)))
    products = sum(count for op, count in counter.get_flop_counts()["Global"].items() if "mm" in str(op))
    assert read_shape(vars(model_of(name).config)).by_layer(Work) == products


@pytest.mark.parametrize(
    ("config", "billions"),
    [
        (synthetic.QWEN3_06B, 0.6),
        (synthetic.SDAR_8B, 8.2),
        (synthetic.FAST_DLLM_V2_7B, 7.6),
        (synthetic.LLADA2_MINI, 16.3),
        (synthetic.NEMOTRON_8B, 8.5),
        (synthetic.ILLADA_8B, 7.6),
        (synthetic.LLADA_MOE_7B, 7.4),
        (synthetic.SDAR_30B, 30.5),
    ],
)
def test_the_synthetic_configs_have_the_real_sizes(config, billions):
    assert round(sum(map(np.prod, read_architecture(config).shapes().values())) / 1e9, 1) == billions
