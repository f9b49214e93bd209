"""The live view: masks turn into tokens, coloured by their confidence."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING

from rich.console import Console
from rich.live import Live
from rich.text import Text

from .pieces import END, MASK, Pieces

if TYPE_CHECKING:
    from ..engine.result import Step

# The least confidence of each colour.
COLOURS = [(0.9, "green"), (0.6, "yellow"), (0.0, "red")]


def render(step: Step, passes: int, pieces: Pieces, breaks: Collection[int] = ()) -> Text:
    """Draws the step's first row. It appends plain strings, so rich never reads a token as markup."""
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
    text.append(f"\npass {passes}{phase}; confidence", "dim")
    for least, colour in COLOURS:
        text.append(f" ≥{least:g}", colour)
    return text


@contextlib.contextmanager
def watch(
    console: Console, pieces: Pieces, breaks: Collection[int] = (), transient: bool = False
) -> Iterator[Callable[[Step], None]]:
    """Yields an `on_step` callback that updates the view. rich draws from its own thread, so decoding never waits.

    `breaks` are the positions that will hold a newline. A replay knows them, and passes them so that the lines do not
    move. A `transient` view is erased at the end.
    """
    latest: Step | None = None
    passes = 0

    def on_step(step: Step) -> None:
        nonlocal latest, passes
        latest, passes = step, passes + 1

    def frame() -> Text:
        return Text() if latest is None else render(latest, passes, pieces, breaks)

    with Live(console=console, get_renderable=frame, refresh_per_second=12, transient=transient, redirect_stdout=False):
        yield on_step


def watch_stderr(
    pieces: Pieces, enabled: bool = True, transient: bool = False
) -> contextlib.AbstractContextManager[Callable[[Step], None] | None]:
    """`watch` on stderr if that is a terminal. Otherwise the callback is None."""
    if not (enabled and sys.stderr.isatty()):
        return contextlib.nullcontext()
    return watch(Console(stderr=True), pieces, transient=transient)
