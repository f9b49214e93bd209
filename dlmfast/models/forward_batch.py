"""The input of one forward pass: the tokens of several sequences, end to end, without padding between them.

A slot is one token's place in the KV cache. A sequence's slot table names the slot of each of its positions, so its
keys may lie anywhere, and other sequences may read the same ones.
"""

from __future__ import annotations

import itertools
import operator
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
    logit_shift: int = 0  # is added to each of `logit_offsets`. An offset below 0 reads the first token
    gap: int = 0  # the positions that RoPE skips before the last token. Its slot follows its neighbour's all the same
    open_block: int = 0  # so many of the last keys see each other, whatever `block_length` says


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
    # Few numpy calls, each on all segments at once: at small batches their number is a step's time on the host.
    ids, starts, keys, offsets, tables, blocks, origins, shifts, gaps, open_blocks = zip(*segments, strict=True)
    cached, lengths, wanted = tables[0] is not None, list(map(len, ids)), list(map(len, offsets))
    *first_token, tokens = itertools.accumulate(lengths, initial=0)
    *first_logit, logits = itertools.accumulate(wanted, initial=0)
    first_key = list(itertools.accumulate(keys[:-1], initial=0)) if cached else first_token
    moves = map(operator.sub, starts, first_token)  # from a token's place in the batch to its position
    columns = first_token, lengths, first_key, first_logit, wanted, first_key, moves, keys, shifts
    table = np.fromiter(itertools.chain(*columns), np.int64, len(columns) * len(segments)).reshape(len(columns), -1)

    table_start, positions, key_counts = table[5:8].repeat(table[1], 1)
    positions += np.arange(tokens)
    if any(blocks):
        block, origin = np.array([blocks, origins]).repeat(table[1], 1)
        closed = positions < key_counts - np.repeat(open_blocks, table[1]) if any(open_blocks) else True
        np.minimum(key_counts, positions + block - (positions - origin) % block, out=key_counts, where=closed)
    base, shift = table[::8].repeat(table[4], 1)
    logits_indices = np.fromiter(itertools.chain.from_iterable(offsets), np.int64, logits) + shift
    logits_indices = np.maximum(logits_indices, 0) + base
    if cached:
        slot_table = np.concatenate(tables, dtype=np.int32)
        slot_mapping = slot_table[table_start + positions].astype(np.int64)
    else:
        slot_table, slot_mapping = np.arange(tokens, dtype=np.int32), np.arange(sizes[0] if sizes else tokens)
    if any(gaps):
        positions[table[0] + table[1] - 1] += gaps
    spans = table[:6].reshape(2, 3, -1).transpose(0, 2, 1).copy()
    arrays = [np.concatenate(ids, dtype=np.int64), positions, slot_mapping, key_counts, logits_indices, spans]
    if sizes is not None:
        for index, shape in enumerate([sizes[:1]] * 4 + [sizes[1:2], (2, sizes[2], 3)]):
            padded = np.full(shape, PADDING_SLOT, np.int64)  # 0 is also an id, a position and an empty span
            padded[tuple(map(slice, arrays[index].shape))] = arrays[index]
            arrays[index] = padded
    return [*arrays, slot_table]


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
