"""Runs a grid. Each run has a folder of its own, and sweep.json lists them, so that a report knows what is missing."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..evaluation.folder import FORMAT_VERSION, SUMMARY, Folder, journals, read_stored
from ..evaluation.run import Run
from ..evaluation.source import Source
from ..evaluation.tasks import TASKS
from ..evaluation.workers import WorkerLost, Workers
from ..utils.text import printable
from .grid import Entry

INDEX = "sweep.json"


def labels(entries: Sequence[Entry]) -> list[str]:
    """Each run's task and policy, and what else tells it from its task's other runs."""
    seen: dict[tuple[str, str], set[Any]] = {}
    keys = dict.fromkeys(key for entry in entries for key in entry.values if key not in ("task", "policy"))
    for entry, key in itertools.product(entries, keys):
        seen.setdefault((entry.settings.task, key), set()).add(entry.values.get(key))
    return [
        " ".join(
            [entry.settings.task, entry.values.get("policy", "dico")]
            + [
                f"{key}={entry.values[key]}"
                for key in keys
                if key in entry.values and len(seen[entry.settings.task, key]) > 1
            ]
        )
        for entry in entries
    ]


def state(folder: Path) -> str:
    return "finished" if (folder / SUMMARY).exists() else "started" if journals(folder) else "new"


def read_index(path: Path) -> dict[str, dict[str, Any]]:
    """By folder: the run's `label`, its last `error`, and its `ablations` in each sweep file that has it."""
    runs = read_stored(path, "runs")["runs"]
    try:
        whole = all(
            isinstance(name, str) for run in runs.values() for names in run["ablations"].values() for name in names
        )
    except (LookupError, TypeError, AttributeError):
        whole = False
    if not whole:
        raise ValueError(f"{path} is damaged: a run's entry is incomplete")
    return runs


@dataclass
class Sweep:
    entries: Sequence[Entry]
    out: str
    config_path: str
    workers: Workers
    device: str
    run_code: bool
    sandbox: bool
    before_loading: Callable[[], object]
    finished: list[tuple[str, dict[str, Any]]] = field(default_factory=list)  # label and summary
    failed: list[tuple[str, str]] = field(default_factory=list)  # label and cause

    def execute(self) -> None:
        self.workers.each(self._check_graders)
        device = self.workers.each(lambda: self.workers.device(self.device))[self.workers.rank]
        runs = list(enumerate(zip(self.entries, labels(self.entries), strict=True), 1))
        with contextlib.ExitStack() as stack:
            self.folder = Folder(self.out, 0, stack)
            self.workers.first(self._open)
            for (model, dtype, revision), group in itertools.groupby(runs, lambda run: run[1][0].loading):
                source = Source(model, device, dtype, revision)
                source.before_loading = self.before_loading
                for number, (entry, label) in group:
                    self._say(f"[{number}/{len(runs)}] {label}")
                    self._run(entry, label, source)
                # The next model needs this one's memory.
                source.loaded = None
                gc.collect()

    def _run(self, entry: Entry, label: str, source: Source) -> None:
        settings = dataclasses.replace(entry.settings, run_code=self.run_code, sandbox=self.sandbox)
        out, cause = self.folder.path / entry.folder, None
        try:
            run = Run(settings, source, out, self.workers, progress=True, config_path=self.config_path)
            self.finished.append((label, run.execute()))
            if not run.asked:
                self._say("finished already")
        except WorkerLost:
            raise
        except Exception as error:  # a user's policy may raise anything, and the other runs are still worth having
            kind = "" if isinstance(error, ValueError | OSError) else f"{type(error).__name__}: "
            self.failed.append((label, cause := kind + " ".join(str(error).split())))
            self._say(f"failed: {cause}")
        self.workers.first(lambda: self._record(entry, cause))

    def _check_graders(self) -> None:
        """A missing flag, extra or sandbox would fail many runs, and perhaps hours from now."""
        for task, grading in dict.fromkeys((entry.settings.task, entry.settings.grading) for entry in self.entries):
            TASKS[task](dataclasses.replace(grading, run_code=self.run_code, sandbox=self.sandbox)).close()

    def _open(self) -> None:
        self.folder.hold()
        path = self.folder.path / INDEX
        file, before = Path(self.config_path).name, {}
        try:
            before = read_index(path) if path.exists() else {}
        except ValueError as error:
            raise ValueError(f"{error}. It holds no results: move it away, and the sweep writes a new one") from None
        # Several files may share a folder. Only what this one alone planned earlier, and never began, is forgotten.
        self.index = {
            name: run
            for name, run in before.items()
            if run["ablations"].keys() != {file} or state(self.folder.path / name) != "new"
        }
        for entry, label in zip(self.entries, labels(self.entries), strict=True):
            ablations = before.get(entry.folder, {}).get("ablations", {}) | {file: sorted(entry.ablations)}
            self.index[entry.folder] = {"label": label, "ablations": ablations, "error": None}
        self._write()

    def _record(self, entry: Entry, cause: str | None) -> None:
        if cause is not None:
            self.index[entry.folder]["error"] = cause
            self._write()

    def _write(self) -> None:
        self.folder.write(INDEX, {"format_version": FORMAT_VERSION, "runs": self.index})

    def _say(self, line: str) -> None:
        if not self.workers.rank:
            print(printable(line), file=sys.stderr, flush=True)
