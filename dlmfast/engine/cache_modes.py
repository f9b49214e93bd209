"""The cache modes: which of a sequence's positions a step computes, and which of them get logits.

none    Every pass computes all that the block can see.
prefix  A block's first pass computes everything. Its later passes take all that precedes the block as it was then.
dual    A prefix cache that also takes all that follows the block as it was in the block's first pass.
exact   For block-causal models. A block's first pass also computes the finished block before it, for the last time.

`suffix_window` ends "everything" soon after the block, and `refresh_every` starts most first passes one block back.
"""

from __future__ import annotations

from ..models.families import Decoding
from ..models.forward_batch import Segment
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
    block, previous, shift = sequence.block, sequence.cached_block, sequence.grid.decoding.shift
    if mode == "none" or previous is None:
        return 0, block.visible
    if previous != block.start:
        # The previous block's later passes rewrite the position before it, unless a draft has stood in for them.
        # Computing it again leaves only keys that first passes stored, so lookahead changes no token.
        return 0 if sequence.grid.refreshes(block) else max(previous - shift, 0), block.visible
    # With shifted logits, the position before the block predicts the block's first token, while that is masked.
    start = max(block.start - (0 if sequence.policy.commits_first_position else shift), 0)
    return start, block.visible if mode == "prefix" else block.stop


def chunk(sequence: Sequence, copy: int, start: int, stop: int) -> Segment:
    """Whole blocks of a block-causal prompt, of the sequence (`copy` 0) or of guidance's unconditional copy (1)."""
    slots = sequence.tables[copy].slots[:stop]
    return Segment(sequence.part(copy, start, stop), start, stop, [], slots, *sequence.grid.attention)


def step_segments(mode: str, sequence: Sequence, starts: list[int], stop: int) -> list[Segment]:
    """The sequence's next step. `starts` holds the first position to compute of each copy."""
    block, grid = sequence.block, sequence.grid
    # The masks get logits, unless the policy reads those of whole blocks.
    wanted: list[int] | range = sequence.scored
    if blocks := sequence.logits_blocks:
        sees_more = mode in ("none", "prefix") and not grid.decoding.block_causal
        more = (blocks - 1) * grid.sub_block_length if sees_more else 0
        present = block.visible - 1 if block.gap else grid.stop
        wanted = range(min(block.sub_stop + more, present) - block.sub_start)
    segments, first = [], block.sub_start - (block.leading or grid.decoding.shift)
    gap = block.gap if stop == block.visible else 0
    open_block = block.visible - block.start if grid.decoding.token_causal and not block.leading else 0
    for copy, start in enumerate(starts):
        slots = sequence.tables[copy].slots[: block.visible] if sequence.tables else None
        tokens = sequence.part(copy, start, stop)
        segments.append(
            Segment(tokens, start, block.visible, wanted, slots, *grid.attention, first - start, gap, open_block)
        )
    return segments
