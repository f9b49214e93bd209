"""Runs a grid. Each run has a folder of its own, and sweep.json lists them, so that a report knows what is missing."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..evaluation import schema, upgrade
from ..evaluation.config import dtype_name
from ..evaluation.folder import RUN, SUMMARY, Folder, journals, read_config
from ..evaluation.metrics import Totals
from ..evaluation.questions import GENERATED
from ..evaluation.run import Run
from ..evaluation.settings import DEFAULTS, is_file
from ..evaluation.source import Source
from ..evaluation.tasks import TASKS
from ..evaluation.workers import WorkerLost, Workers
from ..options import DEFAULT_POLICY
from ..utils.checks import describe_error
from ..utils.files import open_binary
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
            [entry.settings.task, entry.values.get("policy", DEFAULT_POLICY)]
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


def check_files(entries: Sequence[Entry]) -> None:
    """Refuses a sweep that names a file which cannot be read, or a model's folder that is missing."""
    named = ((key, getattr(entry.settings, key)) for entry in entries for key in DEFAULTS)
    errors = []
    for path in dict.fromkeys(value for key, value in named if is_file(key, value)):
        try:
            with open_binary(path):
                pass
        except OSError as error:
            errors.append(str(error))
    names = (name for entry in entries for name in (entry.model, entry.loading.adapter, entry.loading.tokenizer))
    for name in dict.fromkeys(filter(None, names)):
        # No name on the hub starts like this, or has two slashes.
        if (name.startswith((".", "/", "~")) or name.count("/") > 1) and not Path(name).expanduser().is_dir():
            errors.append(f"{name} is not a folder")
    if errors:
        raise OSError("; ".join(errors))


def find_earlier(entries: Sequence[Entry], out: Path, file: str) -> dict[str, str]:
    """For each run that has no folder in `out` yet, the folder of a run that it continues, if there is one.

    That run has fewer questions, or stopped unfinished at another batch size, and neither this sweep nor another
    sweep file than `file` still lists it. A run stored under another spelling of its dtype keeps its folder.
    """
    index = _read_index(out)["runs"]
    free = {path.parent.name for path in out.glob(f"*/{RUN}")} - {entry.folder for entry in entries}
    variants = set()
    for name in free:
        with contextlib.suppress(ValueError, OSError):  # a damaged run stays
            config = read_config(out / name)
            variants.add((config["questions"], config["batch_size"]))

    earlier = {}
    for entry in [entry for entry in entries if not (out / entry.folder).exists()]:
        for name, batch_size, dtype in _earlier_names(entry, sorted(variants, reverse=True)):
            if name in free and name == entry.folder_with({"dtype": dtype}):
                entry.folder = name
                break
            others = index.get(name, {}).get("ablations", {}).keys() - {file}
            if (
                name in free
                and not others
                and (batch_size == entry.settings.batch_size or state(out / name) == "started")
            ):
                earlier[entry.folder] = name
                break
        free -= {entry.folder, earlier.get(entry.folder)}
    return earlier


def _earlier_names(entry: Entry, variants: Sequence[tuple[int, int]]) -> Iterator[tuple[str, int, str]]:
    """The folders that this run would have had with each stored number of questions and batch size."""
    settings, own = entry.settings, entry.loading.dtype
    generated = TASKS[settings.task].generates and settings.data is None
    dtypes = [dtype for dtype in (own, *upgrade.FOLDER_DTYPES) if dtype_name(dtype) == own]
    for (questions, batch_size), dtype in itertools.product(variants, dtypes):
        if questions <= (settings.limit or (GENERATED if generated else questions)):
            for limit in (settings.limit, questions, None):
                yield entry.folder_with({"limit": limit, "batch_size": batch_size, "dtype": dtype}), batch_size, dtype


def _read_index(out: Path) -> dict[str, Any]:
    if not (out / INDEX).exists():
        return {"format_version": schema.FORMAT_VERSION, "runs": {}}
    try:
        return schema.read(out / INDEX, schema.SweepIndex)
    except ValueError as error:
        raise ValueError(f"{error}. It holds no results: move it away, and the sweep writes a new one") from None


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
    finished: list[tuple[str, Totals]] = field(default_factory=list)  # label and figures
    failed: list[tuple[str, str]] = field(default_factory=list)  # label and cause

    def execute(self) -> None:
        self.workers.each(self._check_graders)
        device = self.workers.each(lambda: self.workers.device(self.device))[self.workers.rank]
        runs = list(enumerate(zip(self.entries, labels(self.entries), strict=True), 1))
        with contextlib.ExitStack() as stack:
            self.folder = Folder(self.out, 0, stack)
            for entry, folder in zip(self.entries, self.workers.first(self._open), strict=True):
                entry.folder = folder
            for (model, loading), group in itertools.groupby(runs, lambda run: (run[1][0].model, run[1][0].loading)):
                source = Source(model, dataclasses.replace(loading, device=device))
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
            run.execute()
            if (cause := run.failure) is None:
                self.finished.append((label, run.totals))
            if not run.asked:
                self._say("finished already")
        except WorkerLost:
            raise
        except Exception as error:  # a user's policy may raise anything, and the other runs are still worth having
            cause = describe_error(error) or " ".join(f"{type(error).__name__}: {error}".split())
        if cause is not None:
            self.failed.append((label, cause))
            self._say(f"failed: {cause}")
        self.workers.first(lambda: self._record(entry, cause))

    def _check_graders(self) -> None:
        """A missing flag, extra or sandbox would fail many runs, and perhaps hours from now."""
        for task, grading in dict.fromkeys((entry.settings.task, entry.settings.grading) for entry in self.entries):
            TASKS[task](dataclasses.replace(grading, run_code=self.run_code, sandbox=self.sandbox)).close()

    def _open(self) -> list[str]:
        """Takes the folder, and writes the index. Returns each run's folder."""
        self.folder.hold()
        self.index = _read_index(self.folder.path)
        file, before = Path(self.config_path).name, self.index["runs"]
        for name, earlier in find_earlier(self.entries, self.folder.path, file).items():
            (self.folder.path / earlier).rename(self.folder.path / name)
        # Several sweep files may share a folder. A run is dropped only if no other file has it and it has no samples.
        runs = self.index["runs"] = {
            name: run
            for name, run in before.items()
            if run["ablations"].keys() != {file} or state(self.folder.path / name) != "new"
        }
        for entry, label in zip(self.entries, labels(self.entries), strict=True):
            run = before.get(entry.folder, {})
            ablations = run.get("ablations", {}) | {file: sorted(entry.ablations)}
            runs[entry.folder] = run | {"label": label, "ablations": ablations, "error": None}
        self.folder.write(INDEX, self.index)
        return [entry.folder for entry in self.entries]

    def _record(self, entry: Entry, cause: str | None) -> None:
        if cause is not None:
            self.index["runs"][entry.folder]["error"] = cause
            self.folder.write(INDEX, self.index)

    def _say(self, line: str) -> None:
        if not self.workers.rank:
            print(printable(line), file=sys.stderr, flush=True)
