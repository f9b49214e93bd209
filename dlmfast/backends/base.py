"""What every back end implements."""

from __future__ import annotations

from typing import Protocol

import torch

from ..policies.base import Selector
from ..policies.dico import Dico
from ..policies.rules import Rule
from ..scoring.buffers import SamplerInput, SamplerOutput


class Backend(Protocol):
    name: str

    def decide(self, job: SamplerInput, rule: Rule | None = None) -> SamplerOutput:
        """Scores the job. With a rule it also picks positions, and writes their tokens to `job.tokens`."""

    def truncate(self, logits: torch.Tensor, scale: float, top_p: float | None, top_k: int | None) -> None:
        """Sets to -inf, in place, what top-p and top-k drop from fp32 [M, V]. A NaN stays, for `decide` to report.

        Top-p weighs the whole of softmax(scale * logits), and keeps the token that crosses p. Ties with the k-th stay.
        """

    def dico(self, params: Dico) -> Selector:
        """A fresh state machine for one row."""
