"""What `score` reports for each position."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ..ops.rules import ranked


@dataclass(frozen=True, eq=False)
class Scores:
    """One entry per position in each field. `token` is int64, the others are float32.

    `log_odds` is log(confidence / (1 - confidence)). Rank on it: it orders positions as `confidence` does, but
    is computed from the mass outside the token, so it still tells them apart where `confidence` rounds to 1.

    A policy also sees positions that are not masked. There `token` is -1, `entropy` is +inf and the rest is -inf.
    """

    token: torch.Tensor
    confidence: torch.Tensor
    margin: torch.Tensor
    entropy: torch.Tensor
    log_odds: torch.Tensor

    # These two are no fields, so that code may take every field for a tensor. A policy gets those in its `needs`.
    logits = None  # type: torch.Tensor | None
    kl = None  # type: torch.Tensor | None

    @property
    def masked(self) -> torch.Tensor:
        return self.token >= 0


@dataclass(frozen=True, eq=False)
class _ScoresWithNeeds(Scores):
    logits: torch.Tensor | None = None  # [block, V], on the model's device
    kl: torch.Tensor | None = None  # KL(the previous pass's distribution || this one's); +inf on a block's first pass


class BlockScores(NamedTuple):
    """The scores of one row's block, on the host."""

    token: np.ndarray  # [B]
    values: np.ndarray  # [4, B]: confidence, margin, entropy, log-odds
    logits: torch.Tensor | None = None  # [B, V], on the model's device, if the policy needs them
    kl: np.ndarray | None = None  # [B], if the policy needs it

    @property
    def confidence(self) -> np.ndarray:
        return self.values[0]

    @property
    def margin(self) -> np.ndarray:
        return self.values[1]

    @property
    def entropy(self) -> np.ndarray:
        return self.values[2]

    @property
    def log_odds(self) -> np.ndarray:
        return self.values[3]

    def as_tensors(self) -> Scores:
        """What a user's policy sees. These are copies, so it may edit or keep them."""
        token = torch.from_numpy(self.token.copy())
        confidence, margin, entropy, log_odds = torch.from_numpy(self.values.copy())
        if self.logits is None and self.kl is None:
            return Scores(token, confidence, margin, entropy, log_odds)
        kl = None if self.kl is None else torch.from_numpy(self.kl)
        return _ScoresWithNeeds(token, confidence, margin, entropy, log_odds, self.logits, kl)

    def masked(self) -> np.ndarray:
        return np.flatnonzero(self.token >= 0)

    def ranked(self, among: np.ndarray) -> np.ndarray:
        """Sorts the ascending positions `among` by falling confidence, the leftmost first among equals."""
        return ranked(self.values, among)
