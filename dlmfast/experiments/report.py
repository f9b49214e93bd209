"""Lays stored runs out as a document of headings, notes, tables and plots. `render` writes it in each format."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..evaluation.display import number
from ..evaluation.upgrade import lacks_digests
from ..sampling import policies
from . import analysis
from .curves import Curve, curves
from .methods import Method, grouped
from .stored import AskedQuestions, Setup

LEVEL = 0.05
FEWEST_VARIANTS = 3  # of one policy, for an ablation table that the sweep file did not ask for
MOST_TASKS = 4  # side by side in one table, which then fits a screen of 1,280 pixels


class Speed(NamedTuple):
    heading: str
    decimals: int
    meaning: str


# What a plot's x axis may be, by the summary's field.
SPEEDS = {
    "tokens_per_forward": Speed("tokens/pass", 2, "answer tokens per forward pass"),
    "answer_tps": Speed("tokens/s", 1, "answer tokens per second"),
    "srr": Speed("SRR (padded)", 2, "committed positions per forward pass (SRR)"),
    "tps": Speed("TPS (padded)", 1, "committed positions per second (TPS)"),
}

# Columns of figures: the heading, the summary's field, and the decimals.
Columns = Sequence[tuple[str, str, int]]
_LEADING = (("accuracy", "accuracy", 1), ("tokens/pass", "tokens_per_forward", 2), ("tokens/s", "answer_tps", 1))
_ACCURACY = ("accuracy", "95% CI", "n")
_DETAILS = (
    ("SRR (padded)", "srr", 2),
    ("TPS (padded)", "tps", 1),
    ("avg tokens", "average_tokens", 1),
    ("cut off", "cut_off", 0),
    ("errors", "errors", 0),
)
_AS_PUBLISHED = (("accuracy", "accuracy", 1), ("positions/step", "positions_per_step", 2), ("TPS (padded)", "tps", 1))

_TERMS = (
    "Accuracy is in percent. tokens/pass and tokens/s count answer tokens, up to the first end token, for each forward "
    "pass and each second. SRR (step reduction ratio) and TPS count every committed position instead, end-token "
    "padding included. An answer is cut off if it reached gen_length without ending. n is the number of different "
    "questions that an interval counts: one that several seeds answered counts once."
)
_QUOTED = (
    "Quoted figures are the DiCo authors' (arXiv 2602.23792), and were not measured here. They are for the whole test "
    "set, on an RTX 4090, in bfloat16 at batch 1. Their SRR also counts steps that commit nothing, so it stands under "
    "positions/step."
)


@dataclass(frozen=True)
class Heading:
    level: int
    text: str


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1  # the first ones; the others hold figures
    groups: list[tuple[str, int]] = field(default_factory=list)  # headings above the figures, with their spans
    note: str = ""
    setup: str = ""  # the model and protocol, for a caption that stands by itself


@dataclass(frozen=True)
class Plot:
    title: str
    speed: str  # one of SPEEDS
    curves: list[Curve]
    front: list[analysis.Point]


Part = Heading | Table | Plot | str
Baselines = Mapping[Method, Method | None]


def build(
    methods: Sequence[Method],
    baselines: Baselines,
    problems: Sequence[tuple[str, str]],
    speed: str = "tokens_per_forward",
) -> list[Part]:
    """`speed` is the plots' x axis, and decides which rows are on the Pareto front."""
    parts: list[Part] = [Heading(1, "dlmfast report")]
    if problems:
        parts.append("Some runs are not whole. They are listed at the end.")
    setups = grouped(methods, lambda method: method.first.setup)
    if len(setups) > 1:
        parts.append(
            f"These runs differ in model, precision, protocol, hardware or batch size. They stand in {len(setups)} "
            "sections, and are not compared across them."
        )
    for setup, group in setups.items():
        title = f"{Path(setup.model).name}, {setup.protocol} protocol"
        section = _section(setup, group, baselines, speed)
        parts += [Heading(2, title), *(replace(p, setup=title) if isinstance(p, Table) else p for p in section)]
    parts += [Heading(2, "Terms"), _TERMS]
    if any(len(method.runs) > 1 for method in methods):
        parts.append("A figure written as a ± b is the mean and the standard deviation over seeds.")
    if problems:
        parts.append(Table("Not whole", ["folder", "what is wrong"], [list(each) for each in problems], 2))
    return parts


def _section(setup: Setup, methods: list[Method], baselines: Baselines, speed: str) -> Iterable[Part]:
    names = _names(methods)
    by_task = grouped(methods, lambda method: (method.first.questions, method.first.lengths))
    tasks = {f"{names[questions]}, {_lengths(lengths)}": group for (questions, lengths), group in by_task.items()}
    yield from _caveats(methods)
    for task, group in tasks.items():
        if len(timed := _having(group, speed)) > 1:
            front = analysis.pareto([method.point(speed) for method in timed])
            yield Plot(f"{Path(setup.model).name} on {task}", speed, curves(timed), front)
            yield _best(task, _on_front(group, speed), speed)
    yield (
        f"Measured on {setup.hardware}, in {setup.precision} at batch {setup.batch_size}. "
        f"Model: {setup.model} (content {'/'.join(each[:7] for each in setup.content.split())})."
    )
    for lengths, group in grouped(methods, lambda method: method.first.lengths).items():
        main = [method for method in group if "" in method.ablations]
        columns = list(grouped(main, lambda method: method.first.questions))
        count = math.ceil(len(columns) / MOST_TASKS)
        for index in range(count):
            shown = columns[index * len(columns) // count : (index + 1) * len(columns) // count]
            yield from _overview(_lengths(lengths), [each for each in main if each.first.questions in shown], names)
    for name, group in _ablations(methods).items():
        yield _ablation(name, group, names)
    for task, group in tasks.items():
        yield _figures(task, group, speed)
        yield from _comparison(task, group, baselines[group[0]])
        yield from _aup(task, _having(group, "tokens_per_forward"))


def _lengths(lengths: tuple[int, int]) -> str:
    return "{} positions in blocks of {}".format(*lengths)


def _having(methods: list[Method], figure: str) -> list[Method]:
    return [method for method in methods if method.mean(figure) is not None]


def _on_front(methods: list[Method], speed: str) -> list[Method]:
    """The methods on the Pareto front, the most accurate first."""
    at = grouped(_having(methods, speed), lambda method: method.point(speed))
    return [method for point in analysis.pareto(list(at)) for method in at[point]]


def _best(task: str, methods: list[Method], speed: str) -> Table:
    heading, decimals, _ = SPEEDS[speed]
    columns = list(dict.fromkeys([*_LEADING[1:], (heading, speed, decimals)]))
    rows = [[method.label, *_accuracy(method), *_cells(method, columns)] for method in methods]
    note = f"No other setting beats these in both accuracy and {heading}. Small differences may be chance."
    return Table(f"Best settings: {task}", ["policy", *_ACCURACY, *_headings(columns)], rows, note=note)


def _caveats(methods: list[Method]) -> Iterable[str]:
    runs = [run for method in methods for run in method.runs]
    if 0 < (old := sum(lacks_digests(run.config) for run in runs)) < len(runs):
        yield (
            f"{old} of these {len(runs)} runs come from an earlier release. It knew a model only by samples of its "
            "files and a policy only by its name, and its graders may differ."
        )
    else:
        for task, group in grouped(runs, lambda run: run.questions.task).items():
            if len({run.config["grader_version"] for run in group}) > 1:
                yield (
                    f"The runs of {task} were judged by different versions of its grader. To have an older run graded "
                    "again, delete its summary.json and repeat its command."
                )
    mixed = [run.folder for run in runs if len(run.summary["batch_sizes"] or ()) > 1]
    if mixed:
        yield f"Resumed with another batch size, which affects the figures per second: {', '.join(mixed)}."


def _overview(lengths: str, methods: list[Method], names: dict[AskedQuestions, str]) -> Iterable[Part]:
    tasks = list(grouped(methods, lambda method: method.first.questions))
    groups = [(names[task], 3) for task in tasks]
    rows, beside_quotes = [], []
    for label, group in grouped(methods, lambda method: method.label).items():
        by_task = {method.first.questions: method for method in group}
        line = [by_task.get(task) for task in tasks]
        rows.append([label, *(cell for method in line for cell in _cells(method, _LEADING))])
        quotes = [analysis.quoted(method.first) if method else None for method in line]
        if any(quotes):
            beside_quotes.append([label, *(cell for method in line for cell in _cells(method, _AS_PUBLISHED))])
            beside_quotes.append([f"{label} (quoted)", *(cell for quote in quotes for cell in _quoted(quote))])
    yield Table(f"Tasks by policies: {lengths}", ["policy", *_headings(_LEADING) * len(tasks)], rows, groups=groups)
    if beside_quotes:
        header = ["policy", *_headings(_AS_PUBLISHED) * len(tasks)]
        yield Table(f"Beside the published figures: {lengths}", header, beside_quotes, groups=groups, note=_QUOTED)


def _ablations(methods: list[Method]) -> dict[str, list[Method]]:
    named = dict.fromkeys(name for method in methods for name in sorted(method.ablations) if name)
    tables = {name: [method for method in methods if name in method.ablations] for name in named}
    others = [method for method in methods if not any(method.ablations)]
    for (family, *_), group in grouped(others, lambda m: (m.family, m.first.questions, m.first.lengths)).items():
        if len({method.first.policy for method in group}) >= FEWEST_VARIANTS:
            tables.setdefault(f"the parameters of {family}", []).extend(group)
    return tables


def _ablation(name: str, methods: list[Method], names: dict[AskedQuestions, str]) -> Table:
    """A column for each setting that varies."""
    settings = {method: _settings(method, names) for method in methods}
    keys = list(dict.fromkeys(key for each in settings.values() for key in each))
    varying = [key for key in keys if len({each.get(key) for each in settings.values()}) > 1] or ["policy"]
    quotes = {method: analysis.quoted(method.first, name) for method in methods}
    any_quoted = any(quotes.values())
    columns = (*_LEADING, *_AS_PUBLISHED[1:]) if any_quoted else _LEADING
    header = [*varying, *_headings(columns), *[f"quoted {each}" for each in _headings(_AS_PUBLISHED)] * any_quoted]
    rows = [
        [*(settings[m].get(key, "") for key in varying), *_cells(m, columns), *_quoted(quotes[m]) * any_quoted]
        for m in methods
    ]
    first = methods[0].first
    stated = ["task", "policy", "gen_length", "block_length", *first.options | policies.split(first.policy)[1]]
    fixed = [f"{key} {settings[methods[0]][key]}" for key in stated if key not in varying]
    notes = [f"In all rows: {', '.join(fixed)}."] * bool(fixed) + [_QUOTED] * any_quoted
    rows.sort(key=lambda row: list(map(_sortable, row[: len(varying)])))
    return Table(f"Ablation: {name}", header, rows, len(varying), note=" ".join(notes))


def _settings(method: Method, names: dict[AskedQuestions, str]) -> dict[str, str]:
    run = method.first
    values = {"task": names[run.questions], "gen_length": str(run.lengths[0]), "block_length": str(run.lengths[1])}
    values |= {"policy": method.policy_name, **method.parameter_values}
    return values | run.options | {"version": method.code, "folder": method.folder}


def _figures(task: str, methods: list[Method], speed: str) -> Table:
    front, columns = _on_front(methods, speed), (*_LEADING[1:], *_DETAILS)
    seeded = any(len(method.runs) > 1 for method in methods)
    rows = []
    for method in methods:
        marks = ["yes" if method in front else "", *[str(len(method.runs))] * seeded]
        rows.append([method.label, *_accuracy(method), *_cells(method, columns), *marks])
    header = ["policy", *_ACCURACY, *_headings(columns), "Pareto", *["seeds"] * seeded]
    return Table(f"All figures: {task}", header, rows)


def _comparison(task: str, methods: list[Method], baseline: Method | None) -> Iterable[Part]:
    if len({*methods, baseline} - {None}) < 2:
        return
    if baseline is None:
        yield "There is no speed-up and no paired test, since the baseline policy was not run here (see --baseline)."
        return
    tests = {method: test for method in methods if method is not baseline and (test := method.against(baseline))}
    corrected = dict(zip(tests, analysis.holm([test.p for test in tests.values()]), strict=True))
    rows = []
    for method in methods:
        ratios = [method.ratio(figure, baseline) for figure in ("answer_tps", "tokens_per_forward")]
        cells = ["", "", "", "", "", "baseline" if method is baseline else "no paired samples"]
        if test := tests.get(method):
            p = corrected[method]
            verdict = "no clear difference" if p >= LEVEL else "better" if test.difference > 0 else "worse"
            cells = [f"{test.difference:+.1f}", "{:+.1f} to {:+.1f}".format(*test.interval)]
            cells += [str(test.won), str(test.lost), "<0.001" if p < 0.001 else f"{p:.3f}", verdict]
        speeds = ["-" if ratio is None else f"{ratio:.2f}x" for ratio in ratios]
        rows.append([method.label, *speeds, *_cells(method, _LEADING[:1]), *cells])
    header = ["policy", "speed-up", "per pass", "accuracy", "difference", "95% CI", "won", "lost", "p", "verdict"]
    counted = f" over n={_span(test.questions for test in tests.values())} shared questions" if tests else ""
    note = (
        "Speed-up is the ratio of tokens/s, and per pass that of tokens/pass. The accuracy difference and its interval "
        f"are paired{counted}, in percentage points. Won and lost count the questions on which the two differ. p is "
        f"McNemar's test, with Holm's correction over this table; a verdict needs p under {LEVEL}."
    )
    yield Table(f"Against {baseline.label}: {task}", header, rows, note=note)


def _aup(task: str, methods: list[Method]) -> Iterable[Part]:
    if len(methods) < 2:
        return
    points = {method: method.point("tokens_per_forward") for method in methods}
    best = max(accuracy for _, accuracy in points.values())
    rows = [
        [name, str(len(group)), f"{analysis.aup([points[method] for method in group], best):.1f}"]
        for name, group in grouped(methods, lambda method: method.family).items()
    ]
    yield Table(f"Accuracy under parallelism: {task}", ["policy", "variants", "AUP"], rows)


def _names(methods: Sequence[Method]) -> dict[AskedQuestions, str]:
    """A task's name and size, and whatever else tells two sets of its questions apart."""
    sets, names = grouped(methods, lambda method: method.first.questions), {}
    for questions, group in sets.items():
        alike = [each for each in sets if (each.task, each.count) == (questions.task, questions.count)]
        details = [f"n={_span(method.questions for method in group)}"]
        if any(len(method.runs) > 1 for method in group):
            seeds = f"{_span(len(method.runs) for method in group)} seeds"
            fresh = any(method.questions > questions.count for method in group)
            details[0] += f" from {seeds}" if fresh else f", each with {seeds}"
        for key in ("shots", "chat", "data", "prompt", "grader", "grader_code", "grader_timeout"):
            if len({getattr(each, key) for each in alike}) > 1:
                value = getattr(questions, key)
                is_digest = key in ("data", "prompt", "grader_code") and not value.startswith("generated")
                details.append(f"{key}={value[:7] if is_digest else value}")
                alike = [each for each in alike if getattr(each, key) == value]
        names[questions] = f"{questions.task} ({', '.join(details)})"
    return names


def _span(counts: Iterable[int]) -> str:
    different = sorted(set(counts))
    return f"{different[0]} to {different[-1]}" if len(different) > 1 else str(different[0])


def _accuracy(method: Method) -> list[str]:
    return [*_cells(method, _LEADING[:1]), "{:.1f}-{:.1f}".format(*method.interval), str(method.questions)]


def _headings(columns: Columns) -> list[str]:
    return [heading for heading, _, _ in columns]


def _cells(method: Method | None, columns: Columns) -> list[str]:
    if method is None:
        return [""] * len(columns)
    cells = []
    for _, figure, decimals in columns:
        spread = method.spread(figure)
        if spread is None:
            cells.append(number(method.mean(figure), decimals))
        else:
            cells.append(f"{number(method.mean(figure), decimals or 1)} ± {number(spread, decimals or 1)}")
    return cells


def _quoted(row: dict[str, str] | None) -> list[str]:
    return [row[name] if row else "" for name in ("accuracy", "srr", "tps")]


def _sortable(cell: str) -> tuple[Any, ...]:
    try:
        return 0, float(cell)
    except ValueError:
        return 1, cell
