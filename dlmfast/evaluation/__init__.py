"""Accuracy and speed on a task. docs/evaluation.md is the manual."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from ..options import LoadConfig, options_of
from ..utils.checks import one_of

__all__ = ["evaluate"]


def evaluate(
    task: str,
    model: Any = None,
    *,
    out: str | os.PathLike[str] | None = None,
    progress: bool = False,
    on_sample: Callable[[dict[str, Any]], object] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Evaluates a model on a task, and returns what summary.json holds.

    `model` is a folder, a name on the hub, a loaded (model, tokenizer), or None or "bundled" for the bundled one. With
    `out` the results are stored in that folder, and the same call resumes a run that was cut short. `on_sample` gets
    each new line of samples.jsonl as a dict. `settings` are the flags of `dlmfast eval`, which include the keywords of
    `load`, `Engine` and `Engine.add`.
    """
    # Imported here, so that `dlmfast eval --help` does not wait for numpy and rich.
    from .run import Run
    from .settings import DEFAULTS, Settings
    from .source import Source

    for name in settings:
        one_of("setting", name, [*DEFAULTS, *options_of(LoadConfig)])
    if on_sample is not None and not callable(on_sample):
        raise ValueError(f"on_sample must be callable, not {on_sample!r}")
    if not isinstance(out, str | os.PathLike | None):
        raise ValueError(f"out must be the path of a folder, not {out!r}")
    one_of("progress", progress, (True, False, None))
    source = Source(
        model, LoadConfig(**{name: settings.pop(name) for name in options_of(LoadConfig) & settings.keys()})
    )
    return Run(Settings(task=task, **settings), source, out, progress=progress, on_sample=on_sample).execute()
