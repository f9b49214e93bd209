"""Compares a back end with the reference on this machine: in full for `dlmfast doctor`, in small on first use."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np
import torch

from ..policies import rules
from ..policies.rules import Rule
from ..scoring.buffers import Banned, SamplerInput, filter_row
from .base import Backend
from .reference import TorchBackend
from .token_classes import ClassScores, TokenClasses

MASK_ID = 5


class Mismatch(Exception):
    """A kernel ran, and disagreed with the reference."""


def check_decisions(backend: Backend, device: torch.device, small: bool = False) -> None:
    for label, inputs, rule in _cases(small):
        expected_inputs, actual_inputs = _copy(inputs, torch.device("cpu")), _copy(inputs, device)
        expected, actual = TorchBackend().decide(expected_inputs, rule), backend.decide(actual_inputs, rule)
        same(f"{label}: tokens", actual.token, expected.token, 0)
        same(f"{label}: scores", actual.values, expected.values, 1e-5)
        if rule is not None and actual_inputs.tokens is not None and expected_inputs.tokens is not None:
            same(f"{label}: picks", actual.picked, expected.picked, 0)
            same(f"{label}: written tokens", actual_inputs.tokens, expected_inputs.tokens, 0)
    logits = (3 * random_tensor(4, 8208)).bfloat16().float()
    filtered = logits.to(device, copy=True)
    rows = [filter_row(2.0, 0.9, 20), filter_row(0.5, 0.99, 20), filter_row(3.0, 0.6, None), filter_row(1.0, None, 5)]
    filters = torch.tensor(rows, dtype=torch.float64, device="cpu")
    backend.truncate(filtered, filters.to(device))
    TorchBackend().truncate(logits, filters)
    same("top-p and top-k", filtered, logits, 0)
    # Few requests need the KL or a constraint, so the check on first use does not pay for compiling their kernels.
    if not small:
        p, q = (3 * random_tensor(2, 6, 8208)).bfloat16()
        same("KL", backend.kl(p.to(device), q.to(device)), TorchBackend().kl(p, q), 1e-5)
        _check_token_classes(backend, device)


def _check_token_classes(backend: Backend, device: torch.device) -> None:
    """A constraint's read of the logits, with classes of like size, and with one class that holds most tokens."""
    logits, rows = 3 * random_tensor(4, 8208), torch.tensor([3, 0, 2], device="cpu")
    logits[0, :4000] = -torch.inf
    ids = np.arange(8200, dtype=np.int32)
    for dtype, token_class in ((torch.float32, ids % 7 - 1), (torch.bfloat16, np.maximum(ids % 50 - 40, 0))):
        classes, values = TokenClasses(token_class), logits.to(dtype)
        actual = ClassScores.read(backend.score_classes(values.to(device), rows.to(device), classes, 0.5))
        expected = ClassScores.read(TorchBackend().score_classes(values, rows, classes, 0.5))
        for field, tolerance in (("token", 0), ("best", 0), ("rest", 1e-5)):
            ours, reference = (torch.from_numpy(getattr(scores, field)) for scores in (actual, expected))
            same(f"token classes on {dtype}: {field}", ours, reference, tolerance)


def _cases(small: bool) -> Iterator[tuple[str, SamplerInput, Rule | None]]:
    # Each case is a compilation on a GPU, so the small set is few, and still enters every kernel.
    factor = rules.factor(2.0)
    others = [rules.topk(3), rules.threshold(0.6), rules.entropy_bound(3.0), rules.margin()]
    shapes = [(torch.bfloat16, 8208)] + ([] if small else [(torch.float32, 4099), (torch.float16, 111)])
    for dtype, vocab in shapes:
        noise = random_tensor(2, 6, vocab)
        logits = noise * torch.linspace(3, 30, 12, device="cpu").view(2, 6, 1)
        logits[0, 0, MASK_ID], logits[0, 1, :40], logits[1, 0], logits[1, 5, 9] = 200, -torch.inf, torch.nan, torch.nan
        tokens = torch.full((2, 6), MASK_ID, device="cpu")
        tokens[1, 0] = 1
        inputs = SamplerInput(logits.to(dtype), MASK_ID, tokens)
        for rule in [factor] if small else [factor, *others]:
            yield f"{rule.name} on {dtype}", inputs, rule
        scales = torch.tensor([1 / 9, 0], dtype=torch.float32, device="cpu")
        uniform = noise[..., 0].double().sigmoid().contiguous()
        yield (
            f"sampling on {dtype}",
            dataclasses.replace(inputs, scale=scales, uniform=uniform, banned=Banned((7,))),
            None,
        )


def random_tensor(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")


def _copy(inputs: SamplerInput, device: torch.device) -> SamplerInput:
    tensors = {name: value.to(device, copy=True) for name, value in vars(inputs).items() if torch.is_tensor(value)}
    return dataclasses.replace(inputs, **tensors)  # type: ignore[arg-type]


def same(what: str, actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    actual, expected = actual.cpu().double(), expected.double()
    wrong = ~torch.isclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    if wrong.any():
        raise Mismatch(f"{what}: {actual[wrong][0].item():g} where the reference has {expected[wrong][0].item():g}")
