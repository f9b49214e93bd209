"""From several traces to one answer: self-consistency, and DeepConf (arXiv 2508.15260) adapted to diffusion."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..sampling import policies
from ..utils.checks import integer, one_of, real
from ..utils.limits import MAX_TRACES

STRATEGIES: dict[str, dict[str, Any]] = {
    "single": {},
    "self_consistency": {"traces": 8},
    "deepconf": {"traces": 8, "score": "lowest", "keep": 0.9, "window": 32, "warmup": 0},
}


@dataclass(frozen=True)
class Vote:
    scores: list[float]  # each trace's weight
    voted: list[bool]
    tally: list[tuple[list[int], float]]  # for each answer its voters and their weight; the winner first


@dataclass(frozen=True)
class Strategy:
    name: str = "single"
    traces: int = 1
    score: str | None = None  # None: every vote weighs 1
    keep: float = 1.0
    window: int = 32
    warmup: int = 0  # traces that run in full and set the bar for an early stop; 0: all run in full

    @property
    def parameters(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in STRATEGIES[self.name]}

    def groups(self, confidence: np.ndarray) -> np.ndarray:
        """The mean of each window of a trace's confidences. A shorter trace is one group."""
        width = min(self.window, len(confidence))
        sums = np.concatenate([[0], np.cumsum(confidence, dtype=np.float64)])
        return (sums[width:] - sums[:-width]) / width

    def weight(self, confidence: np.ndarray) -> float:
        if self.score is None:
            return 1.0
        groups = self.groups(confidence)
        if self.score == "bottom":
            return float(np.sort(groups)[: max(len(groups) // 10, 1)].mean())
        return float({"mean": confidence.mean(dtype=np.float64), "tail": groups[-1]}.get(self.score, groups.min()))

    def bar(self, weights: Sequence[float]) -> float:
        """The weight that the best `keep` of these traces reach."""
        return float(np.percentile(weights, 100 * (1 - self.keep)))

    def falls_under(self, confidence: np.ndarray, bar: float) -> bool:
        return len(confidence) >= self.window and bool(self.groups(confidence).min() < bar)

    def vote(
        self, answers: Sequence[str | None], confidences: Sequence[np.ndarray], same: Callable[[str, str], bool]
    ) -> Vote:
        weights = [self.weight(confidence) for confidence in confidences]
        answered = [weight for weight, answer in zip(weights, answers, strict=True) if answer is not None]
        basis = weights[: self.warmup] or answered
        bar = self.bar(basis) if self.score is not None and basis else 0.0
        voted = [answer is not None and weight >= bar for weight, answer in zip(weights, answers, strict=True)]
        voters: dict[str, list[int]] = {}
        for trace, answer in enumerate(answers):
            if answer is not None and voted[trace]:
                known = answer if answer in voters else next((each for each in voters if same(each, answer)), answer)
                voters.setdefault(known, []).append(trace)
        tally = [(traces, sum(weights[trace] for trace in traces)) for traces in voters.values()]
        # The sort is stable, so a tie goes to the answer seen first.
        return Vote(weights, voted, sorted(tally, key=lambda entry: -entry[1]))


def read_strategy(text: str) -> Strategy:
    """From "name" or "name:key=value,key=value"."""
    if not isinstance(text, str):
        raise ValueError(f"strategy must be text, such as 'self_consistency:traces=8', not {text!r}")
    try:
        name, given = policies.split(text)
    except ValueError as error:
        raise ValueError(str(error).replace("policy", "strategy", 1)) from None
    one_of("strategy", name, STRATEGIES)
    if given and not STRATEGIES[name]:
        raise ValueError(f"the strategy {name} has no parameters")
    for key in given:
        one_of(f"{name} parameter", key, STRATEGIES[name])
    strategy = Strategy(name, **STRATEGIES[name] | given)
    integer("traces", strategy.traces, least=1, most=MAX_TRACES)
    integer("window", strategy.window, least=1)
    integer("warmup", strategy.warmup, most=strategy.traces - 1)
    real("keep", strategy.keep, most=1, ends="(]")
    if strategy.score is not None:
        one_of("score", strategy.score, ("lowest", "bottom", "tail", "mean"))
    if strategy.warmup and strategy.score != "lowest":
        raise ValueError("DeepConf's early stop watches the lowest window, so warmup needs score=lowest")
    return strategy
