"""The statistics of a report: paired comparisons, the Pareto front, AUP, and the match with published figures."""

from __future__ import annotations

import csv
import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..evaluation.metrics import Z_95
from ..evaluation.settings import policy_name
from ..evaluation.tasks import TASKS
from .stored import StoredRun

Point = tuple[float, float]  # a speed, such as answer tokens per forward pass, and accuracy in percent

# From d3LLM's definition of accuracy under parallelism (github.com/hao-ai-lab/d3LLM).
AUP_PENALTY = 3
AUP_DROP = 5


@dataclass(frozen=True)
class Paired:
    """One method against another on the same questions. The difference and its 95% interval are percentage points."""

    difference: float
    interval: tuple[float, float]
    won: int
    lost: int
    p: float
    questions: int


def paired(differences: Sequence[float]) -> Paired:
    """For each question, `differences` holds one method's share of right answers minus the other's."""
    total, squares = sum(differences), sum(each**2 for each in differences)
    won, lost = sum(each > 0 for each in differences), sum(each < 0 for each in differences)
    # Agresti and Min (2005) add half a question to each of the four outcomes. Without that, two runs that agree on
    # every question would get an interval of no width.
    n = len(differences) + 2
    reach = Z_95 * math.sqrt(squares + 1 - total**2 / n)
    interval = max(-100.0, 100 * (total - reach) / n), min(100.0, 100 * (total + reach) / n)
    # Means over seeds differ by fractions, so counting wins would ignore their size. The normal form weighs them.
    whole = all(each in (-1, 0, 1) for each in differences)
    p = mcnemar(won, lost) if whole else math.erfc(abs(total) / math.sqrt(2 * squares))
    return Paired(100 * total / len(differences), interval, won, lost, p, len(differences))


def mcnemar(won: int, lost: int) -> float:
    """The exact two-sided p-value: how often a fair coin splits the disagreements as unevenly."""
    n = won + lost
    logs = (math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1) for k in range(min(won, lost) + 1))
    return min(1.0, 2 * sum(math.exp(log - n * math.log(2)) for log in logs))


def holm(values: Sequence[float]) -> list[float]:
    """The p-values corrected for their number: of twenty equal policies, one would otherwise win by luck."""
    adjusted, floor = [1.0] * len(values), 0.0
    for rank, at in enumerate(sorted(range(len(values)), key=values.__getitem__)):
        adjusted[at] = floor = max(floor, min(1.0, (len(values) - rank) * values[at]))
    return adjusted


def pareto(points: Sequence[Point]) -> list[Point]:
    """The points that no other matches on both counts and beats on one, slowest first."""
    front: list[Point] = []
    for point in sorted(set(points), reverse=True):
        if not front or point[1] > front[-1][1]:
            front.append(point)
    return front[::-1]


def aup(points: Sequence[Point], best: float) -> float:
    """The area under one method's curve, discounted where it falls short of `best`, the highest of all methods."""
    ordered = sorted(points, key=lambda point: (point[0], -point[1]))
    kept = [point for point in ordered if point[1] >= ordered[0][1] - AUP_DROP]
    heights = [y * min(1, math.exp(-AUP_PENALTY * (1 - y / best))) if best else 0 for _, y in kept]
    strips = ((kept[i][0] - kept[i - 1][0]) * (heights[i] + heights[i - 1]) / 2 for i in range(1, len(kept)))
    return kept[0][0] * kept[0][1] + sum(strips)


@functools.cache
def published() -> list[dict[str, str]]:
    """The DiCo authors' figures (arXiv 2602.23792), with the policies in our spelling."""
    with Path(__file__).with_name("published.csv").open(encoding="utf-8", newline="") as file:
        return [row | {"policy": policy_name(row["policy"])} for row in csv.DictReader(file)]


def quoted(run: StoredRun, table: str = "main") -> dict[str, str] | None:
    """The published row with this run's settings. Where two of the authors' tables differ, that of `table`."""
    questions, task = run.questions, TASKS.get(run.questions.task)
    if run.setup.protocol != "paper" or task is None or task.paper is None or run.options or run.setup.altered:
        return None
    if (questions.shots, questions.chat) != (task.paper.shots, task.paper.chat):
        return None
    # The hub's cache keeps a model under models--OWNER--NAME.
    names = re.split(r"[/\\]|--", run.setup.model.lower())
    settings = (questions.task, *map(str, run.lengths), run.policy)
    rows = [
        row
        for row in published()
        if row["model"].lower() in (names if "snapshots" in names else names[-1:])
        and (row["task"], row["gen_length"], row["block_length"], row["policy"]) == settings
    ]
    return min(rows, key=lambda row: row["table"] != table, default=None)
