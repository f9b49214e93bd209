"""One evaluation from start to end: claim the folder, share out the questions, decode, grade, sum up."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import os
import platform
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import __version__
from . import display
from .folder import FORMAT_VERSION, RUN, SUMMARY, Folder, read_config
from .metrics import Totals
from .plan import Plan
from .samples import Trace, build_sample, regraded
from .settings import Settings
from .source import Source
from .workers import Workers

if TYPE_CHECKING:
    from .traces import Tracer

Sample = dict[str, Any]

# Batches given to the engine at a time. It refills a batch as requests end, so only the last one is partly empty.
BATCHES = 16


@dataclass
class Run:
    settings: Settings
    source: Source
    out: str | os.PathLike[str] | None
    workers: Workers = Workers()  # noqa: RUF009  (it is frozen)
    progress: bool = False
    on_sample: Callable[[Sample], object] | None = None
    config_path: str | None = None

    def __post_init__(self) -> None:
        self.asked = 0  # the questions that all workers decoded in this call
        self.totals = Totals()  # of all the run's samples, once it has ended

    def execute(self) -> dict[str, Any]:
        """Returns the summary. Every worker calls this, and they pass through its phases together."""
        with contextlib.ExitStack() as stack:
            configs = self.workers.each(lambda: self._prepare(stack))
            for rank, config in enumerate(configs):
                if keys := [key for key in config if config[key] != configs[0][key]]:
                    raise ValueError(f"workers 0 and {rank} differ in {', '.join(keys)}; give all the same files")
            if self.out is None:
                self._ask(self.plan.indices, lambda sample: None)
                return self._summary()

            folder = Folder(self.out, len(self.plan.questions), stack)
            done, self.totals = self.workers.first(lambda: folder.claim(self.plan))
            indices = np.asarray(self.plan.indices)
            left = indices[~done[indices]]
            self.asked = len(left)
            if not len(left) and (summary := self.workers.first(lambda: self._stored_summary(folder))):
                return summary
            # A finished run that is to be extended keeps its summary until the model has loaded.
            self.workers.each(lambda: self._get_ready(folder))
            self.workers.first(lambda: folder.begin(self.plan.config))
            self.workers.each(lambda: self._work(folder, left[self.workers.rank :: self.workers.size]))
            summary, self.totals = self.workers.first(lambda: self._finish(folder))
            return summary

    @property
    def failure(self) -> str | None:
        """Why a run that has ended measured nothing, or None."""
        kinds = " or ".join(self.totals.errors)
        return f"every sample failed ({kinds}); samples.jsonl has each error" if self.totals.all_failed else None

    @functools.cached_property
    def tracer(self) -> Tracer:
        from .traces import Tracer  # and torch with it, which takes seconds that a refusal need not wait for

        return Tracer(self.plan)

    def _prepare(self, stack: contextlib.ExitStack) -> dict[str, Any]:
        self.plan = Plan(self.settings, self.source, stack)
        return self.plan.config

    def _stored_summary(self, folder: Folder) -> dict[str, Any] | None:
        summary, stored = folder.finished(self.totals), read_config(folder.path)
        if summary is None or stored["questions"] != len(self.plan.indices):
            return None
        if stored["batch_size"] != self.settings.batch_size:
            warnings.warn(f"this run is finished, and its speed is that of batch {stored['batch_size']}", stacklevel=2)
        if stored["grader_version"] != self.plan.task.grader_version:
            warnings.warn(
                f"an earlier release graded this run; delete {folder.path / SUMMARY} to have it graded again",
                stacklevel=2,
            )
        return summary

    def _get_ready(self, folder: Folder) -> None:
        if self.workers.rank:
            claimed = (folder.path / RUN).exists() or (folder.path / SUMMARY).exists()
            if claimed:
                self.plan.keep_prompts_of(read_config(folder.path))
            if not claimed or self.plan.changes(read_config(folder.path)):
                raise OSError(f"this worker does not see the first one's {folder.path}; all need one shared folder")
        _ = self.tracer

    def _work(self, folder: Folder, mine: np.ndarray) -> None:
        with folder.journal(self.workers.rank) as append:
            self._ask(mine, append)

    def _finish(self, folder: Folder) -> tuple[dict[str, Any], Totals]:
        self.totals = folder.merge(self.plan.indices, lambda sample: regraded(self.plan, sample))
        folder.write(SUMMARY, summary := self._summary())
        return summary, self.totals

    def _ask(self, indices: Sequence[int] | np.ndarray, store: Callable[[Sample], None]) -> None:
        if not len(indices):
            return
        strategy, batch, tracer = self.plan.strategy, self.settings.batch_size, self.tracer
        # A sample is stored only when all its traces have ended, so at most one batch of warm-up traces may wait.
        size = max(batch // strategy.warmup if strategy.warmup else BATCHES * batch // strategy.traces, 1)
        label = self.settings.task + (f" (worker 0 of {self.workers.size})" if self.workers.size > 1 else "")
        shown = self.progress and not self.workers.rank
        with display.progress(label, self.totals, len(indices)) if shown else contextlib.nullcontext() as show:

            def emit(sample: Sample) -> None:
                store(sample)
                self.totals.add(sample)
                if show is not None:
                    show()
                if self.on_sample is not None:
                    self.on_sample(sample)

            for start in range(0, len(indices), size):
                self._ask_some(tracer, [int(index) for index in indices[start : start + size]], emit)

    def _ask_some(self, tracer: Tracer, indices: list[int], emit: Callable[[Sample], None]) -> None:
        from .traces import TraceRequest

        plan, strategy = self.plan, self.plan.strategy
        origin = {"worker": self.workers.rank, "device": tracer.device}
        questions = {index: plan.questions[index] for index in indices}
        prompts = {index: tracer.encode(plan.prompter.prompt(index, questions[index])) for index in indices}
        traces: dict[int, dict[int, Trace]] = {}
        for index, prompt in prompts.items():
            if (cause := tracer.too_long(prompt)) is None:
                traces[index] = {}
            else:
                emit(build_sample(plan, index, questions[index], [], origin, {"kind": "too_long", "message": cause}))

        def finish(asked: TraceRequest, trace: Trace) -> None:
            traces[asked.index][asked.trace_id] = trace
            if len(traces[asked.index]) == strategy.traces:
                ordered = [trace for _, trace in sorted(traces.pop(asked.index).items())]
                emit(build_sample(plan, asked.index, questions[asked.index], ordered, origin))

        # DeepConf's warm-up traces run in full and set the bar for the later ones. Other strategies have no later ones.
        full = strategy.warmup or strategy.traces
        tracer.decode([TraceRequest(i, number, prompts[i]) for i in traces for number in range(full)], finish)
        bars = {i: strategy.bar([strategy.weight(t.confidence) for t in warm.values()]) for i, warm in traces.items()}
        later = range(full, strategy.traces)
        tracer.decode([TraceRequest(i, number, prompts[i], bars[i]) for i in bars for number in later], finish)

    def _summary(self) -> dict[str, Any]:
        plan, settings, totals = self.plan, self.settings, self.totals
        if totals.errors:
            kinds = ", ".join(f"{count} {kind}" for kind, count in totals.errors.items())
            warnings.warn(
                f"{totals.errors.total()} of {totals.questions} samples have an error ({kinds})", stacklevel=2
            )
        files = {name: getattr(settings, name) for name in ("shots_file", "system_file")}
        libraries = [
            "torch",
            "transformers",
            *(["math-verify", "antlr4-python3-runtime"] * (plan.task.name == "math500")),
        ]
        return {
            "format_version": FORMAT_VERSION,
            "task": settings.task,
            "protocol": settings.protocol,
            "policy": plan.config["policy"],
            **totals.figures(),
            "dataset": {
                "source": plan.questions.source,
                "size": len(plan.test_rows),
                "subset_size": len(plan.indices),
                **{name: None if path is None else str(path) for name, path in files.items()},
            },
            "strategy": {"name": plan.strategy.name, "parameters": plan.strategy.parameters},
            "config": plan.config,
            "config_path": self.config_path,
            "model": {"name": self.source.name, "revision": self.source.loading.revision}
            | self.tracer.describe_model(),
            "hardware": {
                "devices": sorted(totals.devices),
                "backends": sorted(totals.backends),
                "platform": f"{platform.system()} {platform.machine()}",
            },
            "workers": {str(rank): count for rank, count in sorted(totals.workers.items())},
            "versions": {
                "dlmfast": __version__,
                "python": platform.python_version(),
                **{name: importlib.metadata.version(name) for name in libraries},
            },
            "seed": settings.seed,
        }
