"""How a sequence is cut into blocks, which are decoded from left to right."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

from ..models.families import Decoding
from .prefix_tree import Grid


class Block(NamedTuple):
    """Attention and the caches follow the block. The policy sees the sub-block, which is usually all of it."""

    start: int
    stop: int
    sub_start: int
    sub_stop: int
    visible: int  # how many of the sequence's first positions this block's predictions depend on
    # Whether the sub-block is just the block's first position, which a block-causal model with shifted logits or a
    # token-causal context predicts from the block before. It is committed whatever the policy.
    leading: bool
    # For a block-causal model: how many of the first positions a step needs only the keys of, in whole blocks.
    context: int
    # The masks that a suffix window leaves out. The last visible mask stands for the sequence's last position, which
    # is this much further on.
    gap: int = 0


@dataclass(frozen=True)
class BlockGrid:
    decoding: Decoding
    length: int  # of the whole sequence
    start: int  # the first position to decode
    stop: int
    block_length: int
    sub_block_length: int
    suffix_window: int | None = None
    refresh_every: int = 1

    @functools.cached_property
    def attention(self) -> Grid:
        """The blocks that attention follows. Under full attention their length is 0."""
        if not self.decoding.block_causal:
            return Grid(0, 0)
        if self.decoding.token_causal:
            return Grid(1, 0)
        return Grid(self.block_length, self.decoding.grid_origin(self.start) % self.block_length)

    def block_at(self, position: int) -> Block:
        causal = self.decoding.block_causal
        origin = self.decoding.grid_origin(self.start) if causal else self.start
        start = position - (position - origin) % self.block_length
        stop = min(start + self.block_length, self.stop)
        visible = min(start + self.block_length, self.length) if causal else self.length
        has_leader = causal and bool(self.decoding.shift or self.decoding.token_causal) and start > 0
        if has_leader and position == start:
            return Block(start, stop, start, start + 1, start, leading=True, context=self.attention.floor(start - 1))
        sub_start = position - (position - start) % self.sub_block_length
        sub_stop = min(sub_start + self.sub_block_length, stop)
        sub_start = max(sub_start, self.start, start + has_leader)
        gap = 0 if self.suffix_window is None else max(visible - 1 - (stop + self.suffix_window), 0)
        return Block(start, stop, sub_start, sub_stop, visible - gap, leading=False, context=start, gap=gap)

    def whole_block_at(self, position: int) -> Block:
        """The block in one piece, with a leading position among the others."""
        block = self.block_at(position)
        first = max(block.start, self.start)
        if not self.decoding.block_causal:
            return block._replace(sub_start=first, sub_stop=block.stop)
        context = self.attention.floor(max(min(block.start, first - self.decoding.shift), 0))
        return Block(block.start, block.stop, first, block.stop, block.stop, leading=False, context=context)

    def refreshes(self, block: Block) -> bool:
        """Whether the block's first pass starts at the sequence's first position, under a prefix or dual cache."""
        return (block.start - self.start) // self.block_length % self.refresh_every == 0
