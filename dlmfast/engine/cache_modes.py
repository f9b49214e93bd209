"""The cache modes: which of a sequence's positions a step computes, and which of them get logits.

none    Every pass computes all that the block can see.
prefix  A block's first pass computes everything. Its later passes take all that precedes the block as it was then.
dual    A prefix cache that also takes all that follows the block as it was in the block's first pass.
exact   For block-causal models. A block's first pass also computes the finished block before it, for the last time.
"""

from __future__ import annotations

import numpy as np

from ..models.families import Decoding
from ..models.forward_batch import Segment
from .batch import Row
from .sequence import Sequence


def resolve_mode(mode: str | None, decoding: Decoding) -> str:
    mode = mode or decoding.cache or "none"
    if mode != "none" and decoding.block_causal:
        return "exact"  # nothing after a block is visible to it, so the prefix and dual caches would both be this one
    if mode == "exact":
        raise ValueError("cache='exact' needs a block-causal model; this one attends both ways: use prefix or dual")
    return mode


def span(mode: str, sequence: Sequence) -> tuple[int, int]:
    """Under any mode but "exact": the first position that the next pass computes, and the one after its last."""
    block = sequence.block
    if mode == "none" or sequence.cached_block != block.start:
        return 0, block.visible
    # With shifted logits, the position before the block predicts the block's first token, while that is masked.
    start = max(block.start - (0 if sequence.policy.commits_first_position else sequence.grid.decoding.shift), 0)
    return start, block.visible if mode == "prefix" else block.stop


def segment(sequence: Sequence, copy: int, start: int, stop: int, keys: int, offsets: list[int]) -> Segment:
    """Positions of the sequence (`copy` 0), or of guidance's unconditional copy of it (1)."""
    tokens = sequence.tokens[start:stop]
    if copy:
        tokens = np.where(sequence.given[start:stop], sequence.mask_id, tokens)
    slots = sequence.tables[copy].slots[:keys] if sequence.tables else None
    return Segment(tokens, start, keys, offsets, slots, *sequence.grid.attention)


def logit_offsets(mode: str, sequence: Sequence, masked: list[int], start: int) -> list[int]:
    """The rows that get logits, counted from `start`: the masks', unless the policy reads those of whole blocks."""
    block, grid = sequence.block, sequence.grid
    first = block.sub_start - grid.decoding.shift - start
    if blocks := sequence.logits_blocks:
        sees_more = mode in ("none", "prefix") and not grid.decoding.block_causal
        more = (blocks - 1) * grid.sub_block_length if sees_more else 0
        offsets = list(range(first, first + min(block.sub_stop + more, grid.stop) - block.sub_start))
    else:
        offsets = [first + position for position in masked]
    offsets[0] = max(offsets[0], 0)  # with shifted logits, position 0 has no row before it, and reads its own
    return offsets


def step_row(mode: str, sequence: Sequence, starts: list[int], stop: int) -> Row:
    """The sequence's next step. `starts` holds the first position to compute of each copy."""
    block, masked = sequence.block, sequence.masked
    segments = [
        segment(sequence, copy, start, stop, block.visible, logit_offsets(mode, sequence, masked, start))
        for copy, start in enumerate(starts)
    ]
    width = block.sub_stop - block.sub_start
    return Row(segments, width, masked, sequence.draws(), sequence.sampler, sequence.device_rule)
