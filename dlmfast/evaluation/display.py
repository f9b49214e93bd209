"""The progress bar, on stderr, and the table of results, on stdout."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from ..utils.text import printable
from .metrics import Totals, rates

LOG_SECONDS = 30  # between lines, when stderr is a file


@contextlib.contextmanager
def progress(label: str, totals: Totals, left: int) -> Iterator[Callable[[], None]]:
    """A function to call after each sample that is added to `totals`."""
    before, total = totals.questions, totals.questions + left

    def figures() -> str:
        return f"accuracy {totals.accuracy:.1f}%  TPS {number(rates(totals.sums)['tps'], 1)}"

    console = Console(stderr=True)
    if console.is_terminal:
        # The estimate looks back over the whole run: one answer of a large model can take longer than rich's 30 s.
        columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.fields[figures]}"), TimeRemainingColumn())
        with Progress(
            label, *columns, "left", console=console, speed_estimate_period=86400, refresh_per_second=2
        ) as bar:
            task = bar.add_task("", total=total, completed=before, figures="")
            yield lambda: bar.update(task, completed=totals.questions, figures=figures())
        return
    started = logged = time.monotonic()

    def log() -> None:
        nonlocal logged
        if time.monotonic() - logged >= LOG_SECONDS or totals.questions == total:
            logged = time.monotonic()
            seconds = (logged - started) / (totals.questions - before) * (total - totals.questions)
            print(f"{label} {totals.questions}/{total}  {figures()}  {seconds:.0f} s left", file=sys.stderr, flush=True)

    yield log


def number(value: float | None, decimals: int) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"


def print_table(summaries: Sequence[Mapping[str, Any]], labels: Sequence[str] = ()) -> None:
    """`labels` name the rows of a sweep, whose runs differ in more than their policy."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("strategy", overflow="fold")
    for heading in ("accuracy % (95% CI)", "SRR", "TPS", "avg tokens", "TFLOPs", "time s"):
        table.add_column(heading, justify="right", no_wrap=True)
    for row, summary in enumerate(summaries):
        strategy = summary["strategy"]
        several = f" {strategy['name']} x{strategy['parameters']['traces']}" if strategy["parameters"] else ""
        low, high = summary["accuracy_interval"]
        table.add_row(
            Text(printable(labels[row] if labels else summary["policy"] + several)),
            f"{summary['accuracy']:.1f} ({low:.1f}-{high:.1f})",
            number(summary["srr"], 2),
            number(summary["tps"], 1),
            number(summary["average_tokens"], 1),
            "-" if summary["tflops"] is None else f"{summary['tflops']:.{'0f' if summary['tflops'] >= 100 else '3g'}}",
            number(summary["seconds"], 1),
        )
    Console(highlight=False, width=None if sys.stdout.isatty() else 1000).print(table)
