"""Attention over a `ForwardBatch` by torch's SDPA: what a CPU runs, and the reference for kernels/attention.py."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from .cudnn import without_cudnn_attention


@dataclass
class _Group:
    """Neighbouring segments of one shape whose keys are evenly spaced, so that one SDPA call serves them all."""

    first_query: int
    queries: int  # in each segment
    keys: int
    first_slot: int
    mask: torch.Tensor | None = None  # [queries, keys], where the queries do not all see the same keys
    slots: torch.Tensor | None = None  # each key's slot, where they are not consecutive
    segments: int = 1
    spacing: int = 0

    def absorb(self, other: _Group) -> bool:
        plain = all(each is None for each in (self.mask, self.slots, other.mask, other.slots))
        spacing = self.spacing or other.first_slot - self.first_slot
        even = spacing > 0 and other.first_slot == self.first_slot + self.segments * spacing
        if not (plain and even and (self.queries, self.keys) == (other.queries, other.keys)):
            return False
        self.segments, self.spacing = self.segments + 1, spacing
        return True

    def view(self, cache: torch.Tensor) -> torch.Tensor:
        """[segments, KV heads, keys, head_dim] of one layer's keys or values."""
        if self.slots is not None:
            return cache[None, :, self.slots]
        heads, _, head_dim = cache.shape
        strides = (self.spacing * cache.stride(1), *cache.stride())
        offset = cache.storage_offset() + self.first_slot * cache.stride(1)
        return cache.as_strided((self.segments, heads, self.keys, head_dim), strides, offset)


class Attention:
    """Planned once for a pass, from the `ForwardBatch` fields of these names, and called by each layer."""

    def __init__(self, spans: torch.Tensor, key_counts: torch.Tensor, max_queries: int) -> None:
        self.groups: list[_Group] = []
        counts = key_counts.cpu().numpy()
        for first_query, queries, first_slot, own_start, own_length, own_slot in spans.tolist():
            if not queries:
                continue
            own = slice(first_query, first_query + queries)
            group = _Group(first_query, queries, int(counts[own].max()), first_slot)
            if counts[own].min() < group.keys:
                group.mask = torch.arange(group.keys, device=spans.device) < key_counts[own, None]
            if own_slot != first_slot + own_start:
                group.slots = first_slot + torch.arange(group.keys, device=spans.device)
                group.slots[own_start : own_start + own_length] += own_slot - first_slot - own_start
            if not (self.groups and self.groups[-1].absorb(group)):
                self.groups.append(group)

    def __call__(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Queries [T, heads, head_dim], keys and values [KV heads, slots, head_dim] -> [T, heads * head_dim]."""
        tokens, heads, head_dim = queries.shape
        kv_heads, parts = len(keys), []
        for group in self.groups:
            own = queries[group.first_query : group.first_query + group.segments * group.queries]
            # The query heads that share a KV head are just more queries of it, so no key is repeated.
            grouped = own.unflatten(0, (group.segments, -1)).transpose(1, 2)
            grouped = grouped.reshape(group.segments, kv_heads, -1, head_dim)
            mask = None if group.mask is None else group.mask.repeat(heads // kv_heads, 1)
            attended = self.attend(grouped, group.view(keys), group.view(values), mask)
            parts.append(attended.unflatten(2, (-1, group.queries)).permute(0, 3, 1, 2, 4).reshape(len(own), -1))
        if padding := tokens - sum(map(len, parts)):
            parts.append(queries.new_zeros((padding, heads * head_dim)))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def attend(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor | None
    ) -> torch.Tensor:
        with without_cudnn_attention(queries.device):
            return torch.nn.functional.scaled_dot_product_attention(queries, keys, values, mask)
