"""Accuracy and speed on a task. docs/evaluation.md is the manual."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from typing import Any

from ..utils.checks import one_of

__all__ = ["evaluate"]


def evaluate(
    task: str,
    model: Any = None,
    *,
    out: str | os.PathLike[str] | None = None,
    device: Any = "auto",
    dtype: Any = "auto",
    revision: str | None = None,
    progress: bool = False,
    on_sample: Callable[[dict[str, Any]], object] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Evaluates a model on a task, and returns what summary.json holds.

    `model` is a folder, a name on the hub, a loaded (model, tokenizer), or None for the bundled one. With `out` the
    results are stored in that folder, and the same call resumes a run that was cut short. `on_sample` gets each new
    line of samples.jsonl as a dict. `settings` are the flags of `dlmfast eval`: data, limit, protocol, shots,
    shots_file, system_file, chat, policy, strategy, gen_length, block_length, cache, temperature, top_p, top_k,
    cfg_scale, seed, batch_size, backend, graphs, run_code, sandbox and grader_timeout.
    """
    # Imported here, so that `dlmfast eval --help` does not wait for numpy and rich.
    from .run import Run
    from .settings import Settings
    from .source import Source

    for name in settings:
        one_of("setting", name, [field.name for field in dataclasses.fields(Settings)])
    source = Source(model, device, dtype, revision)
    return Run(Settings(task, **settings), source, out, progress=progress, on_sample=on_sample).execute()
