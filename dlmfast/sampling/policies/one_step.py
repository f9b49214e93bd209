"""The one-step policies. Each is a rule that the kernels can apply."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...ops.rules import Rule, select
from ...utils.checks import integer, real
from .base import BasePolicy, Choice, RowState

if TYPE_CHECKING:
    from ..scores import BlockScores


class OneStep(Rule, BasePolicy):
    @property
    def device_rule(self) -> Rule:
        return self

    def select(self, scores: BlockScores, state: RowState) -> Choice:
        return Choice(select(self, scores.values, scores.masked()))


def topk(k: int = 1) -> OneStep:
    return OneStep("topk", float(integer("k", k, least=1)))


def threshold(threshold: float = 0.9) -> OneStep:
    return OneStep("threshold", real("threshold", threshold, most=1))


def factor(factor: float = 1.0) -> OneStep:
    return OneStep("factor", real("factor", factor, ends="(]"))


def entropy_bound(gamma: float = 0.1) -> OneStep:
    return OneStep("entropy_bound", real("gamma", gamma))


def margin(margin: float = 3.0, sure: float = 0.98) -> OneStep:
    return OneStep("margin", real("margin", margin), real("sure", sure, most=1))
