"""One list of cases for a layer's kernels, on the `cpu` and `triton` back ends, against the torch reference."""

import math

import pytest
import torch
from support import BACKENDS, device_of, interpreted, noise, same_filters

from dlmfast.ops import backends
from dlmfast.ops import int8 as int8_reference
from dlmfast.ops.interface import Backend
from dlmfast.utils.cudnn import without_cudnn_attention

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
every_kernel = pytest.mark.parametrize("backend", BACKENDS[1:])
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def kernels_and_reference(backend, dtype, compute):
    device = device_of(backend)
    places = ((backends.resolve(backend, device), device), (Backend(), torch.device("cpu")))
    return [[each.cpu() for each in compute(*place)] for place in places]


def assert_close(actual, expected, dtype):
    tolerance = max(1e-5, 2 * torch.finfo(dtype).eps)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@every_kernel
@every_dtype
@pytest.mark.parametrize("width", [24, 216, 4096 + 128])
def test_norm_and_swiglu(backend, dtype, width):
    def compute(ops, device):
        packed, update, residual = noise(3, 5, width).to(device, dtype)
        normed = [ops.add_norm(residual, each, packed[0], 1e-5) for each in (None, update)]
        return [*normed, residual, ops.swiglu(packed * 40)]

    assert_close(*kernels_and_reference(backend, dtype, compute), dtype)


@every_kernel
@every_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "turning", "normed"),
    [(4, 4, 16, 16, False), (7, 1, 24, 24, True), (32, 32, 128, 128, False), (3, 0, 8, 4, True), (0, 2, 24, 8, True)],
)
def test_rope(backend, dtype, heads, kv_heads, head_dim, turning, normed):
    def compute(ops, device):
        packed = noise(6, (heads + 2 * kv_heads) * head_dim).to(device, dtype)
        angles = noise(6, turning // 2).to(device, dtype if kv_heads == 1 else torch.float32)
        # A guard layer on each side, and guard slots between those that are written.
        cache = torch.full((3, 2, kv_heads, 11, head_dim), 9.0, dtype=dtype, device=device)
        target = (cache[1], torch.tensor([0, 1, 2, 10, 7, 5], device=device)) if kv_heads else (None, None)
        norms = (1 + noise(2, head_dim) / 8).to(device, dtype) if normed else None
        return ops.rope(packed, angles.cos(), angles.sin(), head_dim, *target, norms, 1e-6), cache

    assert_close(*kernels_and_reference(backend, dtype, compute), dtype)


@every_kernel
@every_dtype
@pytest.mark.parametrize("width", [8, 216, 4096 + 64])
def test_quantising_equals_the_reference_to_the_bit(backend, dtype, width):
    """The fused forms are compared with the quantised result of the same back end's float form."""
    device = device_of(backend)
    ops, x = backends.resolve(backend, device), noise(5, 2 * width).to(device, dtype)
    x[0, 3], x[1], x[2, 1], x[3, 2] = 90, 0, math.nan, math.inf
    weight = x[4].clone()
    pairs = [(ops.quantize(x), x), (ops.swiglu(x, True), ops.swiglu(x))]
    if dtype != torch.float32:  # the two norm kernels may sum their squares in different orders
        pairs.append((ops.add_norm(x, None, weight, 1e-5, True), ops.add_norm(x, None, weight, 1e-5)))
    for (values, scales), floats in pairs:
        expected, expected_scales = int8_reference.quantize(floats.cpu())
        assert scales.isnan().tolist() == [False, False, True, True, False]
        torch.testing.assert_close(scales.cpu(), expected_scales, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(values.cpu()[[0, 1, 4]], expected[[0, 1, 4]])


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("tokens", "outputs", "depth"), [(1, 5, 64), (33, 503, 320), (64, 128, 1024), (128, 96, 512), (300, 200, 192)]
)
def test_the_triton_int8_product_is_exact(tokens, outputs, depth):
    device, generator = device_of("triton"), torch.Generator().manual_seed(0)
    x, weight = torch.randint(-127, 128, (tokens + outputs, depth), generator=generator).char().split([tokens, outputs])
    x[0], weight[0], weight[1] = 127, 127, -127
    operands = (x, noise(tokens).abs()), (weight, noise(outputs, seed=1).abs())
    moved = [tuple(each.to(device) for each in pair) for pair in operands]
    ops, bias = backends.resolve("triton", device), noise(outputs).bfloat16()
    exact = int8_reference.int8_linear(*operands, None, torch.float32)
    assert torch.equal(ops.int8_linear(*moved, None, torch.float32).cpu(), exact)
    rounded = ops.int8_linear(*moved, bias.to(device), torch.bfloat16)
    assert_close(rounded.cpu(), (exact + bias).bfloat16(), torch.bfloat16)


@every_kernel
@pytest.mark.parametrize(("top_p", "top_k"), [(0.95, None), (0.3, None), (None, 50), (0.9, 50), (0.5, 3), (1e-9, None)])
def test_top_p_and_top_k_keep_what_a_sort_keeps(backend, top_p, top_k):
    vocab = 4500 if interpreted(backend) else 152064
    logits = noise(6, vocab) * torch.tensor([[1.0], [4.0], [30.0], [3.0], [0.0], [2.0]])
    logits[:2] = logits[:2].bfloat16()  # many ties
    logits[3, ::2], logits[3, 7], logits[4, 9:] = -math.inf, -1e30, -math.inf
    logits[5, 11] = math.nan
    actual, expected = logits.to(device_of(backend), copy=True), logits.clone()
    backends.resolve(backend, actual.device).truncate(actual, same_filters(actual, 1 / 0.7, top_p, top_k))
    Backend().truncate(expected, same_filters(expected, 1 / 0.7, top_p, top_k))
    # In a row this flat, one token weighs less than the rounding of the total.
    assert (actual[0].cpu() != expected[0]).sum() <= 1
    assert torch.equal(actual[1:5].cpu(), expected[1:5]) and actual[5, 11].isnan()


@pytest.mark.parametrize("setting", [True, False])
def test_cudnn_attention_is_off_only_while_a_pass_runs(setting):
    gpu, enabled = torch.device("cuda", 0), torch.backends.cuda.cudnn_sdp_enabled
    before = enabled()
    torch.backends.cuda.enable_cudnn_sdp(setting)
    # Two threads' passes, of which the first to start is the first to end.
    first, second = without_cudnn_attention(gpu), without_cudnn_attention(gpu)
    try:
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        assert not enabled()
        second.__exit__(None, None, None)
        assert enabled() == setting
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)
