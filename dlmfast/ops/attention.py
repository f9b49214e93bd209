"""Attention over a `ForwardBatch` by torch's SDPA: the `torch` back end's, and the reference for the kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ..utils.cudnn import without_cudnn_attention

# Where a segment's queries see unequal numbers of keys, SDPA needs a mask of queries x keys. They then go this many
# at a time, so that memory does not grow with the square of a prompt's length.
MASKED_QUERIES = 256

# Queries [T, heads, head_dim], keys and values [KV heads, slots, head_dim] -> [T, heads * head_dim].
Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class _Part(NamedTuple):
    """Consecutive queries of one segment, for one SDPA call."""

    queries: slice
    slots: torch.Tensor | slice  # a slice where they are consecutive, which spares a copy of the keys
    masked: bool


class TorchAttention:
    def __init__(self, spans: torch.Tensor, slot_table: torch.Tensor, key_counts: torch.Tensor) -> None:
        self.key_counts = key_counts
        self.parts: list[_Part] = []
        counts, table = key_counts.cpu().numpy(), slot_table.cpu().numpy()
        for first_query, queries, first_key in spans.tolist():
            stop = first_query + queries
            if not queries:
                continue
            size = MASKED_QUERIES if np.ptp(counts[first_query:stop]) else queries
            for start in range(first_query, stop, size):
                own = slice(start, min(start + size, stop))
                entries = slice(first_key, first_key + int(counts[own].max()))
                listed = table[entries]
                consecutive = (np.diff(listed) == 1).all()
                slots = slice(listed[0], listed[-1] + 1) if consecutive else slot_table[entries]
                self.parts.append(_Part(own, slots, bool(np.ptp(counts[own]))))

    def __call__(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        _, heads, head_dim = queries.shape
        out, kv_heads = torch.zeros_like(queries), len(keys)
        for own, slots, masked in self.parts:
            # The query heads that share a KV head are just more queries of it, so no key is repeated.
            grouped = queries[own].transpose(0, 1).reshape(1, kv_heads, -1, head_dim)
            seen, mask = keys[None, :, slots], None
            if masked:
                key = torch.arange(seen.shape[2], device=queries.device)
                mask = (key < self.key_counts[own, None]).repeat(heads // kv_heads, 1)
            with without_cudnn_attention(queries.device):
                attended = torch.nn.functional.scaled_dot_product_attention(grouped, seen, values[None, :, slots], mask)
            out[own] = attended.reshape(heads, -1, head_dim).transpose(0, 1)
        return out.flatten(1)
