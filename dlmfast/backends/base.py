"""What every back end implements."""

from __future__ import annotations

from types import ModuleType
from typing import Protocol

import torch

from ..policies.base import BasePolicy
from ..policies.dico import Dico
from ..policies.rules import Rule
from ..scoring.buffers import SamplerInput, SamplerOutput
from .token_classes import TokenClasses


class Backend(Protocol):
    name: str

    def decide(self, inputs: SamplerInput, rule: Rule | None = None) -> SamplerOutput:
        """Scores the inputs. With a rule it also picks positions, and writes their tokens to `inputs.tokens`."""

    def truncate(self, logits: torch.Tensor, filters: torch.Tensor) -> None:
        """Sets to -inf, in place, what top-p and top-k drop from fp32 [M, V]. A NaN stays, for `decide` to report.

        `filters` is float64 [M, 3]: each row's scale, top-p and top-k, as `filter_row` gives them.
        Top-p weighs the whole of softmax(scale * logits), and keeps the token that crosses p. Ties with the k-th stay.
        """

    def kl(self, p: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
        """KL(softmax(p) || softmax(q)) in nats, as fp32 [n], from contiguous logits [n, V] of one dtype.

        It is +inf where q rules out a token that p allows, and NaN for a row with NaN or +inf, or with only -inf.
        """

    def score_classes(
        self, logits: torch.Tensor, rows: torch.Tensor, classes: TokenClasses, scale: float
    ) -> torch.Tensor:
        """Reads the `rows` of logits [M, V] once, for a constraint. `ClassScores.read` unpacks the result."""

    def paths(self) -> ModuleType:
        """The back end's implementation of the functions in paths_reference.py. They run on the host."""

    def dico(self, params: Dico) -> BasePolicy:
        """The back end's implementation of DiCo."""
