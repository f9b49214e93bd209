"""Lays stored runs out as a document of headings, notes, tables and plots. `render` writes it in each format."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..evaluation.display import number
from ..evaluation.upgrade import lacks_digests
from ..sampling import policies
from . import analysis
from .methods import Method, grouped
from .stored import AskedQuestions, Setup

LEVEL = 0.05
FEWEST_VARIANTS = 3  # of one policy, for an ablation table that the sweep file did not ask for

# Columns of figures: the heading, the summary's field, and the decimals.
Columns = Sequence[tuple[str, str, int]]
_LEADING = (("accuracy", "accuracy", 1), ("tokens/pass", "tokens_per_forward", 2), ("tokens/s", "answer_tps", 1))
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
    "padding included. An answer is cut off if it reached gen_length without ending."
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
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1  # the first ones; the others hold figures
    groups: list[tuple[str, int]] = field(default_factory=list)  # headings above the figures, with their spans


@dataclass(frozen=True)
class Plot:
    title: str
    curves: dict[str, list[Method]]
    front: list[analysis.Point]


Part = Heading | Table | Plot | str
Baselines = Mapping[Method, Method | None]


def build(methods: Sequence[Method], baselines: Baselines, problems: Sequence[tuple[str, str]]) -> list[Part]:
    parts: list[Part] = [Heading(1, "dlmfast report"), _TERMS]
    if any(len(method.runs) > 1 for method in methods):
        parts.append("A figure written as a ± b is the mean and the standard deviation over seeds.")
    if problems:
        parts.append("Some runs are not whole. They are listed at the end.")
    setups = grouped(methods, lambda method: method.first.setup)
    if len(setups) > 1:
        parts.append(
            f"These runs differ in model, precision, protocol, hardware or batch size. They stand in {len(setups)} "
            "sections, and are not compared across them."
        )
    for setup, group in setups.items():
        parts += _section(setup, group, baselines)
    if problems:
        parts += [Heading(2, "Not whole"), Table(["folder", "what is wrong"], [list(each) for each in problems], 2)]
    return parts


def _section(setup: Setup, methods: list[Method], baselines: Baselines) -> Iterable[Part]:
    model, names = Path(setup.model).name, _names(methods)
    yield Heading(2, f"{model}, {setup.protocol} protocol")
    yield (
        f"Measured on {setup.hardware}, in {setup.precision} at batch {setup.batch_size}. "
        f"Model: {setup.model} (content {'/'.join(each[:7] for each in setup.content.split())})."
    )
    yield from _caveats(methods)
    for (gen_length, block_length), group in grouped(methods, lambda method: method.first.lengths).items():
        if main := [method for method in group if "" in method.ablations]:
            yield Heading(3, f"Tasks by policies: {gen_length} positions in blocks of {block_length}")
            yield from _overview(main, names)
    for name, group in _ablations(methods).items():
        yield Heading(3, f"Ablation: {name}")
        yield from _ablation(name, group, names)
    for (questions, lengths), group in grouped(methods, lambda m: (m.first.questions, m.first.lengths)).items():
        title = f"{names[questions]}: {lengths[0]} positions in blocks of {lengths[1]}"
        yield Heading(3, title)
        yield _figures(group)
        yield from _comparison(group, baselines[group[0]])
        yield from _trade_off(group, f"{model} on {title}")


def _caveats(methods: list[Method]) -> Iterable[str]:
    runs = [run for method in methods for run in method.runs]
    if 0 < (old := sum(lacks_digests(run.config) for run in runs)) < len(runs):
        yield (
            f"{old} of these {len(runs)} runs come from an earlier release. It knew a model only by samples of its "
            "files and a policy only by its name, and its graders may differ."
        )
    mixed = [run.folder for run in runs if len(run.summary["batch_sizes"] or ()) > 1]
    if mixed:
        yield f"Resumed with another batch size, which affects the figures per second: {', '.join(mixed)}."


def _overview(methods: list[Method], names: dict[AskedQuestions, str]) -> Iterable[Part]:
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
    yield Table(["policy", *_headings(_LEADING) * len(tasks)], rows, groups=groups)
    if beside_quotes:
        yield Table(["policy", *_headings(_AS_PUBLISHED) * len(tasks)], beside_quotes, groups=groups)
        yield _QUOTED


def _ablations(methods: list[Method]) -> dict[str, list[Method]]:
    named = dict.fromkeys(name for method in methods for name in sorted(method.ablations) if name)
    tables = {name: [method for method in methods if name in method.ablations] for name in named}
    others = [method for method in methods if not any(method.ablations)]
    for (family, *_), group in grouped(others, lambda m: (m.family, m.first.questions, m.first.lengths)).items():
        if len({method.first.policy for method in group}) >= FEWEST_VARIANTS:
            tables.setdefault(f"the parameters of {family}", []).extend(group)
    return tables


def _ablation(name: str, methods: list[Method], names: dict[AskedQuestions, str]) -> Iterable[Part]:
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
    if fixed := [f"{key} {settings[methods[0]][key]}" for key in stated if key not in varying]:
        yield f"In all rows: {', '.join(fixed)}."
    yield Table(header, sorted(rows, key=lambda row: list(map(_sortable, row[: len(varying)]))), len(varying))
    if any_quoted:
        yield _QUOTED


def _settings(method: Method, names: dict[AskedQuestions, str]) -> dict[str, str]:
    run = method.first
    name, given = policies.split(run.policy)
    values = {"task": names[run.questions], "gen_length": run.lengths[0], "block_length": run.lengths[1]}
    values |= {"policy": name, **(policies.defaults(name) if name in policies.BUILT_IN else {}), **given}
    values |= run.options | {"version": method.code, "folder": method.folder}
    return {key: f"{value:g}" if isinstance(value, float) else str(value) for key, value in values.items()}


def _figures(methods: list[Method]) -> Table:
    front = analysis.pareto([method.point for method in methods if method.mean("tokens_per_forward") is not None])
    seeded = any(len(method.runs) > 1 for method in methods)
    rows = []
    for method in methods:
        accuracy, *others = _cells(method, (*_LEADING, *_DETAILS))
        marks = ["yes" if method.point in front else "", *[str(len(method.runs))] * seeded]
        rows.append([method.label, accuracy, "{:.1f}-{:.1f}".format(*method.interval), *others, *marks])
    header = ["policy", "accuracy", "95% CI", *_headings((*_LEADING[1:], *_DETAILS)), "Pareto", *["seeds"] * seeded]
    return Table(header, rows)


def _comparison(methods: list[Method], baseline: Method | None) -> Iterable[Part]:
    if len(methods) < 2:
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
    yield Table(header, rows)
    yield (
        f"Against {baseline.label}: speed-up is the ratio of tokens/s, and per pass that of tokens/pass. The accuracy "
        "difference and its interval are paired, in percentage points. Won and lost count the questions on which the "
        f"two differ. p is McNemar's test, with Holm's correction over this table; a verdict needs p under {LEVEL}."
    )


def _trade_off(methods: list[Method], title: str) -> Iterable[Part]:
    methods = [method for method in methods if method.mean("tokens_per_forward") is not None]
    if len(methods) < 2:
        return
    families, best = grouped(methods, lambda method: method.family), max(method.point[1] for method in methods)
    yield Plot(title, families, analysis.pareto([method.point for method in methods]))
    rows = [
        [name, str(len(group)), f"{analysis.aup([method.point for method in group], best):.1f}"]
        for name, group in families.items()
    ]
    yield Table(["policy", "variants", "AUP (accuracy under parallelism)"], rows)


def _names(methods: Sequence[Method]) -> dict[AskedQuestions, str]:
    """A task's name and size, and whatever else tells two sets of its questions apart."""
    sets, names = list(grouped(methods, lambda method: method.first.questions)), {}
    for questions in sets:
        alike = [each for each in sets if (each.task, each.count) == (questions.task, questions.count)]
        details = [f"n={questions.count}"]
        for key in ("shots", "chat", "data", "prompt", "grader", "grader_code", "grader_timeout"):
            if len({getattr(each, key) for each in alike}) > 1:
                value = getattr(questions, key)
                is_digest = key in ("data", "prompt", "grader_code") and not value.startswith("generated")
                details.append(f"{key}={value[:7] if is_digest else value}")
                alike = [each for each in alike if getattr(each, key) == value]
        names[questions] = f"{questions.task} ({', '.join(details)})"
    return names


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
