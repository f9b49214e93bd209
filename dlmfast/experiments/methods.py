"""The rows of a report. A method is a policy with its options; its runs on one question set differ only in seed."""

from __future__ import annotations

import fnmatch
import statistics
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ..evaluation.metrics import wilson
from ..sampling import policies
from ..utils.checks import unknown
from . import analysis
from .stored import StoredRun

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


@dataclass(eq=False)
class Method:
    runs: list[StoredRun]
    code: str = ""  # tells apart two versions of a user's policy that have the same name
    folder: str = ""  # tells apart two runs with the same settings and seed

    @property
    def first(self) -> StoredRun:
        """A run that stands for all in their settings."""
        return self.runs[0]

    @property
    def policy_name(self) -> str:
        return policies.split(self.first.policy)[0]

    @property
    def parameter_values(self) -> dict[str, str]:
        """All of the policy's parameters, those at their default too."""
        name, given = policies.split(self.first.policy)
        values = (policies.defaults(name) if name in policies.BUILT_IN else {}) | given
        return {key: str(value).removesuffix(".0") for key, value in values.items()}

    @property
    def family(self) -> str:
        """The label without the policy's parameters."""
        return ", ".join([self.policy_name, *(f"{key}={value}" for key, value in self.first.options.items())])

    @property
    def label(self) -> str:
        """The policy, its parameters that are not at their default, and the options: "topk k=2, cache=dual"."""
        return self.label_without(None)

    def label_without(self, setting: str | None) -> str:
        name, given = policies.split(self.first.policy)
        parameters = [str(value) if key == name else f"{key}={value}" for key, value in given.items() if key != setting]
        options = [f"{key}={value}" for key, value in self.first.options.items() if key != setting]
        label = ", ".join([f"{name} {', '.join(parameters)}".rstrip(), *options])
        return label + "".join(f" ({each})" for each in (self.code, self.folder) if each)

    @property
    def ablations(self) -> set[str]:
        return {name for run in self.runs for name in run.ablations}

    def point(self, speed: str) -> analysis.Point:
        return self.mean(speed) or 0.0, self.mean("accuracy") or 0.0

    @property
    def questions(self) -> int:
        """What the interval counts. A question that several seeds answered counts once."""
        return self.first.questions.count * len({run.config["data_digest"] for run in self.runs})

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of the accuracy."""
        if len(self.runs) == 1:
            return self.first.interval
        low, high = wilson(min(self.mean("accuracy") or 0, 100) / 100 * self.questions, self.questions)
        return low, high

    def mean(self, figure: str) -> float | None:
        values = self._values(figure)
        return statistics.fmean(values) if values else None

    def spread(self, figure: str) -> float | None:
        """The sample standard deviation over seeds."""
        values = self._values(figure)
        return statistics.stdev(values) if len(values) > 1 else None

    def ratio(self, figure: str, baseline: Method | None) -> float | None:
        ours, theirs = self.mean(figure), baseline.mean(figure) if baseline else None
        return ours / theirs if ours is not None and theirs else None

    def against(self, baseline: Method) -> analysis.Paired | None:
        """None if the two have no question in common."""
        ours, theirs = self._scores(), baseline._scores()
        differences = [ours[question] - theirs[question] for question in ours if question in theirs]
        return analysis.paired(differences) if differences else None

    def _scores(self) -> dict[tuple[str, int], float]:
        """For each question, the share of the seeds that answered it correctly."""
        verdicts: dict[tuple[str, int], list[bool]] = {}
        for run in self.runs:
            for rank, correct in enumerate(run.verdicts or ()):
                verdicts.setdefault((run.config["data_digest"], rank), []).append(correct)
        return {question: sum(each) / len(each) for question, each in verdicts.items()}

    def _values(self, figure: str) -> list[float]:
        return [value for run in self.runs if (value := run.figures[figure]) is not None]


def pool(runs: Sequence[StoredRun]) -> list[Method]:
    """Gathers the runs that differ only in their seed."""
    methods = []
    codes = {
        policy: dict.fromkeys(run.config["policy_digest"] for run in group if run.config["policy_digest"])
        for policy, group in grouped(runs, lambda run: run.policy).items()
    }

    def code(run: StoredRun) -> str:
        return f"code {(run.config['policy_digest'] or 'unknown')[:7]}" if len(codes[run.policy]) > 1 else ""

    def settings(run: StoredRun) -> tuple[Any, ...]:
        return run.setup, run.questions, run.lengths, run.policy, code(run), *run.options.items()

    for group in grouped(runs, settings).values():
        if len({run.seed for run in group}) == len(group):
            methods.append(Method(group, code(group[0])))
        else:
            methods += [Method([run], code(run), run.folder) for run in group]
    return methods


def baselines(methods: Sequence[Method], policy: str) -> Mapping[Method, Method | None]:
    """For each method, the one that it is compared with: `policy` with the fewest options, on the same questions."""
    found: dict[Method, Method | None] = {}
    for group in grouped(methods, lambda each: (each.first.setup, each.first.questions, each.first.lengths)).values():
        candidates = [method for method in group if method.first.policy == policy]
        best = min(candidates, key=lambda each: (each.first.verdicts is None, len(each.first.options)), default=None)
        found |= dict.fromkeys(group, best)
    return found


def matching(methods: Sequence[Method], patterns: Sequence[str]) -> list[Method]:
    """Those whose label, policy or policy's name fits one of the patterns, in which * stands for any text."""
    chosen = set()
    for pattern in patterns:
        names = {method: (method.label, method.first.policy, method.policy_name) for method in methods}
        found = [method for method, own in names.items() if pattern in own or fnmatch.filter(own, pattern)]
        if not found:
            raise unknown("row", pattern, dict.fromkeys(method.label for method in methods))
        chosen.update(found)
    return [method for method in methods if method in chosen]


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
