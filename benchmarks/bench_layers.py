"""Our int8 product and our attention beside torch's, on a GPU, from one block's rows to a long prompt's."""

import functools

import pytest
import torch
from torch.nn import functional

from dlmfast.bench.comparison import Comparison
from dlmfast.engine.graphs import CaptureError, capture
from dlmfast.ops import backends
from dlmfast.utils.cudnn import without_cudnn_attention

# On a GPU, torch._int_mm needs over 16 rows, and widths that are multiples of 8.
ROWS = (32, 128, 512, 2048, 4096)
# LLaDA-8B's layers, as outputs and inputs.
PRODUCTS = {"qkv": (12288, 4096), "out": (4096, 4096), "gate_up": (24576, 4096), "down": (4096, 12288)}
HEADS, HEAD_DIM, BLOCK, CACHED_KEYS = 32, 128, 32, 1024

# Dropping a graph frees a cuBLAS workspace that a later graph may share, so none is dropped.
graphs = []


@pytest.fixture(params=ROWS)
def rows(request, device, tiny):
    if not (request.param == ROWS[0] if tiny else device.type == "cuda"):
        pytest.skip("a GPU benchmark")
    return request.param


@pytest.fixture
def ops(device):
    return backends.resolve("triton" if device.type == "cuda" else "cpu", device)


def replayed(function, device):
    """As a CUDA graph, since launching from Python takes longer than the small cases run.

    The first call captures it, so that a rival which cannot run is recorded as such.
    """

    @functools.cache
    def replay():
        try:
            graphs.append(capture(function, None, torch.cuda.Stream()))
        except CaptureError as error:
            raise RuntimeError(f"its CUDA graph {error}") from error
        return graphs[-1]

    def call():
        replay()()

    return call if device.type == "cuda" else function


def compare(run_comparison, group, facts, variants, device):
    variants = {name: replayed(function, device) for name, function in variants.items()}
    run_comparison(Comparison(group, facts, variants, device, rounds=15))


def noise(device, *shape):
    return torch.randn(shape, device=device, dtype=torch.bfloat16)


def relative_error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


@pytest.mark.parametrize("layer", PRODUCTS)
def test_product(run_comparison, ops, device, tiny, layer, rows):
    """Ours also scales its sums and rounds them to bf16. torch._int_mm leaves them as int32."""
    outputs, inputs = (size // 64 if tiny else size for size in PRODUCTS[layer])
    x, weight = noise(device, rows, inputs), noise(device, outputs, inputs)
    x8, weight8 = ops.quantize(x), ops.quantize(weight)
    variants = {
        "dlmfast": lambda: ops.int8_linear(x8, weight8, None, torch.bfloat16),
        # The transposed view is the layout that cuBLAS's integer tensor-core kernels take.
        "torch._int_mm": lambda: torch._int_mm(x8[0], weight8[0].T),
        "bf16": lambda: functional.linear(x, weight),
    }
    assert relative_error(variants["dlmfast"](), variants["bf16"]()) < 0.03
    facts = {"case": layer, "outputs": outputs, "inputs": inputs, "rows": rows}
    compare(run_comparison, "product", facts, variants, device)


@pytest.mark.parametrize(
    ("case", "group"), [("cached blocks", 1), ("cached blocks", 4), ("whole sequence", 1), ("causal prompt", 4)]
)
def test_attention(run_comparison, ops, device, tiny, case, group, rows):
    """`group` query heads share a KV head. SDPA gets contiguous tensors and no mask, and ours reads a slot table."""
    heads, cached_keys = (4, 64) if tiny else (HEADS, CACHED_KEYS)
    sequences, length, keys = (rows // BLOCK, BLOCK, cached_keys) if case == "cached blocks" else (1, rows, rows)
    causal = case == "causal prompt"
    queries, cache = noise(device, rows, heads, HEAD_DIM), noise(device, 2, heads // group, sequences * keys, HEAD_DIM)

    spans = torch.tensor([[index * length, length, index * keys] for index in range(sequences)], device=device)
    slot_table = torch.arange(sequences * keys, dtype=torch.int32, device=device)
    key_counts = torch.arange(1, rows + 1, device=device) if causal else torch.full((rows,), keys, device=device)
    ours = functools.partial(ops.attention(spans, slot_table, key_counts, length), queries, *cache)

    q = queries.unflatten(0, (sequences, length)).transpose(1, 2).contiguous()
    k, v = cache.unflatten(2, (sequences, keys)).transpose(1, 2).contiguous()

    def sdpa():
        return functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=group > 1)

    def sdpa_without_cudnn():
        with without_cudnn_attention(device):
            return sdpa()

    assert relative_error(ours(), sdpa_without_cudnn().transpose(1, 2).reshape(rows, -1)) < 0.03
    facts = {"case": case, "heads": heads, "kv_heads": heads // group, "keys": keys, "rows": rows}
    variants = {"dlmfast": ours, "SDPA": sdpa, "SDPA without cuDNN": sdpa_without_cudnn}
    compare(run_comparison, "attention", facts, variants, device)
