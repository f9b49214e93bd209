"""The progress bar, on stderr, and the table of results, on stdout."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from ..utils.text import printable
from .metrics import Totals, rates

LOG_SECONDS = 30  # between lines, when stderr is a file
# By heading: the summary's field, and its format. A narrow terminal gets only the first ones.
_COLUMNS = {
    "tokens/pass": ("tokens_per_forward", ".2f"),
    "tokens/s": ("answer_tps", ".1f"),
    "cut off": ("cut_off", "d"),
    "SRR": ("srr", ".2f"),
    "TPS": ("tps", ".1f"),
    "avg tokens": ("average_tokens", ".1f"),
    "TFLOPs": ("tflops", ".4g"),
    "time s": ("seconds", ".1f"),
}


@contextlib.contextmanager
def progress(label: str, totals: Totals, left: int) -> Iterator[Callable[[], None]]:
    """A function to call after each sample that is added to `totals`."""
    before, total = totals.questions, totals.questions + left

    def figures() -> str:
        padded, answer = (number(rates(totals.sums)[name], 1) for name in ("tps", "answer_tps"))
        return f"accuracy {totals.accuracy:.1f}%  TPS {padded} padded, {answer} tokens/s"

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


def print_table(rows: Sequence[tuple[str, Totals]]) -> None:
    """A row for each run, with its label."""
    console = Console(highlight=False, width=None if sys.stdout.isatty() else 1000)
    room = console.width - max(len(label) for label, _ in rows) - len("  accuracy % (95% CI)")
    columns = dict(list(_COLUMNS.items())[: max(room // 10, 3)])  # a column takes about ten characters
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("strategy", overflow="fold")
    for heading in ("accuracy % (95% CI)", *columns):
        table.add_column(heading, justify="right", no_wrap=True)
    for label, totals in rows:
        figures = totals.figures()
        cells = ["-" if figures[name] is None else format(figures[name], form) for name, form in columns.values()]
        table.add_row(
            Text(printable(label)),
            "{:.1f} ({:.1f}-{:.1f})".format(totals.accuracy, *figures["accuracy_interval"]),
            *cells,
        )
    console.print(table)
    padded = " SRR and TPS also count end-token padding." if "SRR" in columns else ""
    print(f"tokens/pass and tokens/s count answer tokens.{padded}")
    if cut_off := sum(totals.sums["cut_off"] for _, totals in rows):
        answers = sum(totals.sums["traces"] for _, totals in rows)
        print(f"{cut_off} of {answers} answers were cut off by gen_length; a larger --gen-length lets them finish.")
