"""A run's folder. Samples are appended as they finish, and whole files are replaced at once, so a kill loses none.

run.json        the config; a run that differs from it is refused
samples.jsonl   the first worker's samples; once the run is finished, all of them in order
samples.N.jsonl worker N's, until then
summary.json    written last
"""

from __future__ import annotations

import contextlib
import json
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import numpy as np

from ..utils.checks import integer
from ..utils.files import read_json, write_whole
from ..utils.limits import MAX_DOCUMENT_LENGTH, MAX_QUESTIONS
from .metrics import Totals
from .schema import FORMAT_VERSION, RunFile, Summary, parse_sample, read
from .upgrade import lacks_digests

if TYPE_CHECKING:
    from .plan import Plan

RUN, SAMPLES, SUMMARY = "run.json", "samples.jsonl", "summary.json"
SYNC_SECONDS = 2.0  # a written line survives a kill at once, and a power cut after this long


def read_config(folder: Path) -> dict[str, Any]:
    """A stored run's config, with what its release did not know filled in."""
    path = next((folder / name for name in (RUN, SUMMARY) if (folder / name).exists()), None)
    if path is None:
        raise ValueError(
            f"{folder} holds a {SAMPLES} with no {RUN}, so its settings are unknown; choose another folder"
        )
    return read(path, RunFile)["config"]


def journals(path: Path) -> list[Path]:
    return [file for file in [path / SAMPLES, *sorted(path.glob("samples.[0-9]*.jsonl"))] if file.is_file()]


def read_samples(
    file: Path, on_damage: Callable[[str], object] = lambda cause: None, rows: int = MAX_QUESTIONS
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each sample, after its offset. An unfinished line is left out, and so is a damaged one, after `on_damage`."""
    with file.open("rb") as stream:
        offset = 0
        for number, line in enumerate(iter(lambda: stream.readline(MAX_DOCUMENT_LENGTH), b""), 1):
            if len(line) == MAX_DOCUMENT_LENGTH:
                raise ValueError(f"{file}, line {number} is longer than the limit of {MAX_DOCUMENT_LENGTH:,} bytes")
            if line.endswith(b"\n") and not line.isspace():
                try:
                    sample = parse_sample(line)
                    integer("index", sample["index"], most=rows - 1)
                except ValueError as error:
                    on_damage(f"{file}, line {number} is damaged: {error}")
                else:
                    yield offset, sample
            offset += len(line)


def replace_file(path: Path, chunks: Iterable[bytes]) -> None:
    try:
        write_whole(path, chunks)
    except OSError as error:
        raise _cannot_write(path, error) from None


def _cannot_write(path: Path, error: OSError) -> OSError:
    return OSError(f"{path} cannot be written: {error.strerror}. Nothing finished is lost; the same command resumes")


class Folder:
    """`rows` is the number of data rows, and `stack` releases the locks."""

    def __init__(self, path: str | os.PathLike[str], rows: int, stack: contextlib.ExitStack) -> None:
        self.path, self.rows, self.stack = Path(path).expanduser(), rows, stack

    def hold(self) -> None:
        """Makes the folder, and keeps other runs out of it."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise OSError(f"{self.path} cannot be made a folder for results: {error.strerror}") from None
        self.stack.enter_context(self._lock(0))
        # A worker on another machine can outlive its run's first worker.
        for lock in self.path.glob(".lock.[1-9]*"):
            with self._lock(int(lock.suffix[1:])):
                pass

    def claim(self, plan: Plan) -> tuple[np.ndarray, Totals]:
        """Takes the folder, if it is empty or holds the start of this run. Returns the rows done, and their totals."""
        self.hold()
        totals = Totals()
        if not (self.path / SUMMARY).exists() and not any(file.stat().st_size for file in journals(self.path)):
            self.begin(plan.config)
            return np.zeros(self.rows, bool), totals

        stored = read_config(self.path)
        plan.keep_prompts_of(stored)
        changes = plan.changes(stored)
        if stored["questions"] > len(plan.indices) and not changes and self._last_row() > plan.indices[-1]:
            changes = [f"questions is {stored['questions']} there and {len(plan.indices)} here; a run can only grow"]
        if changes:
            raise ValueError(
                f"{self.path} holds a run with another configuration ({'; '.join(changes)}); nothing was changed. "
                "Choose another folder"
            )
        if lacks_digests(stored) and (plan.config["policy_digest"] or not plan.source.is_bundled):
            warnings.warn(
                f"{self.path} is from an earlier release, which stored only samples of the model and the policy's "
                "name; those match, so both are taken to be unchanged",
                stacklevel=2,
            )
        return self._scan(totals.add, warn=True)[:, 0] >= 0, totals

    def begin(self, config: Mapping[str, Any]) -> None:
        """Marks the run as unfinished, under this config."""
        # Reading it first refuses another program's file.
        before = read(self.path / RUN, RunFile) if (self.path / RUN).exists() else {}
        self.write(RUN, before | {"format_version": FORMAT_VERSION, "config": config})
        (self.path / SUMMARY).unlink(missing_ok=True)

    def finished(self, totals: Totals) -> dict[str, Any] | None:
        """The summary as it is stored, if it is there, is whole, and sums up these samples."""
        try:
            summary = read(self.path / SUMMARY, Summary)
        except (ValueError, FileNotFoundError):
            return None
        for name, figure in totals.figures().items():
            # Sums of floats depend on their order.
            if not isinstance(figure, float) and name != "accuracy_interval" and summary[name] not in (figure, None):
                return None
        merged = journals(self.path) == [self.path / SAMPLES]
        return read_json(self.path / SUMMARY, MAX_DOCUMENT_LENGTH) if merged else None

    @contextlib.contextmanager
    def journal(self, rank: int) -> Iterator[Callable[[Mapping[str, Any]], None]]:
        """A function that appends a sample to this worker's file."""
        path = self.path / (f"samples.{rank}.jsonl" if rank else SAMPLES)
        with self._lock(rank) if rank else contextlib.nullcontext(), path.open("a+b", buffering=0) as file:
            _drop_torn_line(file)
            synced = time.monotonic()

            def append(sample: Mapping[str, Any]) -> None:
                nonlocal synced
                line = json.dumps(sample).encode() + b"\n"
                try:
                    while line:
                        line = line[file.write(line) :]
                    if time.monotonic() - synced > SYNC_SECONDS:
                        os.fsync(file.fileno())
                        synced = time.monotonic()
                except OSError as error:
                    raise _cannot_write(path, error) from None

            yield append

    def merge(self, indices: Iterable[int], revise: Callable[[dict[str, Any]], dict[str, Any] | None]) -> Totals:
        """Puts all workers' samples into samples.jsonl, in order. `revise` may return a sample to store instead."""
        files, totals = journals(self.path), Totals()
        places = self._scan(lambda sample: None, warn=False)

        def lines() -> Iterator[bytes]:
            with contextlib.ExitStack() as stack:
                opened = [stack.enter_context(file.open("rb")) for file in files]
                for index in indices:
                    number, offset = places[index]
                    if number < 0:
                        raise ValueError(f"question {index} is missing from {self.path}; the same command resumes")
                    opened[number].seek(offset)
                    sample = parse_sample(line := opened[number].readline())
                    revised = revise(sample)
                    totals.add(revised or sample)
                    yield line if revised is None else json.dumps(revised).encode() + b"\n"

        replace_file(self.path / SAMPLES, lines())
        for file in files:
            if file.name != SAMPLES:
                file.unlink()
        return totals

    def write(self, name: str, content: Mapping[str, Any]) -> None:
        replace_file(self.path / name, [json.dumps(content, indent=2).encode(), b"\n"])

    def _last_row(self) -> int:
        return max((sample["index"] for file in journals(self.path) for _, sample in read_samples(file)), default=-1)

    def _scan(self, add: Callable[[dict[str, Any]], None], warn: bool) -> np.ndarray:
        """For each data row, the journal and the offset of its sample, or -1."""

        def on_damage(cause: str) -> None:
            if warn:
                warnings.warn(f"{cause}; its question is asked again", stacklevel=2)

        places = np.full((self.rows, 2), -1, np.int64)
        for number, file in enumerate(journals(self.path)):
            for offset, sample in read_samples(file, on_damage, self.rows):
                if places[sample["index"], 0] < 0:  # a merge that was cut short leaves some twice
                    places[sample["index"]] = number, offset
                    add(sample)
        return places

    @contextlib.contextmanager
    def _lock(self, rank: int) -> Iterator[None]:
        # The system drops the lock with its process, so a killed run leaves none behind.
        lock = filelock.FileLock(self.path / f".lock.{rank}")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise ValueError(f"another run is writing to {self.path}; wait for it, or choose another folder") from None
        except NotImplementedError:
            raise OSError(f"the file system of {self.path} has no locks (flock); choose a folder elsewhere") from None
        try:
            yield
        finally:
            lock.release()


def _drop_torn_line(file: Any) -> None:
    end = keep = file.seek(0, os.SEEK_END)
    while keep:
        start = file.seek(max(keep - 65536, 0))
        keep = start + file.read(keep - start).rfind(b"\n") + 1
        if keep > start:
            break
    if keep < end:
        file.truncate(keep)
