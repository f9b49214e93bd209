"""A run's folder. Samples are appended as they finish, and whole files are replaced at once, so a kill loses none.

run.json        the configuration; a run that differs from it is refused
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
from typing import Any

import filelock
import numpy as np

from ..utils.files import write_whole
from .metrics import Totals

FORMAT_VERSION = 1
RUN, SAMPLES, SUMMARY = "run.json", "samples.jsonl", "summary.json"
SYNC_SECONDS = 2.0  # a written line survives a kill at once, and a power cut after this long


def read_stored(path: Path, table: str = "config") -> dict[str, Any]:
    """A JSON file of ours, which must hold this table."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        raise ValueError(f"{path} is damaged: it is not valid JSON") from None
    if not isinstance(content, dict) or type(content.get("format_version")) is not int:
        raise ValueError(f"{path} is not a result of dlmfast: it has no format_version")
    if content["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{path} has format {content['format_version']}, from a later release; upgrade dlmfast")
    if not isinstance(content.get(table), dict):
        raise ValueError(f"{path} is damaged: it has no {table}")
    return content


def journals(path: Path) -> list[Path]:
    return [file for file in [path / SAMPLES, *sorted(path.glob("samples.[0-9]*.jsonl"))] if file.is_file()]


def read_samples(file: Path) -> Iterator[tuple[int, int, dict[str, Any] | None]]:
    """Each line's number, offset and sample: None if it is damaged. A last line cut short is left out."""
    with file.open("rb") as lines:
        offset = 0
        for number, line in enumerate(lines, 1):
            if line.endswith(b"\n") and line.strip():
                yield number, offset, _sample(line)
            offset += len(line)


def _sample(line: bytes) -> dict[str, Any] | None:
    try:
        sample = json.loads(line)
        Totals().add(sample)
        return sample if type(sample["index"]) is int and type(sample["correct"]) is bool else None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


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

    def claim(self, config: Mapping[str, Any]) -> tuple[np.ndarray, Totals]:
        """Takes the folder for this run. Returns which rows are done, and their totals."""
        self.hold()
        used = (self.path / SUMMARY).exists() or any(file.stat().st_size for file in journals(self.path))
        if not used:
            if (self.path / RUN).exists():
                read_stored(self.path / RUN)  # refuses another program's file
            self.write(RUN, {"format_version": FORMAT_VERSION, "config": config})
        elif difference := self.difference(config):
            raise ValueError(f"{self.path} holds {difference}; nothing was changed. Choose another folder")
        totals = Totals()
        return self._scan(totals.add, warn=True)[:, 0] >= 0, totals

    def difference(self, config: Mapping[str, Any]) -> str | None:
        """How the stored run differs from this one."""
        record = next((path for name in (RUN, SUMMARY) if (path := self.path / name).exists()), None)
        if record is None:
            return f"a {SAMPLES} with no {RUN}, so its settings are unknown"
        stored = read_stored(record)["config"]
        changes = [
            f"{key.replace('_digest', ' content')} is {stored.get(key)!r} there and {value!r} here"
            for key, value in config.items()
            if stored.get(key) != value
        ]
        return f"a run with another configuration ({'; '.join(changes)})" if changes else None

    def finished(self) -> dict[str, Any] | None:
        """The summary, if it is there and whole."""
        try:
            summary = read_stored(self.path / SUMMARY)
        except (ValueError, FileNotFoundError):
            return None
        return summary if journals(self.path) == [self.path / SAMPLES] else None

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

    def merge(self, indices: Iterable[int]) -> Totals:
        """Puts all workers' samples into samples.jsonl, in order."""
        files, totals = journals(self.path), Totals()
        places = self._scan(totals.add, warn=False)

        def lines() -> Iterator[bytes]:
            with contextlib.ExitStack() as stack:
                opened = [stack.enter_context(file.open("rb")) for file in files]
                for index in indices:
                    number, offset = places[index]
                    if number < 0:
                        raise ValueError(f"question {index} is missing from {self.path}; the same command resumes")
                    opened[number].seek(offset)
                    yield opened[number].readline()

        replace_file(self.path / SAMPLES, lines())
        for file in files:
            if file.name != SAMPLES:
                file.unlink()
        return totals

    def write(self, name: str, content: Mapping[str, Any]) -> None:
        replace_file(self.path / name, [json.dumps(content, indent=2).encode(), b"\n"])

    def _scan(self, add: Callable[[dict[str, Any]], None], warn: bool) -> np.ndarray:
        """For each data row, the journal and the offset of its sample, or -1."""
        places = np.full((self.rows, 2), -1, np.int64)
        for number, file in enumerate(journals(self.path)):
            for line, offset, sample in read_samples(file):
                if sample is None or not 0 <= sample["index"] < self.rows:
                    if warn:
                        warnings.warn(f"{file}, line {line} is damaged; its question is asked again", stacklevel=2)
                elif places[sample["index"], 0] < 0:  # a merge that was cut short leaves some twice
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
