"""Lays stored runs out as a document of headings, notes, tables and plots. `render` writes it in each format."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from .. import policies
from ..evaluation.display import number
from . import analysis
from .stored import Questions, Result, Setup

K = TypeVar("K", bound=Hashable)

LEVEL = 0.05
FEWEST_VARIANTS = 3  # of one policy, for an ablation table that nobody asked for
_SPEEDS = (("srr", 2), ("tps", 1))
_QUOTED = (
    "Quoted figures are the DiCo authors' (arXiv 2602.23792), and were not measured here. They are for the whole test "
    "set, on an RTX 4090, in bfloat16 at batch 1."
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
    curves: dict[str, list[tuple[float, float, float, float]]]  # tokens per forward, accuracy, and its interval
    front: list[analysis.Point]


Block = Heading | Table | Plot | str


def build(results: Sequence[Result], problems: Sequence[tuple[str, str]], baseline: str) -> list[Block]:
    blocks: list[Block] = [Heading(1, "dlmfast report")]
    if problems:
        blocks.append("Some runs are not whole. They are listed at the end.")
    setups = _grouped(results, lambda result: result.setup)
    if len(setups) > 1:
        blocks.append(
            f"These runs differ in model, precision, protocol, hardware or batch size. They stand in {len(setups)} "
            "sections, and are not compared across them."
        )
    for setup, runs in setups.items():
        blocks += _section(setup, runs, baseline)
    if problems:
        blocks += [Heading(2, "Not whole"), Table(["folder", "what is wrong"], [list(each) for each in problems], 2)]
    return blocks


def _section(setup: Setup, runs: list[Result], baseline: str) -> Iterable[Block]:
    model = Path(setup.model).name
    yield Heading(2, f"{model}, {setup.protocol} protocol")
    yield f"Measured on {setup.hardware}, in {setup.precision} at batch {setup.batch_size}. Model: {setup.model}."
    names = _names(runs)
    for (gen_length, block_length), group in _grouped(runs, lambda run: run.lengths).items():
        if main := [run for run in group if "" in run.ablations]:
            yield Heading(3, f"Tasks by policies: {gen_length} positions in blocks of {block_length}")
            yield from _overview(main, names)
    for name, group in _ablations(runs).items():
        yield Heading(3, f"Ablation: {name}")
        yield from _ablation(name, group, names)
    for (questions, lengths), group in _grouped(runs, lambda run: (run.questions, run.lengths)).items():
        title = f"{names[questions]}: {lengths[0]} positions in blocks of {lengths[1]}"
        yield Heading(3, title)
        yield from _comparison(group, baseline)
        yield from _trade_off(group, f"{model} on {title}")


def _overview(runs: list[Result], names: dict[Questions, str]) -> Iterable[Block]:
    columns, rows, any_quoted = list(_grouped(runs, lambda run: run.questions)), [], False
    for method, group in _grouped(runs, lambda run: run.method).items():
        cells = {run.questions: run for run in group}
        rows.append([method, *(cell for column in columns for cell in _measured(cells.get(column)))])
        quotes = [analysis.quoted(cells[column]) if column in cells else None for column in columns]
        if any(quotes):
            rows.append([f"{method} (quoted)", *(cell for quote in quotes for cell in _quoted(quote))])
            any_quoted = True
    header = ["policy", *["accuracy", "SRR", "TPS"] * len(columns)]
    yield Table(header, rows, groups=[(names[column], 3) for column in columns])
    if any_quoted:
        yield _QUOTED


def _ablations(runs: list[Result]) -> dict[str, list[Result]]:
    tables = {name: [run for run in runs if name in run.ablations] for each in runs for name in each.ablations if name}
    unnamed = [run for run in runs if not any(run.ablations)]
    for (family, *_), group in _grouped(unnamed, lambda run: (run.family, run.questions, run.lengths)).items():
        if len({run.policy for run in group}) >= FEWEST_VARIANTS:
            tables.setdefault(f"the parameters of {family}", []).extend(group)
    return tables


def _ablation(name: str, runs: list[Result], names: dict[Questions, str]) -> Iterable[Block]:
    """A column for each setting that varies."""
    settings = [_settings(run, names) for run in runs]
    keys = list(dict.fromkeys(key for each in settings for key in each))
    varying = [key for key in keys if len({each.get(key) for each in settings}) > 1] or ["policy"]
    quotes = [analysis.quoted(run, name) for run in runs]
    header = [*varying, "accuracy", "SRR", "TPS", *["quoted accuracy", "quoted SRR", "quoted TPS"] * any(quotes)]
    order = sorted(range(len(runs)), key=lambda at: [_sortable(settings[at].get(key, "")) for key in varying])
    rows = [
        [*(settings[at].get(key, "") for key in varying), *_measured(runs[at]), *_quoted(quotes[at]) * any(quotes)]
        for at in order
    ]
    fixed = [key for key in ("task", "policy", "gen_length", "block_length") if key not in varying]
    fixed += [key for key in runs[0].options | policies.split(runs[0].policy)[1] if key not in varying]
    if fixed:
        yield f"In all rows: {', '.join(f'{key} {settings[0][key]}' for key in fixed)}."
    yield Table(header, rows, len(varying))
    if any(quotes):
        yield _QUOTED


def _settings(run: Result, names: dict[Questions, str]) -> dict[str, str]:
    name, given = policies.split(run.policy)
    values = {"task": names[run.questions], "gen_length": run.lengths[0], "block_length": run.lengths[1]}
    values |= {"policy": name, **(policies.defaults(name) if name in policies.BUILT_IN else {}), **given}
    values |= run.options | ({"folder": run.folder} if run.repeated else {})
    return {key: f"{value:g}" if isinstance(value, float) else str(value) for key, value in values.items()}


def _comparison(runs: list[Result], baseline: str) -> Iterable[Block]:
    """Each run against the plainest one of the baseline policy, question by question."""
    candidates = [run for run in runs if run.policy == baseline and run.verdicts is not None]
    base = min(candidates, key=lambda run: len(run.options), default=None)
    counts = {
        run: analysis.disagreements(run.verdicts, base.verdicts)
        for run in runs
        if base is not None and base.verdicts is not None and run is not base and run.verdicts is not None
    }
    values = dict(zip(counts, analysis.holm([analysis.mcnemar(*each) for each in counts.values()]), strict=True))
    front = analysis.pareto([_point(run) for run in runs if run.speeds["tokens_per_forward"] is not None])
    rows = []
    for run in runs:
        test = ["", "", "", "baseline" if run is base else "no samples"]
        if run in counts:
            (won, lost), p = counts[run], values[run]
            verdict = "no clear difference" if p >= LEVEL else "better" if won > lost else "worse"
            test = [str(won), str(lost), "<0.001" if p < 0.001 else f"{p:.3f}", verdict]
        figures = [f"{run.accuracy:.1f}", "{:.1f}-{:.1f}".format(*run.interval), str(run.errors)]
        figures += [number(run.speeds["tokens_per_forward"], 2), "yes" if _point(run) in front else ""]
        rows.append([run.method, *figures, *test * bool(counts)])
    header = ["policy", "accuracy", "95% CI", "errors", "tokens/forward", "Pareto"]
    yield Table([*header, *["won", "lost", "p", "verdict"] * bool(counts)], rows)
    if base is not None and counts:
        yield (
            f"Won and lost count the questions on which a policy differs from {base.method}. p is McNemar's exact "
            f"test, with Holm's correction over this table; a verdict needs p under {LEVEL}."
        )
    elif len(runs) > 1:
        yield f"There is no paired test: it needs whole runs of {baseline} and of one other policy (see --baseline)."


def _trade_off(runs: list[Result], title: str) -> Iterable[Block]:
    runs = [run for run in runs if run.speeds["tokens_per_forward"] is not None]
    if len(runs) < 2:
        return
    families, best = _grouped(runs, lambda run: run.family), max(run.accuracy for run in runs)
    curves = {family: sorted((*_point(run), *run.interval) for run in group) for family, group in families.items()}
    yield Plot(title, curves, analysis.pareto([_point(run) for run in runs]))
    areas = {family: analysis.aup([_point(run) for run in group], best) for family, group in families.items()}
    yield Table(["method", "runs", "AUP"], [[name, str(len(families[name])), f"{areas[name]:.1f}"] for name in areas])


def _names(runs: Sequence[Result]) -> dict[Questions, str]:
    """A task's name and size, and whatever else tells two sets of its questions apart."""
    sets, names = list(_grouped(runs, lambda run: run.questions)), {}
    for questions in sets:
        alike = [each for each in sets if (each.task, each.count) == (questions.task, questions.count)]
        details = [f"n={questions.count}"]
        for key in ("shots", "chat", "data_digest", "prompt_digest", "grader_timeout"):
            if len({getattr(each, key) for each in alike}) > 1:
                details.append(f"{key.removesuffix('_digest')}={str(getattr(questions, key))[:6]}")
                alike = [each for each in alike if getattr(each, key) == getattr(questions, key)]
        names[questions] = f"{questions.task} ({', '.join(details)})"
    return names


def _grouped(runs: Iterable[Result], key: Callable[[Result], K]) -> dict[K, list[Result]]:
    groups: dict[K, list[Result]] = {}
    for run in runs:
        groups.setdefault(key(run), []).append(run)
    return groups


def _measured(run: Result | None) -> list[str]:
    if run is None:
        return [""] * 3
    return [f"{run.accuracy:.1f}", *(number(run.speeds[name], decimals) for name, decimals in _SPEEDS)]


def _quoted(row: dict[str, str] | None) -> list[str]:
    return [row[name] if row else "" for name in ("accuracy", "srr", "tps")]


def _point(run: Result) -> analysis.Point:
    return run.speeds["tokens_per_forward"] or 0.0, run.accuracy


def _sortable(cell: str) -> tuple[Any, ...]:
    try:
        return 0, float(cell)
    except ValueError:
        return 1, cell
