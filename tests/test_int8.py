"""int8 and 16-bit layers on a CPU: every SIMD target against the reference, then whole models."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from support import noise, random_prompts

import dlmfast
from dlmfast import _native
from dlmfast.models.formats import float as linear
from dlmfast.models.formats.int8 import Int8Linear
from dlmfast.models.synthetic import dream_config, llada_config, random_model
from dlmfast.ops import cases
from dlmfast.ops import int8 as int8_reference
from dlmfast.ops.cpu import CpuBackend
from dlmfast.ops.interface import Backend
from dlmfast.utils import onednn

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
# Tokens, outputs and inputs on both sides of a vector, a tile, a panel and a block.
SHAPES = [(0, 5, 64), (1, 1, 1), (3, 200, 216), (16, 96, 512), (33, 97, 1088), (47, 5, 64), (50, 13, 12288)]
SHAPES += [(64, 800, 64), (110, 9, 1100), (263, 130, 2100)]
# No width here is a multiple of 64.
CONFIGS = {"llada": llada_config(72, 2, 3, 216, 203), "dream": dream_config(48, 2, 4, 2, 100, 203)}


@pytest.fixture(params=_native.simd_targets())
def simd(request, monkeypatch):
    monkeypatch.setenv("DLMFAST_SIMD", request.param)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def emulated(monkeypatch):
    """As on a CPU without 16-bit instructions."""
    monkeypatch.setattr(onednn, "is_emulated", lambda dtype: dtype.itemsize == 2)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("tokens", "outputs", "inputs"), SHAPES)
def test_the_int8_product_equals_the_reference_to_the_bit(simd, two_threads, tokens, outputs, inputs):
    x, weight = (CpuBackend().quantize(each) for each in noise(tokens + outputs, inputs).split([tokens, outputs]))
    # The extremes, on which an instruction that adds two products in 16 bits saturates.
    x[0][:1], x[0][1:2], weight[0][:1], weight[0][1:2] = 127, -127, 127, -127
    for dtype, bias in [(torch.float32, None), *((dtype, noise(outputs).to(dtype)) for dtype in DTYPES)]:
        assert_same(
            CpuBackend().int8_linear(x, weight, bias, dtype), int8_reference.int8_linear(x, weight, bias, dtype)
        )


def test_the_deepest_int8_product_does_not_overflow(simd):
    extremes = torch.tensor([[127], [-127]], dtype=torch.int8).repeat(1, 1 << 17), torch.ones(2)
    largest = 127.0 * 127 * (1 << 17)
    assert CpuBackend().int8_linear(extremes, extremes, None, torch.float32).tolist() == [
        [largest, -largest],
        [-largest, largest],
    ]
    deeper = CpuBackend().quantize(torch.ones(1, (1 << 17) + 1))
    with pytest.raises(ValueError, match="at most 131,072 inputs"):
        CpuBackend().int8_linear(deeper, deeper, None, torch.float32)


@every_dtype
@pytest.mark.parametrize("width", [1, 63, 64, 216, 4160])
def test_quantising_equals_the_reference_to_the_bit(simd, dtype, width):
    x = (noise(9, width) * torch.tensor([1, 1e-4, 1e4, 1e-36, 0, 1, 1, 1, 1])[:, None]).to(dtype)
    x[5, 0], x[6, -1], x[7, -1], x[8, 0] = 900, math.nan, math.inf, -math.inf
    values, scales = CpuBackend().quantize(x)
    assert_same((values, scales), int8_reference.quantize(x))
    assert scales.isnan().tolist() == [False] * 6 + [True] * 3


@every_dtype
def test_every_simd_target_passes_the_cases(simd, dtype):
    cases.check(CpuBackend(), cases.CPU, dtype, cases.CASES)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_results_round_to_16_bits_as_torch_does(simd, dtype):
    every_value = torch.arange(-(1 << 15), 1 << 15).short().view(dtype).float()
    midpoints = every_value[:-1] / 2 + every_value[1:] / 2
    values = torch.cat([every_value, midpoints, midpoints * (1 + 2**-23), torch.tensor([65519.9, 65520, 3.4e38])])
    one = torch.eye(1, 64, dtype=torch.int8)
    actual = CpuBackend().int8_linear((one, torch.ones(1)), (one.repeat(len(values), 1), values), None, dtype)
    assert_same(actual[0], values.to(dtype))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize(("tokens", "outputs", "inputs"), SHAPES)
def test_16_bit_products_are_computed_in_fp32(simd, two_threads, emulated, dtype, tokens, outputs, inputs):
    x, weight = noise(tokens + outputs, inputs).to(dtype).split([tokens, outputs])
    bias = noise(outputs).to(dtype)
    expected = torch.nn.functional.linear(x.double(), weight.double(), bias.double())
    actual = CpuBackend().linear(x, weight, bias)
    assert actual.dtype == dtype
    torch.testing.assert_close(actual.double(), expected, rtol=torch.finfo(dtype).eps / 2, atol=2e-7 * inputs)


@pytest.mark.parametrize("tokens", [0, 3, 4, 33])
def test_an_fp32_product_with_a_large_plain_weight(tokens):
    x, weight, bias = noise(tokens, 500), noise(2, 600, 500)[1], noise(600)
    torch.testing.assert_close(CpuBackend().linear(x, weight, bias), x @ weight.T + bias, rtol=0, atol=1e-3)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("has_mkl", [False, True])
def test_a_16_bit_model_keeps_its_weights_and_is_as_accurate_as_torch(emulated, monkeypatch, dtype, has_mkl):
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: has_mkl)
    monkeypatch.setattr(linear, "PACK_FROM", 1)
    model, ids = random_model(CONFIGS["dream"], dtype=dtype), torch.arange(40)[None]
    assert {(weight.dtype, weight.is_mkldnn) for weight in model.parameters()} == {(dtype, False)}
    exact, ours = copy.deepcopy(model).double()(ids).logits, model(ids).logits
    monkeypatch.setattr(CpuBackend, "for_layers", lambda *_: Backend())
    assert ours.dtype == dtype and (ours - exact).norm() < 1.3 * (model(ids).logits - exact).norm()


@every_dtype
@pytest.mark.parametrize("family", CONFIGS)
def test_an_int8_model_is_close_to_the_float_one(family, dtype):
    ids = torch.arange(40)[None]
    exact = random_model(CONFIGS[family])(ids).logits
    actual = random_model(CONFIGS[family], dtype=dtype, int8=True)(ids).logits
    assert actual.dtype == dtype and (actual - exact).norm() < 0.08 * exact.norm()


@every_dtype
def test_an_int8_row_does_not_depend_on_its_batch(simd, two_threads, dtype):
    layer, x = Int8Linear.of(noise(700, 216), noise(700).to(dtype), dtype), noise(300, 216, seed=1).to(dtype)
    x[1], x[2, 0] = 1e4, math.nan
    whole = layer(x, CpuBackend())
    for rows in (slice(0, 1), slice(3, 36), slice(299, 300)):
        assert torch.equal(layer(x[rows], CpuBackend()), whole[rows])


@every_dtype
@pytest.mark.parametrize("cache", [None, "prefix", "dual"])
@pytest.mark.parametrize("family", CONFIGS)
def test_an_int8_decode_does_not_depend_on_its_batch(family, cache, dtype):
    model = random_model(CONFIGS[family], dtype=dtype, int8=True)
    prompts = [[token % 200 for token in prompt] for prompt in random_prompts(5, 41, 41, 17)]
    options = {"gen_length": 16, "block_length": 8, "policy": "topk:k=2", "cache": cache, "stop_at_eos": False}
    together = dlmfast.decode(model, prompts, **options)
    for row, prompt in enumerate(prompts):
        alone = dlmfast.decode(model, [prompt], **options)
        assert torch.equal(alone.tokens[0], together.tokens[row])
        assert torch.equal(alone.confidence[0], together.confidence[row])


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("where", ["embedding", "norm", "gate", "down", "head"])
def test_a_fault_in_an_int8_layer_reaches_the_usual_error(backend, where, value):
    model = random_model(CONFIGS["llada"], int8=True)
    layer = model.layers[0]
    if where == "embedding":
        model.embedding.weight[2, 5] = value
    elif where == "norm":
        layer.mlp_norm[5] = value
    else:
        row = noise(1, 216 if where == "down" else 72)
        row[0, 5] = value
        {"gate": layer.gate_up, "down": layer.down, "head": model.head}[where].write_rows(7, row)
    with pytest.raises(ValueError, match="NaN or \\+inf"):
        dlmfast.decode(model, [[1, 2, 3]], 4, backend=backend)


def test_an_int8_model_copies_casts_and_saves():
    model, ids = random_model(CONFIGS["dream"], int8=True), torch.arange(9)[None]
    expected = model(ids).logits
    reloaded = copy.deepcopy(model)
    reloaded.load_state_dict({name: tensor * 0 for name, tensor in model.state_dict().items()})
    assert not reloaded(ids).logits.any()
    reloaded.load_state_dict(model.state_dict())
    for each in (reloaded, pickle.loads(pickle.dumps(model)), copy.deepcopy(model).double().float().to("cpu")):
        assert torch.equal(each(ids).logits, expected)
    narrow = copy.deepcopy(model).bfloat16()
    assert narrow(ids).logits.dtype == torch.bfloat16
    assert_same((narrow.head.weight, narrow.head.scale), (model.head.weight, model.head.scale))
    assert {weight.device.type for weight in model.to("meta").parameters()} == {"meta"}


def test_rows_are_written_in_place(monkeypatch):
    monkeypatch.setattr(linear, "PACK_FROM", 1)
    weight = noise(50, 100)
    quantized, packed = (each.of(weight * 0, None, torch.float32) for each in (Int8Linear, linear.FloatLinear))
    addresses = [each.data_ptr() for each in quantized.parameters()]
    for layer in (quantized, packed):
        layer.write_rows(7, weight[7:])
        layer.write_rows(0, weight[:7])
    assert [each.data_ptr() for each in quantized.parameters()] == addresses
    assert_same((quantized.weight, quantized.scale), int8_reference.quantize(weight))
    assert torch.equal(packed.state_dict()["weight"], weight)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def int8(*shape):
    return np.zeros(shape, np.int8)


# For each kernel: arguments that it takes, and then changes to them that it must refuse.
BINDINGS = {
    "quantize": (
        {"x": zeros(2, 70), "out": int8(2, 128), "scales": zeros(2)},
        [{"out": int8(2, 70)}, {"scales": zeros(1)}, {"scales": None}, {"x": zeros(2, 140)[:, ::2]}, {"x": zeros(2)}],
    ),
    "add_norm": (
        {"residual": zeros(2, 4), "update": None, "weight": zeros(4), "eps": 0, "out": zeros(2, 4), "scales": None},
        [{"update": zeros(1, 4)}, {"weight": zeros(3)}, {"out": zeros(2, 4, dtype=np.float16)}, {"weight": int8(4)}],
    ),
    "swiglu": (
        {"packed": zeros(1, 8), "out": zeros(1, 4), "scales": None},
        [{"out": zeros(2, 4)}, {"packed": zeros(1, 9)}],
    ),
    "rope": (
        {"packed": zeros(1, 12), "cos": zeros(1, 2), "sin": zeros(1, 2), "norms": None, "eps": 0}
        | {"queries": zeros(1, 1, 4), "cache": zeros(2, 1, 3, 4), "slot_mapping": np.array([2])},
        [
            *({"slot_mapping": slots} for slots in (np.array([3]), np.array([-1]), np.array([0, 0]), None)),
            *({"cache": cache} for cache in (zeros(1, 1, 3, 4), zeros(2, 1, 3, 2), zeros(2, 1, 3, 8)[..., ::2])),
            *({"packed": zeros(1, 8)}, {"norms": zeros(1, 4)}, {"cos": zeros(1, 3), "sin": zeros(1, 3)}),
        ],
    ),
    "matmul": (
        {"x": int8(2, 64), "x_scales": zeros(2), "weight": int8(3, 64), "weight_scales": zeros(3)}
        | {"bias": zeros(3), "out": zeros(2, 3)},
        [
            *({"weight": int8(3, 128)}, {"x": int8(2, 60), "weight": int8(3, 60)}, {"x": zeros(2, 64)}),
            *({"x_scales": None}, {"weight_scales": zeros(2)}, {"bias": zeros(2)}, {"out": zeros(3, 2)}),
        ],
    ),
}


@pytest.mark.parametrize("kernel", BINDINGS)
def test_the_bindings_refuse_what_would_go_out_of_bounds(kernel):
    arguments, refused = BINDINGS[kernel]
    arguments = arguments | {"target": _native.simd_targets()[0], "threads": 1}
    getattr(_native, kernel)(**arguments)
    for changes in refused:
        with pytest.raises(ValueError):
            getattr(_native, kernel)(**arguments | changes)


@pytest.mark.parametrize("backend", [Backend(), CpuBackend()], ids=["torch", "cpu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_weight_is_quantised_into_its_place_and_nowhere_else(monkeypatch, backend, dtype):
    monkeypatch.setattr("dlmfast.ops.interface.WEIGHT_PIECE", 200)
    weight = noise(100, 7).to(dtype).T
    values, scales = torch.full((9, 128), 3, dtype=torch.int8), torch.full((9,), 3.0)
    backend.quantize_into(weight, int8_reference.Quantized(values[1:8], scales[1:8]))
    expected = int8_reference.quantize(weight)
    assert torch.equal(values[1:8], expected.values) and torch.equal(scales[1:8], expected.scales)
    assert (values[::8] == 3).all() and (scales[::8] == 3).all()
