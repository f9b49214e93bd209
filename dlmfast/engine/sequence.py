"""One request's state while it is decoded. It lives on the host, so requests join and leave a batch freely."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ..backends.policy_state import PolicyState
from ..policies.base import Choice
from ..policies.rules import Rule
from ..scoring.scores import BAD_LOGITS, BAD_LOGITS_CAUSE, BlockScores
from .blocks import BlockGrid
from .sampler import Sampler


@dataclass
class Work:
    """What the forward passes computed for one request, summed over them. Drafts count; padding does not."""

    tokens: int = 0  # through each layer but the last, and through the last one's keys and values
    pairs: int = 0  # query-key pairs in each layer but the last
    last_tokens: int = 0  # through the rest of the last layer
    last_pairs: int = 0
    head_tokens: int = 0

    def add(self, tokens: int, keys: int, last_tokens: int, head_tokens: int, pairs: int | None = None) -> None:
        """`pairs` is for a pass in which not all tokens attend to all `keys`."""
        self.tokens += tokens
        self.pairs += tokens * keys if pairs is None else pairs
        self.last_tokens += last_tokens
        self.last_pairs += last_tokens * keys
        self.head_tokens += head_tokens


class SequenceOutput(NamedTuple):
    """One sequence's share of a forward pass. Positions count from the start of its sub-block."""

    scores: BlockScores
    picked: np.ndarray | None  # bool, if the kernels have applied the policy
    logits: torch.Tensor | None  # on the device, if the policy or a constraint reads them
    source: np.ndarray  # each masked position's row of `logits`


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
    constrain: Callable[..., BlockScores] | None
    steps: int  # including those that committed nothing

    def __post_init__(self) -> None:
        self.mask_id, self.policy = self.base_sampler.mask_id, self.policy_state.policy
        self.given = self.tokens != self.mask_id
        self.order = np.full(len(self.tokens), -1, np.int64)
        self.values = np.zeros((4, len(self.tokens)), np.float32)  # each position's scores at its commit
        self.commits = self.forwards = self.commits_before_pass = 0
        self.work = Work()
        self.latest: tuple[int, BlockScores, Choice] | None = None  # the last step, and where its sub-block starts
        self.cached_block: int | None = None  # the start of the block that the last forward pass ran on
        self.block = self.grid.block_at(self.grid.start)
        self.uniform: np.ndarray | None = None
        self._move_on()

    @property
    def sampler(self) -> Sampler:
        sampler = self.base_sampler.at_step(self.steps)
        return dataclasses.replace(sampler, temperature=0.0) if self.block.leading else sampler

    @property
    def device_rule(self) -> Rule | None:
        """The policy, if the kernels may apply it. A constraint changes the scores after the kernels have run."""
        return self.policy.device_rule if self.constrain is None else None

    def settled(self) -> np.ndarray:
        """The answer's prefix that can no longer change."""
        stop = self.block.sub_start if self.policy.may_remask and not self.done else self.first_mask
        return self.tokens[self.answer.start : min(stop, self.answer.stop)]

    def draws(self) -> np.ndarray:
        """The uniform numbers that choose this step's tokens, one for each mask. They are drawn once."""
        if self.uniform is None:
            count = len(self.masked) if self.sampler.temperature else 0
            self.uniform = np.empty(0) if self.random is None else self.random.random(count)
        return self.uniform

    def fork(self) -> Sequence:
        """An independent copy, which goes on as this one would."""
        twin = copy.copy(self)
        twin.tokens, twin.order, twin.values = self.tokens.copy(), self.order.copy(), self.values.copy()
        twin.policy_state, twin.random = self.policy_state.copy(), copy.deepcopy(self.random)
        twin.work = dataclasses.replace(self.work)
        return twin

    def close(self) -> None:
        """Drops the policy's state, which may hold logits on the device, while a client may keep the request."""
        del self.policy_state

    def count_pass(self) -> None:
        self.forwards += 1
        self.commits_before_pass, self.cached_block = self.commits, self.block.start

    def advance(self, output: SequenceOutput) -> None:
        """Takes one step on the scores of the current state."""
        scores = self._checked(output.scores)
        if self.constrain is not None:
            scores = self._checked(self._constrained(self.constrain, output))
        choice, first = self.choose(scores, output.picked, output.logits), self.block.sub_start
        at = first + choice.picks
        self.tokens[at], self.order[at] = scores.token[choice.picks], self.commits
        self.values[:, at] = scores.values[:, choice.picks]
        if len(choice.remask):
            at = first + choice.remask
            self.tokens[at], self.order[at], self.values[:, at] = self.mask_id, -1, 0
        self.latest = first, scores, choice
        self.steps += choice.steps
        self.commits += 1
        self._move_on()

    def _checked(self, scores: BlockScores) -> BlockScores:
        if scores.token.min() == BAD_LOGITS:
            position = self.block.sub_start - self.answer.start + scores.token.argmin()
            raise ValueError(
                f"the model's logits for row {self.index} at step {self.steps} (answer position {position}) "
                f"{BAD_LOGITS_CAUSE}"
            )
        return scores

    def _constrained(self, constrain: Callable[..., BlockScores], output: SequenceOutput) -> BlockScores:
        sampler, uniform = self.sampler, None
        if sampler.temperature:
            uniform = np.zeros(len(output.source))
            uniform[self.masked] = self.draws()
        return constrain(
            self.tokens[self.answer],
            self.block.sub_start - self.answer.start,
            output.scores,
            output.logits,
            output.source,
            temperature=sampler.temperature,
            top_p=sampler.top_p,
            top_k=sampler.top_k,
            uniform=uniform,
        )

    def choose(
        self, scores: BlockScores, picked: np.ndarray | None = None, logits: torch.Tensor | None = None
    ) -> Choice:
        """Asks the policy, whose state moves on, unless the kernels have `picked` for it."""
        if self.block.leading:
            return Choice(self.masked)
        if picked is not None:
            return Choice(np.flatnonzero(picked))
        decoded = slice(self.grid.start, self.grid.stop)
        return self.policy_state.step(
            scores,
            self.tokens[decoded],
            self.block.sub_start - self.grid.start,
            self.steps,
            given=self.given[decoded],
            random=self.random,
            logits=logits if self.policy.logits_blocks else None,
        )

    def _move_on(self) -> None:
        """Finds the first mask, and with it the block. Stops if an end token stands before it and is final."""
        start = self.block.sub_start
        rest = self.tokens[start : self.grid.stop]
        masks = np.flatnonzero(rest == self.mask_id)
        self.first_mask = start + (int(masks[0]) if len(masks) else len(rest))
        finished_block = self.first_mask >= self.block.sub_stop
        if self.stop_at_eos and (finished_block or not self.policy_state.remasking):
            final = self.tokens[start : min(self.first_mask, self.answer.stop)].tolist()
            if not self.end_ids.isdisjoint(final):
                rest[masks] = next(token for token in final if token in self.end_ids)
                self.first_mask, finished_block = self.grid.stop, True
        # A sub-block that holds nothing but surplus cannot change the answer.
        self.done = finished_block and self.first_mask >= self.answer.stop
        if finished_block and not self.done:
            self.block = self.grid.block_at(self.first_mask)
        # The sub-block's masked positions, counted from its start.
        self.masked = np.flatnonzero(self.tokens[self.block.sub_start : self.block.sub_stop] == self.mask_id)
        self.uniform = None
