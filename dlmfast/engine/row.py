"""One sequence while it is decoded. It lives on the host, so rows join and leave a batch freely."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..policies.base import Choice, RowState, Selector
from ..scoring.scores import BAD_LOGITS, BAD_LOGITS_CAUSE, BlockScores


@dataclass
class Work:
    """What the forward passes computed for one row, summed over them. Padding is not counted."""

    tokens: int = 0  # through each layer but the last, and through the last one's keys and values
    pairs: int = 0  # query-key pairs in each layer but the last
    last_tokens: int = 0  # through the rest of the last layer
    last_pairs: int = 0
    head_tokens: int = 0

    def add(self, tokens: int, keys: int, last_tokens: int, head_tokens: int) -> None:
        self.tokens += tokens
        self.pairs += tokens * keys
        self.last_tokens += last_tokens
        self.last_pairs += last_tokens * keys
        self.head_tokens += head_tokens


class Row:
    """`tokens` has no padding. The answer is `tokens[start:stop]`; nothing outside it is ever written."""

    def __init__(
        self,
        index: int,
        tokens: np.ndarray,
        answer: tuple[int, int],
        block_length: int,
        mask_id: int,
        end_ids: Sequence[int] = (),
    ) -> None:
        self.index, self.tokens, (self.start, self.stop) = index, tokens, answer
        self.block_length, self.mask_id, self.end_ids = block_length, mask_id, frozenset(end_ids)
        self.given = tokens != mask_id
        self.order = np.full(len(tokens), -1, np.int64)
        self.confidence = np.zeros(len(tokens), np.float32)
        self.steps = self.forwards = 0
        self.work = Work()
        self.selector: Selector | None = None  # None: the back end applies a rule
        self.random: np.random.Generator | None = None
        self.latest: tuple[int, BlockScores, Choice]  # the last step: its block's start, scores and choice
        self.memory: dict[str, Any] = {}
        self.block_start = self.block_stop = self._settled = self.start
        self.done, self.opens_block = False, True
        self._move_on()

    def masked(self) -> np.ndarray:
        """The block's masked positions, counted from its start."""
        return np.flatnonzero(self.tokens[self.block_start : self.block_stop] == self.mask_id)

    def commit(self, token: np.ndarray, values: np.ndarray, picked: np.ndarray) -> None:
        """Takes one forward pass's decision. The arrays may be longer than the block."""
        length = self.block_stop - self.block_start
        block = BlockScores(token[:length], values[:, :length])
        if block.token.min() == BAD_LOGITS:
            position = self.block_start - self.start + block.token.argmin()
            raise ValueError(
                f"the model's logits for row {self.index} at step {self.steps} (answer position {position}) "
                f"{BAD_LOGITS_CAUSE}"
            )
        if self.selector is None:
            choice = Choice(np.flatnonzero(picked[:length]))
        else:
            choice = self.selector.advance(block, self._state())
        self.latest, picks = (self.block_start, block, choice), choice.picks
        at = self.block_start + picks
        self.tokens[at], self.confidence[at], self.order[at] = (
            block.token[picks],
            block.confidence[picks],
            self.forwards,
        )
        self.steps += choice.steps
        self.forwards += 1
        self._move_on()

    def _state(self) -> RowState:
        unmasked = np.count_nonzero(self.tokens[self.start : self.stop] != self.mask_id)
        return RowState(self.stop - self.start, self.block_start - self.start, int(unmasked), self.steps, self.memory)

    def _move_on(self) -> None:
        """Finds the first mask, and with it the block; stops if an end token now stands before it."""
        rest = self.tokens[self._settled : self.stop]
        masks = np.flatnonzero(rest == self.mask_id)
        settled = rest[: masks[0]] if len(masks) else rest
        end = next((token for token in settled.tolist() if token in self.end_ids), None)
        if end is not None:
            rest[masks] = end
        self.done = end is not None or not len(masks)
        self._settled += len(settled)
        self.opens_block = self._settled >= self.block_stop
        if self.opens_block and not self.done:
            self.block_start = self._settled - (self._settled - self.start) % self.block_length
            self.block_stop = min(self.block_start + self.block_length, self.stop)
