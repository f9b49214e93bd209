"""What `score` reports for each position."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

# What stands in place of a token. Mirrored in csrc/score.h.
NOT_MASKED = -1
BAD_LOGITS = -2
BAD_LOGITS_CAUSE = "hold NaN or +inf, or are -inf for every token that may be committed"

# Confidence, margin, entropy and log-odds of a position that is not masked: it fails every test and ranks last.
BLANK = (-math.inf, -math.inf, math.inf, -math.inf)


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

    @property
    def masked(self) -> torch.Tensor:
        return self.token >= 0


class BlockScores(NamedTuple):
    """The scores of one row's block, on the host."""

    token: np.ndarray  # [B]
    values: np.ndarray  # [4, B]: confidence, margin, entropy, log-odds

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

    def masked(self) -> np.ndarray:
        return np.flatnonzero(self.token >= 0)

    def ranked(self, among: np.ndarray) -> np.ndarray:
        """These ascending positions by falling confidence, the leftmost first among equals."""
        return among[np.argsort(-self.log_odds[among], kind="stable")]
