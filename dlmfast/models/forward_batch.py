"""The input of one forward pass: the tokens of several sequences, end to end, without padding between them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

# The padding that fills a batch up to a CUDA graph's size writes its keys here, so no sequence may own this slot.
PADDING_SLOT = 0


class Segment(NamedTuple):
    """The consecutive tokens of one sequence that a pass computes. A slot is one token's place in the KV cache."""

    tokens: np.ndarray
    start: int  # the position of the first of them
    key_counts: int | np.ndarray  # how many of the sequence's first positions all tokens, or each, attend to
    logit_offsets: np.ndarray  # the tokens whose logits are wanted, as offsets into `tokens`
    first_slot: int | None = None  # the slot of the sequence's position 0; None without a cache
    # Where the segment's own keys go instead, so that a lookahead draft can read a cache without changing it.
    private_slot: int | None = None


class ForwardBatch(NamedTuple):
    """T tokens of S segments, of which M get logits. The tensors are int64, in the order that `pack` returns."""

    input_ids: torch.Tensor  # [T]
    positions: torch.Tensor  # [T]
    slot_mapping: torch.Tensor  # [T]: where each token's key and value are written
    key_counts: torch.Tensor  # [T]
    logits_indices: torch.Tensor  # [M] into T, segment by segment: the last layer and the head run on these alone
    # [2, S, 6]: for each segment its first query and number of queries, among the T tokens and then among the M;
    # the slot of position 0; and the first position, length and first slot of its own keys.
    spans: torch.Tensor
    max_queries: tuple[int, int]  # bounds on one segment's share of T and of M, which size the attention's grid
    kv_cache: torch.Tensor | None = None  # [layers, 2, KV heads, slots, head_dim]


def pack(segments: Sequence[Segment], sizes: tuple[int, int, int] | None = None) -> list[np.ndarray]:
    """The arrays of a `ForwardBatch`. `sizes` pads them to a fixed (T, M, S); padding gives meaningless logits."""
    tokens, logits, count = sizes or (
        sum(len(segment.tokens) for segment in segments),
        sum(len(segment.logit_offsets) for segment in segments),
        len(segments),
    )
    input_ids, positions, slot_mapping, key_counts = np.zeros((4, tokens), np.int64)
    logits_indices, spans = np.zeros(logits, np.int64), np.zeros((2, count, 6), np.int64)
    token = logit = 0
    for index, segment in enumerate(segments):
        length, wanted = len(segment.tokens), len(segment.logit_offsets)
        first_slot = token if segment.first_slot is None else segment.first_slot
        own_slot = first_slot + segment.start if segment.private_slot is None else segment.private_slot
        own, offsets = slice(token, token + length), np.arange(length)
        input_ids[own], key_counts[own] = segment.tokens, segment.key_counts
        positions[own], slot_mapping[own] = offsets + segment.start, offsets + own_slot
        logits_indices[logit : logit + wanted] = segment.logit_offsets + token
        keys = (first_slot, segment.start, length, own_slot)
        spans[:, index] = (token, length, *keys), (logit, wanted, *keys)
        token, logit = token + length, logit + wanted
    slot_mapping[token:] = np.arange(token, tokens) if segments[0].first_slot is None else PADDING_SLOT
    return [input_ids, positions, slot_mapping, key_counts, logits_indices, spans]


def to_device(arrays: Sequence[np.ndarray], device: torch.device) -> list[torch.Tensor]:
    """The int64 arrays as tensors. They reach a GPU in one copy, which the host does not wait for."""
    if device.type == "cpu":
        return [torch.from_numpy(array) for array in arrays]
    return views(to_host_buffer(arrays, device).to(device, non_blocking=True), arrays)


def to_host_buffer(arrays: Sequence[np.ndarray], device: torch.device) -> torch.Tensor:
    """The int64 arrays end to end, in memory that `device` can copy from by itself."""
    offsets = _offsets(arrays)
    buffer = torch.empty(offsets[-1], dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    flat = buffer.numpy()
    for array, offset in zip(arrays, offsets, strict=False):
        flat[offset : offset + array.size] = array.ravel()
    return buffer


def views(buffer: torch.Tensor, arrays: Sequence[np.ndarray]) -> list[torch.Tensor]:
    """The parts of a buffer that `to_host_buffer` has laid out for arrays of these shapes."""
    parts = zip(arrays, _offsets(arrays), strict=False)
    return [buffer[offset : offset + array.size].view(array.shape) for array, offset in parts]


def _offsets(arrays: Sequence[np.ndarray]) -> list[int]:
    # Each array starts on 16 bytes, or Triton would compile its kernels anew for each alignment.
    return list(itertools.accumulate((array.size + array.size % 2 for array in arrays), initial=0))
