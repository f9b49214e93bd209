"""What a step on the `triton` back end launches, and how close its 16-bit and int8 results are to fp32."""

import math

import numpy as np
import pytest
import torch
from support import FAMILIES, device_of, noise, random_prompts, same_filters, tiny
from torch.utils._python_dispatch import TorchDispatchMode

import dlmfast
from dlmfast.diagnostics.decode_check import check_rounded
from dlmfast.kernels import attention
from dlmfast.models.forward_batch import Segment, forward_batch, pack
from dlmfast.models.synthetic import DREAM_7B, LLADA_8B, dream_config, llada_config, random_model
from dlmfast.ops import backends
from dlmfast.ops.buffers import Banned, SamplerInput
from dlmfast.ops.interface import Backend
from dlmfast.ops.triton import TritonBackend
from dlmfast.sampling.sampler import Sampler

pytestmark = pytest.mark.kernels
DEVICE = device_of("triton")


class Launches(TorchDispatchMode):
    """Records torch's operations that do work, and Triton's launches as (kernel, grid), which it does not run."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.operations, self.kernels = [], []
        monkeypatch.setattr(TritonBackend, "_check_int8", lambda *_: None)

        def record(kernel, grid):
            return lambda *args, **kwargs: self.kernels.append((kernel.fn.__name__, grid))

        monkeypatch.setattr(type(attention.attention_kernel), "__getitem__", record)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view and "empty" not in function.name() and "unsafe_view" not in function.name():
            self.operations.append(function.name())
        return function(*args, **(kwargs or {}))


def cached_pass(model, keys, queries):
    arch = model.arch
    cache = torch.empty(arch.layers, 2, arch.kv_heads, 1 + keys, arch.head_dim, dtype=model.dtype, device=DEVICE)
    arrays = pack([Segment(np.arange(queries), keys - queries, keys, range(queries), 1 + np.arange(keys))])
    batch = forward_batch(arrays, DEVICE, cache)
    return lambda: model.logits(batch, TritonBackend())


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("cache", ["prefix", "dual"])
def test_cached_steps_call_no_torch_attention_and_give_the_references_tokens(monkeypatch, name, cache):
    prompts, options = random_prompts(3, 11), {"policy": "topk:k=2", "cache": cache, "stop_at_eos": False}
    expected = dlmfast.decode(tiny(name), prompts, 6, 4, backend="torch", **options)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", None)
    actual = dlmfast.decode(tiny(name, "triton"), prompts, 6, 4, backend="triton", **options)
    assert torch.equal(actual.tokens, expected.tokens) and torch.equal(actual.order, expected.order)


@pytest.mark.parametrize(("heads", "kv_heads"), [(LLADA_8B["n_heads"],) * 2, (28, DREAM_7B["num_key_value_heads"])])
def test_attention_fills_the_gpu_at_batch_1(monkeypatch, heads, kv_heads):
    queries, cache = (torch.empty(size, dtype=torch.bfloat16) for size in ((32, heads, 128), (2, kv_heads, 1000, 128)))
    with Launches(monkeypatch) as launches:
        table = torch.arange(1000).int()
        TritonBackend().attention(torch.zeros(1, 3).long(), table, torch.full((32,), 1000), 32)(queries, *cache)
    assert math.prod(dict(launches.kernels)["attention_kernel"]) >= 128


@pytest.mark.parametrize("tokens", [32, 64, 128])
@pytest.mark.parametrize("outputs", [3584, 4096, 4608, 12288])
def test_an_int8_product_of_a_cached_step_fills_the_gpu(monkeypatch, tokens, outputs):
    x, weight = ((torch.empty(rows, 64, dtype=torch.int8), torch.empty(rows)) for rows in (tokens, outputs))
    with Launches(monkeypatch) as launches:
        TritonBackend().int8_linear(x, weight, None, torch.bfloat16)
    assert math.prod(dict(launches.kernels)["matmul_kernel"]) >= 112


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("family", ["llada", "dream"])
def test_a_layer_is_kernels_and_products_with_no_copy(monkeypatch, family, int8):
    seen = []
    for layers in (2, 3):
        config = llada_config(64, layers, 2, 96, 99) if family == "llada" else dream_config(64, layers, 4, 2, 96, 99)
        run = cached_pass(random_model(config, DEVICE, torch.bfloat16, int8), 40, 8)
        with monkeypatch.context() as patch, Launches(patch) as launches:
            run()
        seen.append([name for name in launches.operations if name not in ("aten::mm", "aten::addmm")])
    assert seen[0] == seen[1]


def test_top_p_takes_at_most_20_operations(monkeypatch):
    positions, backend = 512, backends.resolve("triton", DEVICE)
    logits, source = torch.empty(1, positions, 1000, device=DEVICE), torch.arange(positions, device=DEVICE)[None]
    sampler = Sampler(0.2, 0.95, banned=Banned((3,)), mask_id=7)
    job = SamplerInput(logits, 7, None, source, sampler.banned, 5.0, source.double())
    filters = same_filters(logits[0], 5.0, 0.95, None)
    with Launches(monkeypatch) as launches:
        sampler.decide(backend, job, filters, None)
    assert len(launches.operations) + len(launches.kernels) <= 20
    assert "truncate_kernel" in dict(launches.kernels)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("weights", ["bfloat16", "int8"])
def test_rounded_decodes_stay_close_to_fp32(backend, weights):
    assert all(error > 0 for error in check_rounded(backend, device_of(backend), weights))


def test_an_int8_pass_follows_the_integer_reference():
    model, ids = random_model(dream_config(48, 2, 2, 1, 72, 99), int8=True), np.arange(6)
    arrays = pack([Segment(ids, 0, 6, ids[2:])])
    expected = model.logits(forward_batch(arrays, model.device), Backend())
    batch = forward_batch(arrays, DEVICE)
    # A float that differs in its last bit can move one integer by 1.
    torch.testing.assert_close(model.to(DEVICE).logits(batch, TritonBackend()).cpu(), expected, rtol=0, atol=0.1)


@pytest.mark.gpu
def test_an_int8_row_does_not_depend_on_its_batch():
    model = random_model(dream_config(512, 3, 4, 2, 1024, 1000), DEVICE, torch.bfloat16, int8=True)
    prompts, options = random_prompts(300, 7, 150), {"policy": "topk:k=4", "cache": "dual", "stop_at_eos": False}
    together = dlmfast.decode(model, prompts, 64, 32, **options)
    for row, prompt in enumerate(prompts):
        alone = dlmfast.decode(model, prompt, 64, 32, **options)
        assert torch.equal(alone.tokens[0], together.tokens[row])
        torch.testing.assert_close(alone.confidence[0], together.confidence[row], rtol=1e-5, atol=0)


def test_a_row_stride_past_32_bits():
    """The second row starts 2^31 values in. On a CPU, the pages between are never touched."""
    rows = 2
    memory = torch.empty((rows - 1) * 2**31 + 2 * 300, dtype=torch.bfloat16, device=DEVICE)
    logits = memory.as_strided((rows, 2, 300), (2**31, 300, 1)).copy_(noise(rows, 2, 300))
    tokens = torch.full((rows, 2), 7, device=DEVICE)
    dlmfast.unmask(logits, tokens, 7, "topk:k=2", "triton")
    assert torch.equal(tokens.cpu(), dlmfast.score(logits.cpu(), "torch", mask_id=7).token)
