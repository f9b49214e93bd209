"""The input of one forward pass: the tokens of several sequences, end to end, without padding between them.

A slot is one token's place in the KV cache. A sequence's slot table names the slot of each of its positions, so its
keys may lie anywhere, and other sequences may read the same ones.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

# The padding that fills a batch up to a CUDA graph's size writes its keys here, so no sequence may own this slot.
PADDING_SLOT = 0

_TORCH_DTYPES = {"int64": torch.int64, "int32": torch.int32, "float64": torch.float64, "float32": torch.float32}


class Segment(NamedTuple):
    """The consecutive tokens of one sequence that a pass computes."""

    tokens: np.ndarray
    start: int  # the position of the first of them
    keys: int  # how many of the sequence's first positions they may attend to
    logit_offsets: Sequence[int]  # the tokens whose logits are wanted, as offsets into `tokens`
    slots: np.ndarray | None = None  # int32 [keys]: the slot table. None without a cache, in all of a pass's segments
    # Block-causal attention: a token sees no key past its own block. A block begins at `origin`. 0 is full attention.
    block_length: int = 0
    origin: int = 0


class ForwardBatch(NamedTuple):
    """T tokens of S segments, of which M get logits. The tensors stand in the order that `pack` returns."""

    input_ids: torch.Tensor  # [T]
    positions: torch.Tensor  # [T]
    slot_mapping: torch.Tensor  # [T]: where each token's key and value are written
    key_counts: torch.Tensor  # [T]: how many entries of its segment's slot table each token attends to
    logits_indices: torch.Tensor  # [M] into T, segment by segment: the last layer and the head run on these alone
    # [2, S, 3]: for each segment its first query and number of queries, among the T tokens and then among the M;
    # and where its part of `slot_table` starts.
    spans: torch.Tensor
    slot_table: torch.Tensor  # the segments' slot tables, end to end; int32, where all the others are int64
    max_queries: tuple[int, int]  # bounds on one segment's share of T and of M, which size the attention's grid
    kv_cache: Sequence[torch.Tensor] | None = None  # for each layer, [2, KV heads, slots, head_dim]


def forward_batch(
    arrays: Sequence[np.ndarray], device: torch.device, kv_cache: Sequence[torch.Tensor] | None = None
) -> ForwardBatch:
    """What `pack` returned, on the device."""
    tensors: list[Any] = to_device(arrays, device)
    return ForwardBatch._make([*tensors, tuple(arrays[-2][:, :, 1].max(1).tolist()), kv_cache])


def pack(segments: Sequence[Segment], sizes: tuple[int, int, int] | None = None) -> list[np.ndarray]:
    """The arrays of a `ForwardBatch`. `sizes` pads them to a fixed (T, M, S); padding gives meaningless logits."""
    ids, starts, keys, offsets, tables, blocks, origins = zip(*segments, strict=True)
    cached, length = tables[0] is not None, list(map(len, ids))
    # For each segment: its tokens, logit rows and table entries, and where each of the three begins.
    counts = np.array([length, list(map(len, offsets)), keys if cached else length])
    firsts = counts.cumsum(1) - counts
    tokens, logits, _ = counts.sum(1).tolist()
    padded = sizes or (tokens, logits, len(segments))
    input_ids, positions, slot_mapping, key_counts = np.zeros((4, padded[0]), np.int64)
    logits_indices, spans = np.zeros(padded[1], np.int64), np.zeros((2, padded[2], 3), np.int64)

    used = spans[:, : len(segments)]
    used[:, :, 0], used[:, :, 1], used[:, :, 2] = firsts[:2], counts[:2], firsts[2]
    input_ids[:tokens] = np.concatenate(ids)
    positions[:tokens] = position = np.arange(tokens) + (starts - firsts[0]).repeat(counts[0])
    key_counts[:tokens] = np.array(keys).repeat(counts[0])
    if any(blocks):
        block, origin = np.array([blocks, origins]).repeat(counts[0], 1)
        np.minimum(key_counts[:tokens], position + block - (position - origin) % block, out=key_counts[:tokens])
    wanted = np.fromiter(itertools.chain.from_iterable(offsets), np.int64, logits)
    logits_indices[:logits] = wanted + firsts[0].repeat(counts[1])
    if cached:
        slot_table = np.concatenate(tables, dtype=np.int32)
        slot_mapping[:tokens], slot_mapping[tokens:] = slot_table[position + firsts[2].repeat(counts[0])], PADDING_SLOT
    else:
        slot_mapping[:] = slot_table = np.arange(padded[0], dtype=np.int32)
    return [input_ids, positions, slot_mapping, key_counts, logits_indices, spans, slot_table]


def to_device(arrays: Sequence[np.ndarray], device: torch.device) -> list[torch.Tensor]:
    """The arrays as tensors. They reach a GPU in one copy, which the host does not wait for."""
    if device.type == "cpu":
        return [torch.from_numpy(array) for array in arrays]
    return views(to_host_buffer(arrays, device).to(device, non_blocking=True), arrays)


def to_host_buffer(arrays: Sequence[np.ndarray], device: torch.device) -> torch.Tensor:
    """The arrays' bytes end to end, in memory that `device` can copy from by itself."""
    offsets = _offsets(arrays)
    buffer = torch.empty(offsets[-1], dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    flat = buffer.numpy()
    for array, offset in zip(arrays, offsets, strict=False):
        flat[offset : offset + array.nbytes] = array.ravel().view(np.uint8)
    return buffer


def views(buffer: torch.Tensor, arrays: Sequence[np.ndarray]) -> list[torch.Tensor]:
    """The parts of a buffer that `to_host_buffer` has laid out for arrays of these shapes and dtypes."""
    return [
        buffer[offset : offset + array.nbytes].view(_TORCH_DTYPES[array.dtype.name]).view(array.shape)
        for array, offset in zip(arrays, _offsets(arrays), strict=False)
    ]


def _offsets(arrays: Sequence[np.ndarray]) -> list[int]:
    # Each array starts on 16 bytes, or Triton would compile its kernels anew for each alignment.
    return list(itertools.accumulate((array.nbytes + -array.nbytes % 16 for array in arrays), initial=0))
