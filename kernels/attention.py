"""Attention over a `ForwardBatch`. dlmfast/ops/attention.py is its reference.

Lengths and cache slots are read from device memory, so one compiled kernel and one CUDA graph serve all of them.
A cached step has too few queries to fill a GPU, so a short segment's keys are split across programs, and a second
kernel merges the parts. Whether a segment is split depends on it alone, so its result does not depend on its batch.
"""

import math

import torch
import triton
import triton.language as tl

from . import primitives
from .common import LOWEST, NEG_INF, launching
from .primitives import await_inputs, bound, dot, load, overlap_options, store

# A segment with at most this many queries is split: a block of 64, and the token before it that Dream reads.
SHORT = tl.constexpr(72)
# The programs that a block of 32 queries should make.
PROGRAMS = 128
MAX_SPLITS = 16
STAGES = 3


@triton.jit
def first_part(segment: tl.tensor, first_query: tl.tensor, short: int) -> tl.tensor:
    """A split segment's first row of the scratch. Both bounds leave room for all earlier ones, so the lower does."""
    return tl.minimum(first_query, segment * short)


@triton.jit(do_not_specialize=["slots", "short"])
def attention_kernel(
    out_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    log_sums_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    slot_table_ptr: tl.tensor,
    key_counts_ptr: tl.tensor,
    slots: int,
    short: int,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    kv_head, segment = tl.program_id(1), tl.program_id(2).to(tl.int64)
    span_ptr = spans_ptr + 3 * segment
    first_query, queries = tl.load(span_ptr), tl.load(span_ptr + 1).to(tl.int32)
    table_ptr = slot_table_ptr + tl.load(span_ptr + 2)
    splits = tl.where(queries <= SHORT, SPLITS, 1)
    tile, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    if tile * ROWS < queries * GROUP:
        # The query heads that share a KV head are further rows of the tile, so its keys are read once for all.
        row, lane = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, LANES)[None, :]
        query, head = row // GROUP, kv_head * GROUP + row % GROUP
        inside = (query < queries)[:, None] & (lane < HEAD_DIM)
        at = ((first_query + query) * HEADS + head)[:, None] * HEAD_DIM + lane
        q = tl.load(queries_ptr + at, mask=inside, other=0.0)
        visible = tl.load(key_counts_ptr + first_query + query, mask=query < queries, other=0).to(tl.int32)
        longest = tl.max(visible)
        share = tl.cdiv(tl.cdiv(longest, KEYS), splits) * KEYS
        stop = tl.minimum((split + 1) * share, longest)
        head_offset = kv_head.to(tl.int64) * slots * HEAD_DIM

        peak, mass = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
        total = tl.zeros((ROWS, LANES), tl.float32)
        for start in range(bound(split * share), bound(stop), KEYS):
            key = start + tl.arange(0, KEYS)
            slot = tl.load(table_ptr + key, mask=key < stop, other=0)
            offsets, present = slot[:, None] * HEAD_DIM + lane, (key < stop)[:, None] & (lane < HEAD_DIM)
            k = tl.load(keys_ptr + head_offset + offsets, mask=present, other=0.0)
            v = tl.load(values_ptr + head_offset + offsets, mask=present, other=0.0)
            scores = dot(q, tl.trans(k), tl.zeros((ROWS, KEYS), tl.float32)) * SCALE
            scores = tl.where(key[None, :] < visible[:, None], scores, NEG_INF)
            higher = tl.maximum(peak, tl.max(scores, axis=1))
            weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
            peak, mass = higher, mass * decay + tl.sum(weights, axis=1)
            total = dot(weights, v, total * decay[:, None])

        total *= (1.0 / tl.maximum(mass, 1e-30))[:, None]  # a split can be empty
        if splits == 1:
            store(out_ptr + at, total, inside)
        else:
            part = ((first_part(segment, first_query, short) + query) * HEADS + head) * SPLITS + split
            tl.store(parts_ptr + part[:, None] * HEAD_DIM + lane, total, mask=inside)
            tl.store(log_sums_ptr + part, peak + tl.log2(mass), mask=query < queries)


@triton.jit(do_not_specialize=["short"])
def merge_kernel(
    out_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    log_sums_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    short: int,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    segment = tl.program_id(1).to(tl.int64)
    first_query, queries = tl.load(spans_ptr + 3 * segment), tl.load(spans_ptr + 3 * segment + 1)
    if (queries <= SHORT) & (tl.program_id(0) * ROWS < queries * HEADS):
        row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None, None]  # one head of one query
        lane = tl.arange(0, LANES)[None, None, :]
        part = (first_part(segment, first_query, short) * HEADS + row) * SPLITS + tl.arange(0, SPLITS)[None, :, None]
        inside = (row < queries * HEADS) & (lane < HEAD_DIM)
        log_sums = load(log_sums_ptr + part, row < queries * HEADS)
        parts = load(parts_ptr + part * HEAD_DIM + lane, inside)
        weights = tl.exp2(log_sums - tl.max(log_sums, axis=1, keep_dims=True))
        merged = tl.sum(parts * weights, axis=1, keep_dims=True) / tl.sum(weights, axis=1, keep_dims=True)
        store(out_ptr + (first_query * HEADS + row) * HEAD_DIM + lane, merged, inside)


class Attention:
    """Takes the `ForwardBatch` fields of these names. The rows of padding tokens are left unwritten."""

    def __init__(
        self, spans: torch.Tensor, slot_table: torch.Tensor, key_counts: torch.Tensor, max_queries: int
    ) -> None:
        self.spans, self.slot_table, self.key_counts, self.max_queries = spans, slot_table, key_counts, max_queries

    def __call__(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Contiguous queries [T, heads, head_dim], keys and values [KV heads, slots, head_dim] -> [T, all heads]."""
        (tokens, heads, head_dim), (kv_heads, slots, _), segments = queries.shape, keys.shape, len(self.spans)
        group, lanes = heads // kv_heads, max(16, triton.next_power_of_2(head_dim))
        # Larger tiles of wide rows would not fit the registers, nor a consumer card's shared memory.
        tile, stages = (64, STAGES) if lanes * queries.element_size() <= 256 else (16, 1)
        unsplit = kv_heads * triton.cdiv(32 * group, tile)
        # Narrow heads have little to read, and get fewer splits.
        splits = min(MAX_SPLITS, lanes // 8, triton.next_power_of_2(max(2, triton.cdiv(PROGRAMS, unsplit))))
        short = min(self.max_queries, SHORT.value)
        tiles = max(triton.cdiv(self.max_queries * group, tile), triton.cdiv(short * group, tile) * splits)

        out = queries.new_empty((tokens, heads * head_dim))
        parts = queries.new_empty((min(tokens, segments * short), heads, splits, head_dim), dtype=torch.float32)
        log_sums = queries.new_empty(parts.shape[:-1], dtype=torch.float32)
        shared = {"HEADS": heads, "HEAD_DIM": head_dim, "LANES": lanes, "SPLITS": splits, **overlap_options(out.device)}
        with launching(out.device):
            attention_kernel[tiles, kv_heads, segments](
                out,
                parts,
                log_sums,
                queries,
                keys,
                values,
                self.spans,
                self.slot_table,
                self.key_counts,
                slots,
                short,
                SCALE=math.log2(math.e) / math.sqrt(head_dim),
                GROUP=group,
                ROWS=tile,
                KEYS=tile if primitives.capability(out.device) == 90 else min(tile, 32),  # only Hopper has room
                num_stages=stages,
                **shared | {"enable_fp_fusion": True},
            )
            rows = max(1, 2048 // (splits * lanes))
            merge_kernel[triton.cdiv(short * heads, rows), segments](
                out, parts, log_sums, self.spans, short, ROWS=rows, **shared
            )
        return out
