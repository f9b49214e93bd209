"""The one list of cases that compares a back end with the reference: in the tests, in `doctor`, and at first use.

A case runs some operations on fixed inputs, and yields what they give. It is run on both back ends.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from . import int8
from .buffers import Banned, SamplerInput, filter_row
from .interface import Backend
from .rules import Rule
from .token_classes import ClassScores, TokenClasses

CPU = torch.device("cpu")
MASK_ID, TOKENS, HEAD_DIM = 5, 6, 128
# A multiple of 16 that takes several programs on a GPU, and two odd sizes.
VOCABULARIES = {torch.bfloat16: 8208, torch.float32: 4099, torch.float16: 111}


class Mismatch(Exception):
    """A kernel ran, and disagreed with the reference."""


class Outcome(NamedTuple):
    label: str
    values: torch.Tensor
    rtol: float = 0
    atol: float | None = None  # by default `rtol`


Case = Callable[[Backend, torch.device, torch.dtype], Iterator[Outcome]]


def check(backend: Backend, device: torch.device, dtype: torch.dtype, cases: Iterable[Case]) -> None:
    for case in cases:
        for ours, reference in zip(case(backend, device, dtype), case(Backend(), CPU, dtype), strict=True):
            actual, expected = ours.values.cpu().double(), reference.values.double()
            atol = ours.rtol if ours.atol is None else ours.atol
            if (wrong := ~torch.isclose(actual, expected, ours.rtol, atol, equal_nan=True)).any():
                values = f"{actual[wrong][0].item():g} where the reference has {expected[wrong][0].item():g}"
                raise Mismatch(f"{ours.label} in {dtype}: {values}")


def decision(backend: Backend, device: torch.device, dtype: torch.dtype) -> Iterator[Outcome]:
    yield from _decide(backend, device, dtype, "factor", 2.0)
    inputs = _inputs(device, dtype)
    scales = torch.tensor([1 / 9, 0], dtype=torch.float32, device=device)
    uniform = _noise(2, 6).double().sigmoid().to(device)
    output = backend.decide(dataclasses.replace(inputs, scale=scales, uniform=uniform, banned=Banned((7,))))
    yield Outcome("sampled tokens", output.token)
    yield Outcome("their scores", output.values, 1e-5)


def other_rules(backend: Backend, device: torch.device, dtype: torch.dtype) -> Iterator[Outcome]:
    for name, limit in (("topk", 3.0), ("threshold", 0.6), ("entropy_bound", 3.0), ("margin", 3.0)):
        yield from _decide(backend, device, dtype, name, limit)


def top_p_and_top_k(backend: Backend, device: torch.device, dtype: torch.dtype) -> Iterator[Outcome]:
    logits = (3 * _noise(4, 8208)).to(dtype).float().to(device)
    rows = [filter_row(2.0, 0.9, 20), filter_row(0.5, 0.99, 20), filter_row(3.0, 0.6, None), filter_row(1.0, None, 5)]
    backend.truncate(logits, torch.tensor(rows, dtype=torch.float64, device=device))
    yield Outcome("filtered logits", logits)


def kl_divergence(backend: Backend, device: torch.device, dtype: torch.dtype) -> Iterator[Outcome]:
    yield Outcome("KL", backend.kl(*(3 * _noise(2, 6, VOCABULARIES[dtype])).to(device, dtype)), 1e-5)


def token_classes(backend: Backend, device: torch.device, dtype: torch.dtype) -> Iterator[Outcome]:
    """A constraint's read of the logits, with classes of like size, and with one class that holds most tokens."""
    logits, rows, ids = 3 * _noise(4, 8208), torch.tensor([3, 0, 2], device=device), np.arange(8200, dtype=np.int32)
    logits[0, :4000] = -torch.inf
    for token_class in (ids % 7 - 1, np.maximum(ids % 50 - 40, 0)):
        scores = ClassScores.read(backend.score_classes(logits.to(device, dtype), rows, TokenClasses(token_class), 0.5))
        for field, tolerance in (("token", 0), ("best", 0), ("rest", 1e-5)):
            yield Outcome(f"the classes' {field}", torch.from_numpy(getattr(scores, field)), tolerance)


def layer(backend: Backend, device: torch.device, dtype: torch.dtype) -> Iterator[Outcome]:
    tolerance = max(2e-5, 2 * torch.finfo(dtype).eps)
    residual, update, packed, weights = _noise(4, TOKENS, 8 * HEAD_DIM).to(device, dtype)
    yield Outcome("RMSNorm", _floats(backend.add_norm(residual, update, weights[0], 1e-5)), tolerance)
    yield Outcome("residual", residual, tolerance)
    yield Outcome("SwiGLU", _floats(backend.swiglu(packed)), tolerance)
    matrix = (_noise(80, 8 * HEAD_DIM) / 32).to(device, dtype)
    yield Outcome("matrix product", backend.linear(packed, matrix, None), tolerance)

    # Two segments over a cache of 300 slots. The second shares 40 of them, and its queries see unequal spans.
    angles, cache = _noise(TOKENS, HEAD_DIM // 2).to(device), _noise(2, 2, 300, HEAD_DIM).to(device, dtype)
    slots = torch.tensor([148, 149, 150, 297, 298, 299], device=device)
    queries = backend.rope(packed, angles.cos(), angles.sin(), HEAD_DIM, cache, slots)
    yield Outcome("RoPE queries", queries, tolerance)
    yield Outcome("cached keys and values", cache, tolerance)
    spans = torch.tensor([[0, 3, 0], [3, 3, 190]], device=device)
    slot_table = torch.tensor([*range(1, 191), *range(1, 41), 297, 298, 299, 200], dtype=torch.int32, device=device)
    key_counts = torch.tensor([190, 190, 190, 42, 42, 44], device=device)
    yield Outcome("attention", backend.attention(spans, slot_table, key_counts, 3)(queries, *cache), tolerance)


def int8_layer(backend: Backend, device: torch.device, dtype: torch.dtype) -> Iterator[Outcome]:
    residual, update, packed, weights = _noise(4, TOKENS, 1008).to(device, dtype)
    for name, (values, scales) in (
        ("rotation", backend.quantize(packed)),
        ("RMSNorm", backend.add_norm(residual, update, weights[0], 1e-5, True)),
        ("SwiGLU", backend.swiglu(packed, True)),
    ):
        # A float that differs in its last bit can round to the neighbouring integer.
        yield Outcome(f"int8 {name}", values, 0, 2)
        yield Outcome(f"the scales of int8 {name}", scales, 0.04, 0)

    # The extreme values, on which an instruction that adds pairs of products in 16 bits saturates.
    x, weight = (_quantized(each, device) for each in _noise(TOKENS + 80, 1024).split([TOKENS, 80]))
    x.values[0], x.values[1], weight.values[0], weight.values[1] = 127, -127, 127, -127
    product = backend.int8_linear(x, weight, _noise(80).to(device, dtype), dtype)
    yield Outcome("int8 product", product, max(1e-5, torch.finfo(dtype).eps))


def experts(backend: Backend, device: torch.device, dtype: torch.dtype) -> Iterator[Outcome]:
    x, shared = _noise(2, TOKENS, 64).to(device, dtype)
    logits = backend.router_logits(x, (_noise(8, 64).flip(1) / 8).to(device))
    yield Outcome("router logits", logits, 2e-5)
    for per_token, normalize in ((3, True), (2, False)):
        chosen, weights = backend.softmax_route(logits[:, :7].contiguous(), per_token, normalize)
        yield Outcome("the likeliest experts", chosen)
        yield Outcome("their probabilities", weights, 2e-5)
    chosen, weights = backend.route(logits, (_noise(8) / 10).to(device), 4, 2, 2, 2.5)
    yield Outcome("chosen experts", chosen)
    yield Outcome("their weights", weights, 2e-5)
    gate_up, down = ((_noise(8, *shape) / 8).to(device, dtype) for shape in ((48, 64), (64, 24)))
    mixed = backend.mix(x, chosen, weights, (gate_up, None), (down, None), shared)
    yield Outcome("mixed experts", mixed, max(5e-5, 8 * torch.finfo(dtype).eps))


CASES: list[Case] = [decision, other_rules, top_p_and_top_k, kl_divergence, token_classes, layer, int8_layer, experts]
# On a GPU each case costs compilations, so the check at first use takes only what every decode needs.
FIRST_USE: list[Case] = [decision, top_p_and_top_k, layer]
INT8: list[Case] = [int8_layer]


def _decide(backend: Backend, device: torch.device, dtype: torch.dtype, name: str, limit: float) -> Iterator[Outcome]:
    inputs = _inputs(device, dtype)
    output = backend.decide(inputs, Rule(name, limit, 0.98))
    assert inputs.tokens is not None
    yield Outcome(f"{name}: tokens", output.token)
    yield Outcome(f"{name}: scores", output.values, 1e-5)
    yield Outcome(f"{name}: picks", output.picked)
    yield Outcome(f"{name}: written tokens", inputs.tokens)


def _inputs(device: torch.device, dtype: torch.dtype) -> SamplerInput:
    logits = _noise(2, 6, VOCABULARIES[dtype]) * torch.linspace(3, 30, 12, device=CPU).view(2, 6, 1)
    logits[0, 0, MASK_ID], logits[0, 1, :40], logits[1, 0], logits[1, 5, 9] = 200, -torch.inf, torch.nan, torch.nan
    tokens = torch.full((2, 6), MASK_ID, device=CPU)
    tokens[1, 0] = 1
    return SamplerInput(logits.to(device, dtype), MASK_ID, tokens.to(device))


def _floats(result: torch.Tensor | int8.Quantized) -> torch.Tensor:
    assert isinstance(result, torch.Tensor)
    return result


def _quantized(x: torch.Tensor, device: torch.device) -> int8.Quantized:
    return int8.Quantized(*(each.to(device) for each in int8.quantize(x)))


def _noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device=CPU)
