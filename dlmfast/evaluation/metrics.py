"""Every figure derives from a few counts, by the same rule for one sample and for a whole run."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

SUMMED = ("budget", "positions", "tokens", "steps", "forwards", "seconds", "cut_off")  # over a sample's traces
COUNTS = ("traces", *SUMMED, "early_stops", "confidence_stops")
FLOPS = ("tflops", "tflops_2n")
_RATES = {
    "srr": ("positions", "forwards"),
    "tps": ("positions", "seconds"),
    "tokens_per_forward": ("tokens", "forwards"),
    "answer_tps": ("tokens", "seconds"),
    "positions_per_step": ("positions", "steps"),
    "token_efficiency": ("tokens", "budget"),
    "early_stop_rate": ("early_stops", "traces"),
    "confidence_stop_rate": ("confidence_stops", "traces"),
}
_MEANS = ("mean_conf", "unique_answers", "consensus_strength")
Z_95 = 1.959964  # the standard deviations that hold 95% of a normal distribution


def rates(counts: Mapping[str, Any]) -> dict[str, float | None]:
    return {name: counts[top] / counts[bottom] if counts[bottom] else None for name, (top, bottom) in _RATES.items()}


def wilson(correct: float, total: int) -> list[float]:
    """The 95% interval in percent. Unlike the normal approximation, it stays valid near 0 and 100."""
    middle = correct + Z_95**2 / 2
    reach = Z_95 * math.sqrt(correct * (total - correct) / total + Z_95**2 / 4)
    low, high = (100 * end / (total + Z_95**2) for end in (middle - reach, middle + reach))
    return [low if correct else 0.0, high if correct < total else 100.0]


class Totals:
    """Sums over samples, in constant memory."""

    def __init__(self) -> None:
        self.questions = self.correct = self.decoded = 0
        self.sums: dict[str, Any] = dict.fromkeys((*COUNTS, *FLOPS, *_MEANS), 0)
        self.least, self.greatest = math.inf, -math.inf
        self.errors: Counter[str] = Counter()
        self.scores: Counter[str] = Counter()
        self.workers: Counter[int] = Counter()
        self.devices: set[str] = set()
        self.backends: set[str] = set()
        self.batch_sizes: set[int] = set()

    def add(self, sample: Mapping[str, Any]) -> None:
        results = sample["metadata"]["results"]
        self.questions += 1
        self.correct += sample["correct"]
        self.workers[results["worker"]] += 1
        self.devices.add(results["device"])
        self.scores.update({name: int(passed) for name, passed in results["scores"].items()})
        if sample["error"]:
            self.errors[sample["error"]["kind"]] += 1
        if results["traces"]:
            self.decoded += 1
            self.backends.add(results["backend"])
            self.batch_sizes.add(sample["metadata"]["config"]["batch_size"])
            self.least, self.greatest = min(self.least, results["min_conf"]), max(self.greatest, results["max_conf"])
            for name, total in self.sums.items():
                self.sums[name] = None if total is None or results[name] is None else total + results[name]

    @property
    def accuracy(self) -> float:
        """A sample with an error counts as wrong."""
        return 100 * self.correct / max(self.questions, 1)

    @property
    def all_failed(self) -> bool:
        return self.errors.total() == self.questions and not self.correct

    def figures(self) -> dict[str, Any]:
        sums, decoded = self.sums, self.decoded
        return {
            "accuracy": self.accuracy,
            "accuracy_interval": wilson(self.correct, self.questions),
            "scores": {name: 100 * passed / self.questions for name, passed in sorted(self.scores.items())},
            "questions": self.questions,
            "correct": self.correct,
            "errors": self.errors.total(),
            "error_kinds": dict(sorted(self.errors.items())),
            **rates(sums),
            **{name: sums[name] for name in (*COUNTS, *FLOPS)},
            "average_tokens": sums["tokens"] / decoded if decoded else None,
            "min_conf": self.least if decoded else None,
            "max_conf": self.greatest if decoded else None,
            **{name: sums[name] / decoded if decoded else None for name in _MEANS},
            "batch_sizes": sorted(self.batch_sizes),
        }
