"""A request that decodes nothing: one pass gives the log-probabilities of the tokens under some masks."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from ..ops.buffers import BAD_LOGITS, BAD_LOGITS_CAUSE
from .batch import GroupScores
from .blocks import Block
from .sequence import PLAIN_STEP, BadLogits, Sequence


@dataclass(eq=False, repr=False)
class ScoringSequence(Sequence):
    """All masks lie in the block that the tokens end with.

    Afterwards each holds its likeliest token and that one's confidence, but the log-probability of the true token.
    """

    truth: np.ndarray  # the tokens without the masks

    def __post_init__(self) -> None:
        super().__post_init__()
        # Guidance's copy hides the context, and not the continuation's other tokens.
        self.given[self.grid.start :] = False

    def advance(self, group: GroupScores, index: int) -> None:
        scores, at = group.scores[index], self.block.sub_start + np.array(self.masked)
        if scores.token.min() == BAD_LOGITS:
            position = self.block.sub_start - self.grid.start + scores.token.argmin()
            raise BadLogits(f"the model's logits at token {position} of a continuation {BAD_LOGITS_CAUSE}")
        logprobs = group.logits_at(index, self.masked).float().log_softmax(-1)
        own = logprobs.gather(1, torch.from_numpy(self.truth[at, None]).to(logprobs.device))[:, 0].double().cpu()
        self.log_odds[at] = (own - (-own.expm1()).log()).numpy()
        self.tokens[at], self.confidence[at], self.order[at] = (
            scores.token[self.masked],
            scores.confidence[self.masked],
            0,
        )
        self.latest, self.steps, self.done = (self.block.sub_start, PLAIN_STEP, [scores], 0), 1, True
        self.first_mask = self.grid.stop

    def _block_at(self, position: int) -> Block:
        return self.grid.whole_block_at(position)
