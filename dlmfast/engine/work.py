"""Counts what the forward passes computed for a request. Evaluation turns the counts into FLOPs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ..models.forward_batch import Segment


class Extent(NamedTuple):
    """Whether a model runs these on every token. Ours runs them only where logits are wanted."""

    whole_last_layer: bool = False
    whole_head: bool = False


@dataclass
class Work:
    """Summed over the passes. Drafts count; padding and a prefix that another request computed do not."""

    tokens: int = 0  # through each layer but the last, and through the last one's keys and values
    pairs: int = 0  # query-key pairs in each layer but the last
    last_tokens: int = 0  # through the rest of the last layer
    last_pairs: int = 0
    head_tokens: int = 0

    def add(self, segment: Segment, extent: Extent) -> None:
        tokens, wanted, keys = len(segment.tokens), len(segment.logit_offsets), segment.keys
        last = tokens if extent.whole_last_layer else wanted
        self.tokens += tokens
        self.pairs += _block_causal_pairs(segment) if segment.block_length else tokens * keys
        self.last_tokens += last
        self.last_pairs += last * keys
        self.head_tokens += tokens if extent.whole_head else wanted


def _block_causal_pairs(segment: Segment) -> int:
    start, pairs, block = segment.start, 0, segment.block_length
    while start < segment.keys:
        stop = min(start + block - (start - segment.origin) % block, segment.keys)
        stop = segment.keys if start >= segment.keys - segment.open_block else stop
        pairs, start = pairs + (stop - start) * stop, stop
    return pairs
