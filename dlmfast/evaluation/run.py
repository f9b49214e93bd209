"""One evaluation from start to end: claim the folder, share out the questions, decode, grade, sum up."""

from __future__ import annotations

import contextlib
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
from .folder import FORMAT_VERSION, RUN, SUMMARY, Folder
from .metrics import Totals
from .plan import Plan
from .samples import Trace, build_sample
from .settings import Settings
from .source import Source
from .workers import Workers

if TYPE_CHECKING:
    from .traces import Job, Tracer

Sample = dict[str, Any]

# Batches handed to the decoder at a time. It refills a batch as rows end, so only the last of these runs part empty.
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
        self.asked = 0  # by all workers, in this call
        self._tracer: Tracer | None = None

    def execute(self) -> dict[str, Any]:
        """Returns the summary. Every worker calls this, and they pass through its phases together."""
        with contextlib.ExitStack() as stack:
            configs = self.workers.each(lambda: self._prepare(stack))
            for rank, config in enumerate(configs):
                if keys := [key for key in config if config[key] != configs[0][key]]:
                    raise ValueError(f"workers 0 and {rank} differ in {', '.join(keys)}; give all the same files")
            if self.out is None:
                self._ask(self.plan.indices, totals := Totals(), lambda sample: None)
                return self._summary(totals)

            folder = Folder(self.out, len(self.plan.questions), stack)
            done, totals, summary = self.workers.first(lambda: (*folder.claim(self.plan.config), folder.finished()))
            indices = np.asarray(self.plan.indices)
            left = indices[~done[indices]]
            self.asked = len(left)
            if summary is not None and not len(left):
                return summary
            self.workers.each(lambda: self._check_shared(folder))
            self.workers.each(lambda: self._work(folder, left[self.workers.rank :: self.workers.size], totals))
            return self.workers.first(lambda: self._finish(folder))

    @property
    def tracer(self) -> Tracer:
        if self._tracer is None:
            from .traces import Tracer  # and torch with it, which takes seconds that a mistake need not wait

            self._tracer = Tracer(self.plan)
        return self._tracer

    def _prepare(self, stack: contextlib.ExitStack) -> dict[str, Any]:
        self.plan = Plan(self.settings, self.source, stack)
        return self.plan.config

    def _check_shared(self, folder: Folder) -> None:
        if self.workers.rank and (not (folder.path / RUN).exists() or folder.difference(self.plan.config)):
            raise OSError(f"this worker does not see the first one's {folder.path}; all need one shared folder")

    def _work(self, folder: Folder, mine: np.ndarray, totals: Totals) -> None:
        with folder.journal(self.workers.rank) as append:
            self._ask(mine, totals, append)

    def _finish(self, folder: Folder) -> dict[str, Any]:
        summary = self._summary(folder.merge(self.plan.indices))
        folder.write(SUMMARY, summary)
        return summary

    def _ask(self, indices: Sequence[int] | np.ndarray, totals: Totals, store: Callable[[Sample], None]) -> None:
        if not len(indices):
            return
        strategy, batch, tracer = self.plan.strategy, self.settings.batch_size, self.tracer
        # DeepConf's warm-up traces are stored only with the rest, so no more than a batch of them may wait.
        size = max(batch // strategy.warmup if strategy.warmup else BATCHES * batch // strategy.traces, 1)
        label = self.settings.task + (f" (worker 0 of {self.workers.size})" if self.workers.size > 1 else "")
        shown = self.progress and not self.workers.rank
        with display.progress(label, totals, len(indices)) if shown else contextlib.nullcontext() as show:

            def emit(sample: Sample) -> None:
                store(sample)
                totals.add(sample)
                if show is not None:
                    show()
                if self.on_sample is not None:
                    self.on_sample(sample)

            for start in range(0, len(indices), size):
                self._ask_some(tracer, [int(index) for index in indices[start : start + size]], emit)

    def _ask_some(self, tracer: Tracer, indices: list[int], emit: Callable[[Sample], None]) -> None:
        from .traces import Job

        plan, strategy = self.plan, self.plan.strategy
        origin = {"worker": self.workers.rank, "device": tracer.device}
        questions = {index: plan.questions[index] for index in indices}
        prompts = {index: tracer.encode(plan.prompt(index, questions[index])) for index in indices}
        traces: dict[int, dict[int, Trace]] = {}
        for index, prompt in prompts.items():
            if (cause := tracer.too_long(prompt)) is None:
                traces[index] = {}
            else:
                emit(build_sample(plan, index, questions[index], [], origin, {"kind": "too_long", "message": cause}))

        def finish(job: Job, trace: Trace) -> None:
            traces[job.index][job.trace_id] = trace
            if len(traces[job.index]) == strategy.traces:
                ordered = [trace for _, trace in sorted(traces.pop(job.index).items())]
                emit(build_sample(plan, job.index, questions[job.index], ordered, origin))

        full = strategy.warmup or strategy.traces
        tracer.decode([Job(index, number, prompts[index]) for index in traces for number in range(full)], finish)
        bars = {i: strategy.bar([strategy.weight(t.confidence) for t in warm.values()]) for i, warm in traces.items()}
        later = range(full, strategy.traces)
        tracer.decode([Job(index, number, prompts[index], bars[index]) for index in bars for number in later], finish)

    def _summary(self, totals: Totals) -> dict[str, Any]:
        plan, settings = self.plan, self.settings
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
                "size": plan.size,
                "subset_size": len(plan.indices),
                **{name: None if path is None else str(path) for name, path in files.items()},
            },
            "strategy": {"name": plan.strategy.name, "parameters": plan.strategy.parameters},
            "config": plan.config,
            "config_path": self.config_path,
            "model": {"name": self.source.name, "revision": self.source.revision, **self.tracer.describe_model()},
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
