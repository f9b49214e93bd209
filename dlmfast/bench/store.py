"""Benchmark results on disk: one JSON file for one run on one machine."""

from __future__ import annotations

import datetime
import json
import os
import subprocess
from pathlib import Path
from typing import Any

from ..diagnostics import machine
from ..utils.files import write_whole

FORMAT, VERSION = "dlmfast-benchmarks", 1


class Store:
    """Rewritten whole after each record, so that a run which is cut short keeps what it has measured."""

    def __init__(self, path: Path, checkout: Path | None = None, append: bool = False) -> None:
        self.path = path
        if path.exists() and not append:
            raise FileExistsError(f"{path} exists; choose another file, or delete it")
        self.content = read(path) if path.exists() else _header(checkout)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    def add(self, record: dict[str, Any]) -> None:
        self.content["records"].append(record)
        self._write()

    def _write(self) -> None:
        # One record a line, so that a diff shows which changed.
        header = json.dumps({**self.content, "records": None}, indent=1).removesuffix("null\n}")
        lines = ",\n".join(map(json.dumps, self.content["records"]))
        write_whole(self.path, [f"{header}[\n{lines}\n]}}\n".encode()])


def read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f"{path} is not a file of dlmfast benchmarks")
    if content.get("version") != VERSION:
        raise ValueError(f"{path} has format version {content.get('version')}, and this release reads {VERSION}")
    return content


def _header(checkout: Path | None) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": VERSION,
        "date": datetime.date.today().isoformat(),
        "commit": checkout and _commit(checkout),
        "hardware": machine.hardware(),
        "versions": machine.versions(),
        "records": [],
    }


def _commit(checkout: Path) -> str | None:
    """None for a copy without git's files; DLMFAST_COMMIT then says what it was copied from."""
    try:
        command = ["git", "-C", str(checkout), "rev-parse", "--short", "HEAD"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return os.environ.get("DLMFAST_COMMIT")
