"""One request's state while it is decoded. It lives on the host, so requests join and leave a batch freely."""

from __future__ import annotations

import dataclasses
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch

from ..models.forward_batch import Segment
from ..ops.buffers import BAD_LOGITS, BAD_LOGITS_CAUSE
from ..sampling.policies.base import NO_POSITIONS, Choice
from ..sampling.policy_state import PolicyState
from ..sampling.sampler import Sampler
from ..sampling.scores import BlockScores
from .batch import Commit, GroupScores, ScoreRows
from .blocks import Block, BlockGrid
from .kv_pool import SlotTable
from .work import Work

if TYPE_CHECKING:
    from ..automata.bound import BoundConstraint

NO_DRAWS = np.empty(0)
PLAIN_STEP = Choice(NO_POSITIONS)  # stands for a choice that the kernels have made


class BadLogits(ValueError):
    pass


def commits_of(scores: BlockScores, picks: list[int]) -> list[Commit]:
    token, value = scores.token.item, scores.values.item
    return [(pick, token(pick), value(0, pick), value(3, pick)) for pick in picks]


@dataclass(eq=False, repr=False)
class Sequence:
    """Positions count from the prompt's start. `block` is where the first mask stands, and `done` that none is left."""

    index: int
    tokens: np.ndarray  # without padding; only the positions from `grid.start` to `grid.stop` are ever written
    grid: BlockGrid
    answer: slice  # without the surplus that fills a block-causal model's last block
    base_sampler: Sampler
    policy_state: PolicyState
    end_ids: frozenset[int]
    stop_at_eos: bool
    random: np.random.Generator | None
    constraint: BoundConstraint | None
    steps: int  # including those that committed nothing
    top_count: int  # how many of the likeliest tokens to note at each commit
    label: str  # for error messages

    def __post_init__(self) -> None:
        self.mask_id, self.policy = self.base_sampler.mask_id, self.policy_state.policy
        self.logits_blocks = self.policy.logits_blocks
        # The policy, if the kernels may apply it. A constraint changes the scores after the kernels have run.
        self.device_rule = self.policy.device_rule if self.constraint is None else None
        self.given = self.tokens != self.mask_id
        self.unmasked = int(np.count_nonzero(self.given[self.grid.start : self.grid.stop]))
        self.copies = 2 if self.base_sampler.cfg_scale else 1
        self.order = np.full(len(self.tokens), -1, np.int64)
        self.confidence, self.log_odds = np.zeros((2, len(self.tokens)), np.float32)  # at each position's commit
        self.commits = self.forwards = self.commits_before_pass = self.cached_tokens = 0
        self.work = Work()
        self.top_logprobs: dict[int, list[tuple[int, float]]] = {}  # by position
        self.constraint_seconds = 0.0  # of the host's time, since the scheduler last read them
        self.tables: list[SlotTable] = []  # one for each of `copies`, while it runs with a cache
        # The last step: where its sub-block starts, its choice, and a list and an index that give its scores.
        self.latest: tuple[int, Choice, ScoreRows | list[BlockScores], int] | None = None
        self.cached_block: int | None = None  # the start of the block that the last forward pass ran on
        self.uniform: np.ndarray | None = None
        self.masked: list[int] = []  # the sub-block's masks, counted from its start
        self.scored = self.masked  # the positions that a step scores
        self.held = False  # whether the sub-block stays open although it has no mask
        # What each further pass in this sub-block computes. It follows `tokens` and `masked`, which change in place.
        self.segments: list[Segment] | None = None
        self._enter(self.grid.start)
        self._move_on()

    def part(self, copy: int, start: int, stop: int) -> np.ndarray:
        """Of the tokens (`copy` 0), or of guidance's unconditional copy (1), in which the given ones are masked."""
        tokens = self.tokens[start:stop]
        return np.where(self.given[start:stop], self.mask_id, tokens) if copy else tokens

    def settled(self) -> np.ndarray:
        """The answer's prefix that can no longer change."""
        stop = self.block.sub_start if self.policy.may_remask and not self.done else self.first_mask
        return self.tokens[self.answer.start : min(stop, self.answer.stop)]

    @property
    def decoded_stop(self) -> int:
        """The end of the answer, or of the last sub-block that holds a part of it."""
        return (
            self.grid.block_at(self.answer.stop - 1).sub_stop if self.answer.stop < self.grid.stop else self.grid.stop
        )

    def draws(self) -> np.ndarray:
        """The uniform numbers that choose this step's tokens, one for each scored position. They are drawn once."""
        if self.random is None or not self.sampler.temperature:
            return NO_DRAWS
        if self.uniform is None:
            self.uniform = self.random.random(len(self.scored))
        return self.uniform

    def can_draft(self) -> bool:
        """A sub-block's first pass has no old scores to guess from, and its last mask leads to no state to score."""
        return self.latest is not None and self.latest[0] == self.block.sub_start and len(self.masked) > 1

    def close(self) -> None:
        """Drops the policy's state, which may hold logits on the device, while a client may keep the request."""
        del self.policy_state

    def advance(self, group: GroupScores, index: int) -> None:
        """Takes one step on the scores of the current state, which are those of the group's row `index`."""
        rows: ScoreRows | list[BlockScores] = group.scores
        if not group.all_sound:
            self._check(rows[index])
        if group.commits is not None and not self.block.leading:
            commits, choice, row = group.commits[index], PLAIN_STEP, index
        else:
            scores, choice = self._choose(group, index)
            commits, rows, row = commits_of(scores, choice.picks.tolist()), [scores], 0
        self._write(commits, group, index)
        first, masked = self.block.sub_start, self.masked
        for commit in commits:
            masked.remove(commit[0])
        self.unmasked += len(commits)
        if choice.remask.size:
            at = first + choice.remask
            self.tokens[at], self.order[at], self.confidence[at], self.log_odds[at] = self.mask_id, -1, 0, 0
            masked[:], self.unmasked = sorted(masked + choice.remask.tolist()), self.unmasked - len(at)
        self.latest, self.uniform = (first, choice, rows, row), None
        self.steps += choice.steps
        self.commits += 1
        self._move_on()

    def last_step(self) -> tuple[int, BlockScores, Choice]:
        """Where its sub-block starts, its scores and its choice."""
        assert self.latest is not None
        first, choice, rows, index = self.latest
        return first, rows[index], choice

    def _choose(self, group: GroupScores, index: int) -> tuple[BlockScores, Choice]:
        scores = group.scores[index]
        if self.constraint is not None:
            scores = self._constrained(scores, group, index)
        if self.block.leading:
            return scores, Choice(np.array(self.masked))
        return scores, self.ask(self.policy_state, scores, group.logits(index) if self.logits_blocks else None)

    def ask(self, state: PolicyState, scores: BlockScores, logits: torch.Tensor | None = None) -> Choice:
        """The policy's choice. Its `state` moves on."""
        start, stop = self.grid.start, self.grid.stop
        if not state.reads_answer:
            return state.step_on_counts(scores, stop - start, self.block.sub_start - start, self.unmasked, self.steps)
        tokens, given = self.tokens[start:stop], self.given[start:stop]
        return state.step(scores, tokens, self.block.sub_start - start, self.steps, given, self.random, logits)

    def _check(self, scores: BlockScores, offset: int = 0) -> None:
        if scores.token.min() == BAD_LOGITS:
            position = self.block.sub_start + offset - self.answer.start + scores.token.argmin()
            raise BadLogits(
                f"the model's logits for {self.label} at step {self.steps} (answer position {position}) "
                f"{BAD_LOGITS_CAUSE}"
            )

    def _write(self, commits: list[Commit], group: GroupScores, index: int) -> None:
        # One number at a time: a step commits a few, and a single indexing by an array would cost as much.
        first = self.block.sub_start
        for pick, chosen, confidence, log_odds in commits:
            at = first + pick
            self.tokens[at], self.order[at] = chosen, self.commits
            self.confidence[at], self.log_odds[at] = confidence, log_odds
        if self.top_count and commits:
            self._note_likeliest(group, index, [commit[0] for commit in commits])

    def _note_likeliest(self, group: GroupScores, index: int, picks: list[int]) -> None:
        logprobs = self.sampler.log_probabilities(group.logits_at(index, picks))
        logprobs[:, self.mask_id] = -np.inf  # it counts in the softmax, but is never the token
        values, ids = (each.tolist() for each in logprobs.topk(min(self.top_count, logprobs.shape[1])))
        for pick, *pairs in zip(picks, ids, values, strict=True):
            likeliest = [(token, value) for token, value in zip(*pairs, strict=True) if value > -np.inf]
            self.top_logprobs[self.block.sub_start + pick] = likeliest

    def _constrained(self, scores: BlockScores, group: GroupScores, index: int, offset: int = 0) -> BlockScores:
        """`scores` may be a part of the sub-block's, from `offset` on."""
        assert self.constraint is not None
        started, source, part = time.perf_counter(), group.source(index), slice(offset, offset + len(scores.token))
        uniform = np.zeros(len(source))
        if self.sampler.temperature:
            uniform[self.scored] = self.draws()
        answer, first = self.tokens[self.answer], self.block.sub_start + offset - self.answer.start
        backend, logits = self.policy_state.backend, group.logits(index)
        scores = self.constraint.apply(
            backend, answer, first, scores, logits, source[part], self.sampler, uniform[part]
        )
        self.constraint_seconds += time.perf_counter() - started
        self._check(scores, offset)
        return scores

    def _enter(self, position: int) -> None:
        self.block = block = self._block_at(position)
        self.segments = None
        self.masked = self.scored = (
            (self.tokens[block.sub_start : block.sub_stop] == self.mask_id).nonzero()[0].tolist()
        )

    def _block_at(self, position: int) -> Block:
        return self.grid.block_at(position)

    def _move_on(self) -> None:
        """Finds the first mask, and with it the block. Stops if an end token stands before it and is final."""
        start, stop, finished_block = self.block.sub_start, self.grid.stop, not (self.masked or self.held)
        if finished_block:
            self.first_mask = self._next_mask(self.block.sub_stop)
        else:
            self.first_mask = start + self.masked[0] if self.masked else start
        if self.stop_at_eos and self.first_mask > start and (finished_block or not self.policy_state.remasking):
            final = self.tokens[start : min(self.first_mask, self.answer.stop)].tolist()
            if not self.end_ids.isdisjoint(final):
                rest = self.tokens[start:stop]
                rest[rest == self.mask_id] = next(token for token in final if token in self.end_ids)
                self.first_mask, self.masked, finished_block = stop, [], True
        # A sub-block that holds nothing but surplus cannot change the answer.
        self.done = finished_block and self.first_mask >= self.answer.stop
        if finished_block and not self.done:
            self._enter(self.first_mask)
        self.sampler = self.base_sampler.at_step(self.steps)
        # Fast-dLLM v2 never draws a block's first token, and Nemotron does.
        if self.block.leading and self.sampler.temperature and not self.grid.decoding.token_causal:
            self.sampler = dataclasses.replace(self.sampler, temperature=0.0)

    def _next_mask(self, position: int) -> int:
        """The first at or after a position, or the end of what is decoded."""
        stop = self.grid.stop
        if position >= stop or self.tokens[position] == self.mask_id:
            return min(position, stop)
        masks = np.flatnonzero(self.tokens[position:stop] == self.mask_id)
        return position + int(masks[0]) if len(masks) else stop
