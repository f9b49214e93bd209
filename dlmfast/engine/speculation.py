"""A request under the policy `speculate`: a token-causal model checks its own drafts, in rounds of two passes.

The first opens a block with the newest token and masks, and drafts every mask. The second runs that block causally,
so each row predicts the next token. Those predictions are the answer, for as long as the drafts before them were right.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from ..sampling.scores import BlockScores
from .batch import GroupScores
from .blocks import Block
from .sequence import NO_DRAWS, PLAIN_STEP, Sequence, commits_of

NO_DRAFTS = np.empty(0, np.int64)


class SpeculativeSequence(Sequence):
    """`tokens` holds only what has been checked. It ends in masks past the answer, so that every block is whole."""

    def __post_init__(self) -> None:
        self.drafts = NO_DRAFTS  # for the positions from `first_mask` on
        # A number for each position, so that a seed's answer does not depend on the drafts or on the block's length.
        count = len(self.tokens) + 1 - self.grid.start
        self.numbers = self.random.random(count) if self.random and self.base_sampler.temperature else NO_DRAWS
        super().__post_init__()

    def part(self, copy: int, start: int, stop: int) -> np.ndarray:
        tokens = super().part(copy, start, stop)
        if len(self.drafts) and stop > self.first_mask:
            return np.concatenate([tokens[: self.first_mask - start], self.drafts])
        return tokens

    def draws(self) -> np.ndarray:
        first = self.first_mask - self.grid.start
        return self.numbers[first : first + len(self.scored)] if self.sampler.temperature else NO_DRAWS

    def can_draft(self) -> bool:
        return False

    def advance(self, group: GroupScores, index: int) -> None:
        scores = group.scores[index]
        self.latest, self.steps = (self.first_mask, PLAIN_STEP, [scores], 0), self.steps + 1
        if self.block.leading:
            self._accept(scores, group, index)
        else:
            self._check(scores)
            self.drafts = scores.token.copy()
        self._move_on()

    def _accept(self, scores: BlockScores, group: GroupScores, index: int) -> None:
        first, drafts, self.drafts = self.first_mask, self.drafts, NO_DRAFTS
        for offset in range(min(len(scores.token), self.grid.stop - first)):
            own = BlockScores(scores.token[offset : offset + 1], scores.values[:, offset : offset + 1])
            self._check(own, offset)
            if self.constraint is not None:
                own = self._constrained(own, group, index, offset)
            ((_, token, confidence, log_odds),) = commits_of(own, [0])
            self._write([(offset, token, confidence, log_odds)], group, index)
            if self.stop_at_eos and token in self.end_ids:
                self.tokens[first + offset : self.grid.stop] = token
                break
            if offset < len(drafts) and token != drafts[offset]:
                break
        self.commits += 1
        for table in self.tables:
            table.computed = first + offset  # the newest token has not been through the model yet

    def _block_at(self, position: int) -> Block:
        size, drafted = self.grid.block_length, len(self.drafts)
        if drafted or position == self.grid.start or size == 1:
            stop = position + drafted + 1
            return Block(position, stop, position, stop, stop - 1, leading=True, context=position - 1)
        stop = position - 1 + size
        return Block(position - 1, stop, position, stop, stop, leading=False, context=position - 1)

    def _move_on(self) -> None:
        self.first_mask = self._next_mask(self.block.sub_start)
        self.done = self.first_mask >= self.grid.stop
        if not self.done:
            self._enter(self.first_mask)
            self.masked[:] = range(self.block.sub_stop - self.block.sub_start)
        if self.forwards:
            self.cached_block = self.block.start  # `_accept` tells the tables which keys are final
        self.sampler = self.base_sampler
        if not self.block.leading and self.sampler.temperature:
            self.sampler = dataclasses.replace(self.sampler, temperature=0.0)
