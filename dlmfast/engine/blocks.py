"""How a sequence is cut into blocks, which are decoded from left to right."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ..models.families import Decoding


class Block(NamedTuple):
    """Attention and the caches follow the block. The policy sees the sub-block, which is usually all of it."""

    start: int
    stop: int
    sub_start: int
    sub_stop: int
    visible: int  # how many of the sequence's first positions this block's predictions depend on
    # Whether the sub-block is just the block's first position, which a block-causal model with shifted logits
    # predicts from the block before. It takes the likeliest token, whatever the policy and the temperature.
    leading: bool


@dataclass(frozen=True)
class BlockGrid:
    decoding: Decoding
    length: int  # of the whole sequence
    start: int  # the first position to decode
    stop: int
    block_length: int
    sub_block_length: int

    def block_at(self, position: int) -> Block:
        causal = self.decoding.block_causal
        origin = self.decoding.grid_origin(self.start) if causal else self.start
        start = position - (position - origin) % self.block_length
        stop = min(start + self.block_length, self.stop)
        visible = min(start + self.block_length, self.length) if causal else self.length
        has_leader = causal and bool(self.decoding.shift) and start > 0
        if has_leader and position == start:
            return Block(start, stop, start, start + 1, start, leading=True)
        sub_start = position - (position - start) % self.sub_block_length
        sub_stop = min(sub_start + self.sub_block_length, stop)
        return Block(start, stop, max(sub_start, self.start, start + has_leader), sub_stop, visible, leading=False)
