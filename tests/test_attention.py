"""One list of cases for attention over a slot table, on every back end, against its definition."""

import itertools
import math

import numpy as np
import pytest
import torch
from support import BACKENDS, device_of, noise

from dlmfast import _native
from dlmfast.models.forward_batch import Segment, forward_batch, pack
from dlmfast.ops import attention as attention_reference
from dlmfast.ops import backends

SLOTS = 400
TARGETS = _native.simd_targets()
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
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
    "either side of a key tile's end": [segment(0, 2, SHUFFLED[:keys]) for keys in (63, 64, 65, 128, 129)],
    "a segment without queries": [
        segment(3, 2, SHUFFLED[:9]),
        segment(4, 0, SHUFFLED[9:13]),
        segment(0, 17, range(1, 18)),
    ],
}


SHAPES = [(torch.float32, 2, 2, 8), (torch.float16, 3, 1, 24), (torch.bfloat16, 7, 1, 128)]
# The C++ reads fp32 in place only in whole groups of 8 channels, and has another loop for whole groups of 16.
CPU_SHAPES = [
    (torch.float32, 4, 2, 48),
    (torch.float32, 6, 2, 1),
    (torch.float32, 2, 1, 37),
    (torch.bfloat16, 2, 2, 13),
]


def variants():
    for shape in SHAPES:
        for backend in BACKENDS:
            name, marks = (backend, ()) if isinstance(backend, str) else (backend.values[0], backend.marks)
            yield pytest.param(name, TARGETS[0], *shape, marks=marks)
    yield from (("cpu", target, *shape) for shape in SHAPES for target in TARGETS[1:])
    yield from (("cpu", target, *shape) for shape in CPU_SHAPES for target in TARGETS)


@pytest.mark.parametrize(("backend", "target", "dtype", "heads", "kv_heads", "head_dim"), list(variants()))
@pytest.mark.parametrize("case", CASES)
def test_attention_follows_its_definition(monkeypatch, backend, target, dtype, heads, kv_heads, head_dim, case):
    monkeypatch.setenv("DLMFAST_SIMD", target)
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

    ops = backends.resolve(backend, device).for_layers(device, dtype)
    attention = ops.attention(batch.spans[0], batch.slot_table, batch.key_counts, batch.max_queries[0])
    actual = attention(queries.to(device), *cache.to(device))[:tokens].cpu().double()
    tolerance = max(1e-5, 2 * torch.finfo(dtype).eps)
    torch.testing.assert_close(actual, torch.stack(expected), rtol=tolerance, atol=tolerance)


def attend(queries, cache, *parts):
    """The C++ kernel on `parts`, each (first query, slots, key counts)."""
    firsts, tables, counts = zip(*parts, strict=True)
    key_counts = torch.zeros(len(queries), dtype=torch.int64)
    for first, own in zip(firsts, counts, strict=True):
        key_counts[first : first + len(own)] = torch.as_tensor(own)
    starts = np.cumsum([0, *map(len, tables)])[:-1]
    spans = torch.from_numpy(np.stack([firsts, list(map(len, counts)), starts], 1))
    table = torch.from_numpy(np.concatenate(tables, dtype=np.int32))
    return backends.host().attention(spans, table, key_counts, len(queries))(queries, *cache)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(2, 2, 32), (6, 2, 20)])
def test_cpu_results_do_not_depend_on_chunks_batch_slots_or_threads(
    monkeypatch, target, dtype, heads, kv_heads, head_dim
):
    monkeypatch.setenv("DLMFAST_SIMD", target)
    queries, cache = 3 * noise(330, heads, head_dim).to(dtype), noise(2, kv_heads, SLOTS, head_dim, seed=1).to(dtype)
    slots, counts = SHUFFLED[:330], np.arange(330) // 6 * 6 + 6
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    whole = attend(queries, cache, (0, slots, counts))

    cuts = [0, 1, 4, 20, 63, 65, 97, 200, 330]
    chunks = [(first, slots[: counts[end - 1]], counts[first:end]) for first, end in itertools.pairwise(cuts)]
    assert torch.equal(sum(attend(queries, cache, chunk) for chunk in chunks), whole)
    assert torch.equal(attend(queries, cache, *reversed(chunks)), whole)
    assert torch.equal(attend(queries, cache[:, :, slots], (0, np.arange(330), counts)), whole)
    order = np.random.default_rng(1).permutation(330)
    assert torch.equal(attend(queries[order], cache, (0, slots, counts[order])), whole[order])
    for threads in (2, 64):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        assert torch.equal(attend(queries, cache, (0, slots, counts)), whole)


@pytest.mark.parametrize("target", TARGETS)
def test_cpu_gives_zero_without_keys_and_passes_nan_on(monkeypatch, target):
    monkeypatch.setenv("DLMFAST_SIMD", target)
    queries, cache = noise(5, 1, 8), noise(2, 1, 100, 8, seed=1)
    cache[0, 0, 70, 3] = math.nan
    out = attend(queries, cache, (1, np.arange(100), [0, 70, 71]))
    assert not out[[0, 1, 4]].any() and out[2].isfinite().all() and out[3].isnan().all()


@pytest.mark.parametrize("target", TARGETS)
def test_cpu_takes_scores_that_lie_far_apart(monkeypatch, target):
    monkeypatch.setenv("DLMFAST_SIMD", target)
    cache = noise(2, 1, 200, 1)
    cache[0, 0, :, 0] = torch.arange(200) - 100
    out = attend(torch.tensor([[[1e30]], [[-1e30]], [[200]]]), cache, (0, np.arange(200), [200, 200, 90]))
    assert torch.equal(out, cache[1, 0, [199, 0, 89]])


def test_cpu_attends_over_a_long_block_causal_prompt():
    # Equal scores make each result the mean of the values that it sees.
    cache, counts = noise(2, 1, 12000, 8), np.arange(12000) // 4 * 4 + 4
    out = attend(torch.zeros(12000, 1, 8), cache, (0, np.arange(12000), counts))
    means = cache[1, 0].double().cumsum(0)[counts - 1] / torch.from_numpy(counts)[:, None]
    torch.testing.assert_close(out, means.float())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"slot_table": [0, 1, 6]}, "slot lies outside"),
        ({"slot_table": [0, -1, 2]}, "slot lies outside"),
        ({"slot_table": [[0, 1, 2]]}, "slot_table must be"),
        ({"spans": [[1, 2, 0]]}, "outside the queries"),
        ({"spans": [[-1, 2, 0]]}, "outside the queries"),
        ({"spans": [[0, -1, 0]]}, "outside the queries"),
        ({"spans": [[2**63 - 1, 2**63 - 1, 0]]}, "outside the queries"),
        ({"spans": [[0, 2, -1]]}, "outside the slot table"),
        ({"spans": [[0, 2, 4]]}, "outside the slot table"),
        ({"spans": [[0, 2, 1]]}, "runs past"),
        ({"spans": [[0, 2, 0], [1, 1, 0]]}, "share a query"),
        ({"spans": [[0, 2]]}, "spans must be"),
        ({"key_counts": [3, 4]}, "runs past"),
        ({"key_counts": [-1, 3]}, "negative"),
        ({"key_counts": [3]}, "key_counts must be"),
        ({"keys": torch.zeros(3, 6, 8), "values": torch.zeros(3, 6, 8)}, "multiple of the KV heads"),
        ({"keys": torch.zeros(6, 8)}, "3 axes"),
        ({"keys": torch.zeros(2, 6, 4)}, "head_dim"),
        ({"values": torch.zeros(2, 5, 8)}, "must both be"),
        ({"values": torch.zeros(2, 6, 16)[..., ::2]}, "contiguous"),
        ({"values": torch.zeros(2, 6, 8).half()}, "dtypes must match"),
    ],
)
def test_cpu_refuses_what_lies_out_of_range(change, message):
    cache = torch.zeros(2, 6, 8)
    given = {"spans": [[0, 2, 0]], "slot_table": [0, 1, 5], "key_counts": [3, 3], "keys": cache, "values": cache}
    spans, table, counts, keys, values = map(torch.as_tensor, (given | change).values())
    with pytest.raises(ValueError, match=message):
        backends.host().attention(spans, table.int(), counts, 2)(torch.zeros(2, 4, 8), keys, values)
