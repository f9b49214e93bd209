import math

import pytest
import torch
from support import BACKENDS, device_of, noise

from dlmfast import _native
from dlmfast.ops import backends
from dlmfast.ops.cpu import CpuBackend

INF, NAN = math.inf, math.nan


def by_definition(p, q):
    p, q = (torch.distributions.Categorical(logits=logits.double()) for logits in (p, q))
    return torch.distributions.kl_divergence(p, q).tolist()


def changed(logits, where, value):
    logits = logits.clone()
    logits[..., where] = value
    return logits


def cases():
    for vocab in (1, 13, 2049, 9001):
        p = noise(3, vocab) * torch.tensor([[0.1], [3], [30]])
        for name, q in (("near", p + 0.1 * noise(3, vocab, seed=1)), ("far", 5 * noise(3, vocab, seed=2))):
            for dtype in (torch.float32, torch.bfloat16, torch.float16):
                yield pytest.param(p.to(dtype), q.to(dtype), None, id=f"{name}-{vocab}-{dtype}")
    half = torch.tensor([[0.5, 0.5]]).log()
    yield pytest.param(half, torch.tensor([[0.75, 0.25]]).log(), [math.log(4 / 3) / 2], id="by hand")
    p, q, most = noise(1, 9001), noise(1, 9001, seed=1), slice(5, 8500)
    yield pytest.param(p + 1000, p - 1000, [0], id="shifted")
    yield pytest.param(changed(p, most, -INF), changed(q, most, -INF), None, id="both rule out whole tiles")
    yield pytest.param(changed(p, most, -INF), q, None, id="p rules out whole tiles")
    yield pytest.param(changed(p, most, -3e38), changed(q, most, -3e38), None, id="the lowest float in place of -inf")
    yield pytest.param(p, changed(q, most, -INF), [INF], id="q rules out whole tiles")
    yield pytest.param(changed(p, 7, -200), changed(q, 7, -INF), [INF], id="q rules out an unlikely token")
    for name, where, value in (("NaN", 9000, NAN), ("+inf", 3, INF), ("only -inf", slice(None), -INF)):
        yield pytest.param(changed(p, where, value), q, [NAN], id=f"{name} in p")
        yield pytest.param(p, changed(q, where, value), [NAN], id=f"{name} in q")
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        yield from extreme_cases(dtype)


def extreme_cases(dtype):
    """Masks of the lowest finite value, whose distances and sums overflow fp32 unless the kernel scales them."""
    low, high = torch.finfo(dtype).min, torch.finfo(dtype).max

    def row(rest, *parts):
        logits = torch.full((1, 9001), rest, dtype=dtype)
        for where, value in parts:
            logits[0, where] = value
        return logits

    one, two, many = row(low, (0, 0)), row(low, ([0, 8500], 0)), row(low, (slice(0, 9000, 2), 0))
    peak, faint = row(low, (0, high)), math.exp(-90)
    for name, p, q, expected in (
        ("the allowed set grows", one, two, math.log(2)),
        ("the allowed set grows in every tile", one, many, math.log(4500)),
        ("the allowed set shrinks", two, one, -low / 2 - math.log(2)),
        ("the allowed set shrinks in every tile", row(0), many, -low / 9001 * 4501 + math.log(4500 / 9001)),
        ("the allowed sets are disjoint", row(0.3, (0, low)), one, -low - math.log(9000)),
        ("p masks everything", row(low), row(0), 0),
        ("q masks a faint token", row(low, (0, 0), (1, -90)), one, -low * faint),
        ("q masks a faint tile", row(low, (0, 0), (8500, -90)), one, -low * faint),
        ("both span the whole range", peak, row(low, ([0, 1, 8500], high)), math.log(3)),
        ("q spans the whole range", one, peak, 0),
        ("the peaks differ", peak, row(low, (8500, high)), 2 * high if dtype == torch.float16 else INF),
        ("q rules out what p only masks", peak, row(low, (0, 0), (1, -INF)), INF),
    ):
        yield pytest.param(p, q, [expected], id=f"{name}-{dtype}")


@pytest.mark.parametrize("backend", [*BACKENDS, *(f"cpu:{simd}" for simd in _native.simd_targets()[1:])])
@pytest.mark.parametrize(("p", "q", "expected"), list(cases()))
def test_kl(backend, p, q, expected):
    device = device_of(backend)
    chosen = CpuBackend(backend[4:]) if backend.startswith("cpu:") else backends.resolve(backend, device)
    actual = chosen.kl(p.to(device), q.to(device))
    assert actual.dtype == torch.float32 and not (actual < 0).any()
    assert actual.tolist() == pytest.approx(expected or by_definition(p, q), rel=1e-5, abs=2e-6, nan_ok=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_equal_logits_give_exactly_zero(backend):
    logits = noise(4, 5000).to(device_of(backend)) * 9
    assert backends.resolve(backend, logits.device).kl(logits, logits.clone()).tolist() == [0] * 4
