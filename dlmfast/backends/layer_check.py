"""Compares a back end's layer operations with the reference on this machine, for `dlmfast doctor` and on first use."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from . import int8_reference, layer_reference
from .selfcheck import random_tensor, same

CPU = torch.device("cpu")
TOKENS, HEAD_DIM = 6, 128


def check_layer_kernels(ops: Any, device: torch.device, dtype: torch.dtype) -> None:
    results = zip(_float_results(ops, device, dtype), _float_results(layer_reference, CPU, dtype), strict=True)
    for (name, actual), (_, expected) in results:
        same(f"{name} in {dtype}", actual, expected, max(2e-5, 2 * torch.finfo(dtype).eps))


def check_int8_kernels(ops: Any, device: torch.device, dtype: torch.dtype) -> None:
    results = zip(_quantized_results(ops, device, dtype), _quantized_results(layer_reference, CPU, dtype), strict=True)
    for (name, (values, scales)), (_, (expected, expected_scales)) in results:
        # A float that differs in its last bit can round to the neighbouring integer.
        same(f"int8 {name} of {dtype}", (values.cpu().int() - expected).abs().clamp(min=2), torch.tensor(2), 0)
        same(f"int8 {name} of {dtype}: scales", scales.cpu() / expected_scales, torch.tensor(1), 0.02)

    # The extreme values, on which an instruction that adds pairs of products in 16 bits saturates.
    x, weight = (int8_reference.quantize(each) for each in random_tensor(TOKENS + 80, 1024).split([TOKENS, 80]))
    x[0][0], x[0][1], weight[0][0], weight[0][1] = 127, -127, 127, -127
    bias = random_tensor(80).to(dtype)
    moved = [tuple(each.to(device) for each in pair) for pair in (x, weight)]
    actual, expected = (
        ops.int8_linear(*moved, bias.to(device), dtype),
        int8_reference.int8_linear(x, weight, bias, dtype),
    )
    same(f"int8 product in {dtype}", actual, expected, max(1e-5, torch.finfo(dtype).eps))


def _float_results(ops: Any, device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
    residual, update, packed, weights = random_tensor(4, TOKENS, 8 * HEAD_DIM).to(device, dtype)
    yield "RMSNorm", ops.add_norm(residual, update, weights[0], 1e-5)
    yield "residual", residual
    yield "SwiGLU", ops.swiglu(packed)
    yield "matrix product", ops.linear(packed, (random_tensor(80, 8 * HEAD_DIM) / 32).to(device, dtype), None)

    # Two segments over a cache of 300 slots. The second shares 40 of them, and its queries see unequal spans.
    angles, cache = (
        random_tensor(TOKENS, HEAD_DIM // 2).to(device),
        random_tensor(2, 2, 300, HEAD_DIM).to(device, dtype),
    )
    slots = torch.tensor([148, 149, 150, 297, 298, 299], device=device)
    queries = ops.rope(packed, angles.cos(), angles.sin(), HEAD_DIM, cache, slots)
    yield "RoPE queries", queries
    yield "cached keys and values", cache
    spans = torch.tensor([[0, 3, 0], [3, 3, 190]], device=device)
    slot_table = torch.tensor([*range(1, 191), *range(1, 41), 297, 298, 299, 200], dtype=torch.int32, device=device)
    key_counts = torch.tensor([190, 190, 190, 42, 42, 44], device=device)
    yield "attention", ops.Attention(spans, slot_table, key_counts, 3)(queries, *cache)


def _quantized_results(
    ops: Any, device: torch.device, dtype: torch.dtype
) -> Iterator[tuple[str, int8_reference.Quantized]]:
    residual, update, packed, weights = random_tensor(4, TOKENS, 1008).to(device, dtype)
    yield "rotation", ops.quantize(packed)
    yield "RMSNorm", ops.add_norm(residual, update, weights[0], 1e-5, True)
    yield "SwiGLU", ops.swiglu(packed, True)
