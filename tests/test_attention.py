"""One list of cases for attention over a slot table, on every back end, against its definition."""

import math

import numpy as np
import pytest
import torch
from support import BACKENDS, device_of, noise

from dlmfast import backends
from dlmfast.backends import attention_reference
from dlmfast.models.forward_batch import Segment, forward_batch, pack

SLOTS = 400
SHUFFLED = 1 + np.random.default_rng(0).permutation(SLOTS - 1)


def segment(start, length, slots, block_length=0, origin=0):
    return Segment(np.zeros(length, int), start, len(slots), range(length), np.array(slots), block_length, origin)


CASES = {
    "equal rows": [segment(20, 5, range(first, first + 30)) for first in (1, 41, 81, 200)],
    "ragged, whole and cached": [segment(0, 75, SHUFFLED[:75]), segment(190, 9, SHUFFLED[80:340]), segment(0, 1, [7])],
    "block-causal": [segment(60, 12, range(7, 79), 4), segment(0, 80, range(100, 180), 8, 3)],
    "a shared prefix, and drafts": [
        segment(62, 4, [*SHUFFLED[:62], *SHUFFLED[own : own + 4], *SHUFFLED[66:keys]])
        for own, keys in ((62, 70), (100, 70), (104, 66))
    ],
    "short ones after a long one": [segment(0, 90, range(1, 91)), *(segment(8, 2, SHUFFLED[i:][:10]) for i in (0, 9))],
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "head_dim"),
    [(torch.float32, 2, 2, 8), (torch.float16, 3, 1, 24), (torch.bfloat16, 7, 1, 128)],
)
@pytest.mark.parametrize("case", CASES)
def test_attention_follows_its_definition(monkeypatch, backend, dtype, heads, kv_heads, head_dim, case):
    monkeypatch.setattr(attention_reference, "MASKED_QUERIES", 32)
    segments, device = CASES[case], device_of(backend)
    tokens = sum(len(each.tokens) for each in segments)
    batch = forward_batch(pack(segments, (tokens + 3, tokens, len(segments) + 1)), device)
    queries = noise(tokens + 3, heads, head_dim).to(dtype)
    filled = noise(2, kv_heads, SLOTS, head_dim, seed=1).to(dtype)

    # Every slot that no query may read holds NaN.
    cache, expected = torch.full_like(filled, math.nan), []
    for each in segments:
        cache[:, :, each.slots] = filled[:, :, each.slots]
        for position in range(each.start, each.start + len(each.tokens)):
            block = (np.array([position, *range(each.keys)]) - each.origin) // (each.block_length or math.inf)
            seen = each.slots[block[1:] <= block[0]]
            keys, values = filled[:, :, seen].double().repeat_interleave(heads // kv_heads, dim=1)
            scores = keys @ queries[len(expected)].double()[..., None] / math.sqrt(head_dim)
            expected.append((scores.softmax(1) * values).sum(1).flatten())

    ops = backends.layer_ops(backend, device, dtype)
    attention = ops.Attention(batch.spans[0], batch.slot_table, batch.key_counts, batch.max_queries[0])
    actual = attention(queries.to(device), *cache.to(device))[:tokens].cpu().double()
    tolerance = max(1e-5, 2 * torch.finfo(dtype).eps)
    torch.testing.assert_close(actual, torch.stack(expected), rtol=tolerance, atol=tolerance)
