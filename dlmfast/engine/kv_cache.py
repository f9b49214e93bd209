"""The cache modes: which positions a forward pass computes, and where their keys and values go."""

from __future__ import annotations

from ..models.families import Decoding
from ..models.forward_batch import PADDING_SLOT
from .sequence import Sequence


class KVCache:
    """Gives each sequence a run of consecutive slots. A slot is one token's place in the cache's tensor."""

    stores = True
    computes_later_blocks = False

    def __init__(self) -> None:
        self.runs: dict[Sequence, range] = {}

    def span(self, sequence: Sequence) -> tuple[int, int]:
        """The first position that the next pass computes, and the one after its last."""
        raise NotImplementedError

    def first_slot(self, sequence: Sequence) -> int:
        """The slot of position 0. Under guidance, the unconditional copy's slots follow the sequence's own."""
        if sequence not in self.runs:
            size, start = len(sequence.tokens) * (2 if sequence.sampler.cfg_scale else 1), PADDING_SLOT + 1
            for run in sorted(self.runs.values(), key=lambda run: run.start):
                if start + size <= run.start:
                    break
                start = run.stop
            self.runs[sequence] = range(start, start + size)
        return self.runs[sequence].start

    def first_unused_slot(self) -> int:
        return max((run.stop for run in self.runs.values()), default=0)

    def free(self, sequence: Sequence) -> None:
        self.runs.pop(sequence, None)


class NoCache(KVCache):
    stores = False
    computes_later_blocks = True

    def span(self, sequence: Sequence) -> tuple[int, int]:
        return 0, sequence.block.visible


class PrefixCache(KVCache):
    """A block's first pass computes everything. Its later passes take all that precedes the block as it was then."""

    computes_later_blocks = True

    def span(self, sequence: Sequence) -> tuple[int, int]:
        block = sequence.block
        if sequence.cached_block != block.start:
            return 0, block.visible
        # With shifted logits, the position before the block predicts the block's first token, while that is masked.
        start = max(block.start - (0 if sequence.policy.commits_first_position else sequence.grid.decoding.shift), 0)
        return start, block.visible if self.computes_later_blocks else block.stop


class DualCache(PrefixCache):
    """A prefix cache that also takes all that follows the block as it was in the block's first pass."""

    computes_later_blocks = False


class ExactCache(KVCache):
    """For block-causal models. A block's first pass also computes the finished block before it, for the last time."""

    def span(self, sequence: Sequence) -> tuple[int, int]:
        return sequence.cached_block or 0, sequence.block.visible


def make_cache(mode: str | None, decoding: Decoding) -> KVCache:
    if (mode or decoding.cache or "none") == "none":
        return NoCache()
    if decoding.block_causal:
        # Nothing after a block is visible to it, so the prefix and dual caches would both be this one.
        return ExactCache()
    if mode == "exact":
        raise ValueError("cache='exact' needs a block-causal model; this one attends both ways: use prefix or dual")
    return PrefixCache() if mode == "prefix" else DualCache()
