"""The rows of a report. A method is a policy with its options; its runs on one question set differ only in seed."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ..evaluation.metrics import wilson
from ..sampling import policies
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

    def parameters(self, also: Iterable[str] = ()) -> str:
        """The policy's parameters that are not at their default, such as "k=2", and `also` these."""
        name, given = policies.split(self.first.policy)
        defaults = policies.defaults(name) if name in policies.BUILT_IN else {}
        shown = {key: defaults[key] for key in also if key in defaults} | given
        return ", ".join(str(value) if key == name else f"{key}={value}" for key, value in shown.items())

    @property
    def family(self) -> str:
        """The label without the policy's parameters. A family is one curve in a plot."""
        return self._with_options(policies.split(self.first.policy)[0])

    @property
    def label(self) -> str:
        policy = f"{policies.split(self.first.policy)[0]} {self.parameters()}".rstrip()
        return self._with_options(policy) + "".join(f" ({each})" for each in (self.code, self.folder) if each)

    @property
    def ablations(self) -> set[str]:
        return {name for run in self.runs for name in run.ablations}

    @property
    def point(self) -> analysis.Point:
        return self.mean("tokens_per_forward") or 0.0, self.mean("accuracy") or 0.0

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of the accuracy. A question that several seeds answered counts once."""
        if len(self.runs) == 1:
            return self.first.interval
        questions = self.first.questions.count * len({run.config["data_digest"] for run in self.runs})
        low, high = wilson(min(self.point[1], 100) / 100 * questions, questions)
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

    def _with_options(self, policy: str) -> str:
        return ", ".join([policy, *(f"{key}={value}" for key, value in self.first.options.items())])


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


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
