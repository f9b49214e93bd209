"""A request under the policy `edit`, whose steps also score the tokens that the sub-block already holds."""

from __future__ import annotations

import numpy as np

from ..ops.buffers import NOT_MASKED
from ..sampling.policies.base import Choice
from ..sampling.policies.edit import Edit
from ..sampling.scores import BlockScores
from .batch import GroupScores
from .sequence import Sequence, commits_of


class EditingSequence(Sequence):
    policy: Edit

    def can_draft(self) -> bool:
        # A draft counts on a step drawing one number for each mask, and these steps draw more.
        return not self.sampler.temperature and super().can_draft()

    def advance(self, group: GroupScores, index: int) -> None:
        if self.block.leading:
            return super().advance(group, index)
        first, scores, is_post_step = self.block.sub_start, group.scores[index], not self.masked
        self._check(scores)
        tokens = self.tokens[first : self.block.sub_stop]
        is_mask = tokens == self.mask_id
        if self.constraint is not None:
            # The masks are filled to suit the tokens as they stand. Each edit must then suit the result.
            masks = self._constrained(scores._replace(token=np.where(is_mask, scores.token, NOT_MASKED)), group, index)
            scores = BlockScores(np.where(is_mask, masks.token, scores.token), masks.values)
        fills, edits = self.policy.fills(scores, is_mask), self.policy.edits(scores, tokens, is_mask)
        self._write(commits_of(scores, fills), group, index)
        if self.constraint is not None:
            edits = [pick for pick in edits if self._try_edit(first + pick, scores.token[pick])]
        self._write(commits_of(scores, edits), group, index)

        self.masked[:], self.unmasked = [each for each in self.masked if each not in fills], self.unmasked + len(fills)
        self.post_steps += is_post_step
        self.held = bool(fills or edits) and not self.masked and self.post_steps < self.policy.max_post_steps
        self.latest, self.uniform = (first, Choice(np.array(fills + edits, np.int64)), [scores], 0), None
        self.steps, self.commits = self.steps + 1, self.commits + bool(fills or edits)
        self._move_on()

    def _try_edit(self, position: int, token: int) -> bool:
        """Puts the token there, unless no answer could then match the constraint."""
        assert self.constraint is not None
        old, self.tokens[position] = self.tokens[position], token
        answer, start = self.tokens[self.answer], self.answer.start
        block = self.block.sub_start - start, min(self.block.sub_stop - start, len(answer))
        if self.constraint.can_finish(self.policy_state.backend, answer, answer == self.mask_id, *block):
            return True
        self.tokens[position] = old
        return False

    def _enter(self, position: int) -> None:
        super()._enter(position)
        self.post_steps, self.policy_state.remasking = 0, True  # no end token is final until its sub-block is
        if not self.block.leading:
            self.scored = np.flatnonzero(~self.given[self.block.sub_start : self.block.sub_stop]).tolist()
