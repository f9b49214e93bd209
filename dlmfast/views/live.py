"""The live view: masks turn into tokens, coloured by their confidence."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING

from rich.console import Console
from rich.live import Live
from rich.progress import Progress
from rich.text import Text

from .pieces import END, Pieces

if TYPE_CHECKING:
    from ..engine.result import Step

MASK = "░"
COLOURS = [(0.9, "green"), (0.6, "yellow"), (0.0, "red")]


def render(step: Step, count: int, pieces: Pieces, breaks: Collection[int] = ()) -> Text:
    """The step's first row. Built from Text parts, so that nothing in a token is read as markup."""
    text = Text()
    columns = zip(*(grid[0].tolist() for grid in (step.tokens, step.confidence, step.committed)), strict=True)
    for position, (token, confidence, new) in enumerate(columns):
        if token == pieces.mask_id:
            text.append("\n" if position in breaks else MASK, "dim")
        elif pieces[token] == END or not confidence:
            text.append(pieces[token], "dim" if pieces[token] == END else "")
        else:
            colour = next(name for least, name in COLOURS if confidence >= least)
            text.append(pieces[token], f"{colour} reverse" if new and not step.done[0] else colour)
    phase = f", {step.phases[0]}" if step.phases[0] else ""
    text.append(f"\npass {count}{phase}; confidence", "dim")
    for least, colour in COLOURS:
        text.append(f" ≥{least:g}", colour)
    return text


@contextlib.contextmanager
def watch(console: Console, pieces: Pieces, breaks: Collection[int] = ()) -> Iterator[Callable[[Step], None]]:
    """An `on_step` that keeps the view current. rich draws on its own clock, so decoding does not wait for it.

    A replay knows at which positions the lines will end, and gives them as `breaks` to hold the layout still.
    """
    latest: Step | None = None
    count = 0

    def on_step(step: Step) -> None:
        nonlocal latest, count
        latest, count = step, count + 1

    def frame() -> Text:
        return Text() if latest is None else render(latest, count, pieces, breaks)

    with Live(console=console, get_renderable=frame, refresh_per_second=12, redirect_stdout=False):
        yield on_step


@contextlib.contextmanager
def count(console: Console, rows: int) -> Iterator[Callable[[Step], None]]:
    """For many prompts: an `on_step` that shows how many are done."""
    with Progress(console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(f"{rows} prompts", total=rows)
        yield lambda step: bar.advance(task, sum(step.done))
