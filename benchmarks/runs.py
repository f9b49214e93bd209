"""Adds records to a file of results, and reads them back by the run that took them.

A file's header describes the run that began it. A record that another machine, commit or day added has its own
header under "run", so a few cases can be measured again without giving their figures to the wrong processor.
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from targets import Record

from dlmfast.bench.store import Store, read

Run = dict[str, Any]

HERE = Path(__file__).resolve().parent
HEADER = ("date", "commit", "hardware", "versions")


class Recorder:
    def __init__(self, path: Path) -> None:
        self.store = Store(path, HERE, append=True)
        with tempfile.TemporaryDirectory() as scratch:
            self.header = header(Store(Path(scratch, "new.json"), HERE).content)

    def add(self, record: Record) -> None:
        """Replaces an earlier record of the same case."""
        content = self.store.content
        content["records"] = [each for each in content["records"] if case_of(each) != case_of(record)]
        self.store.add(record if self.header == header(content) else {**record, "run": self.header})


def header(run: Run) -> Run:
    return {name: run[name] for name in HEADER}


def case_of(record: Record) -> dict[str, str | int]:
    """The facts that say what was measured. The figures are floats, lists and dicts."""
    return {name: value for name, value in record.items() if isinstance(value, str | int)}


def stored_runs(folder: Path) -> dict[str, Run]:
    """By the file's name. The runs that added to `cpu.json` are `cpu-2`, `cpu-3` and so on."""
    runs = {}
    for path in sorted(set(folder.glob("*.json")) - {folder / "summary.json"}):
        content, headers = read(path), []
        for record in content["records"]:
            own = record.get("run", header(content))
            if own not in headers:
                headers.append(own)
            name = path.stem if own == headers[0] else f"{path.stem}-{headers.index(own) + 1}"
            runs.setdefault(name, {**own, "records": []})["records"].append(record)
    return runs
