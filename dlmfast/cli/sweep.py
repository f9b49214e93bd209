"""`dlmfast sweep`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..utils.text import printable
from . import grade, options

if TYPE_CHECKING:
    from ..experiments.grid import Overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a TOML or YAML file")
    parser.add_argument("--out", metavar="DIR", help="for a folder for each run; the same command resumes there")
    parser.add_argument("--dry-run", action="store_true", help="check the files and list the runs, but start none")
    parser.add_argument("--device", default="auto", help="auto (the GPU if there is one), cpu, cuda, cuda:1, ...")
    group = parser.add_argument_group("changes to the file")
    group.add_argument("--limit", type=int, metavar="N", help="only the first N questions of each run")
    group.add_argument(
        "--model", action="append", default=[], metavar="[NAME=]M", help="use M for every model, or for the file's NAME"
    )
    group.add_argument(
        "--set", action="append", default=[], metavar="[TASK.]KEY=VALUE", help="set a key in all runs, or in one task's"
    )
    grade.add_code_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from ..evaluation.display import print_table
    from ..evaluation.workers import joined
    from ..experiments.grid import read_grid
    from ..experiments.sweep import Sweep, check_files, find_earlier, labels, state

    if arguments.out is None and not arguments.dry_run:
        raise ValueError("--out DIR is needed for the results, or --dry-run to list the runs")
    entries = read_grid(arguments.config, _overrides(arguments))
    if arguments.dry_run:
        check_files(entries)
        out = None if arguments.out is None else Path(arguments.out).expanduser()
        earlier = find_earlier(entries, out, Path(arguments.config).name) if out else {}
        for entry, label in zip(entries, labels(entries), strict=True):
            done = "started" if entry.folder in earlier else state(out / entry.folder) if out else "new"
            print(printable(f"{done}\t{label}\t{entry.folder}"))
        print(f"{len(entries)} runs", file=sys.stderr)
        return 0
    with joined() as workers:
        choices = arguments.device, arguments.run_code, arguments.sandbox
        sweep = Sweep(entries, arguments.out, arguments.config, workers, *choices, options.quiet_transformers)
        sweep.execute()
    if workers.rank:
        return 0  # torchrun would end the first worker before it has printed the failures
    if sweep.finished:
        print_table(sweep.finished)
    if sweep.failed:
        print(f"{len(sweep.failed)} of {len(entries)} runs failed:", file=sys.stderr)
        for label, cause in sweep.failed:
            print(printable(f"  {label}: {cause}"), file=sys.stderr)
    return 1 if sweep.failed else 0


def _overrides(arguments: argparse.Namespace) -> Overrides:
    from ..experiments.grid import Overrides, read_value

    values: dict[str, Any] = {}
    for item in arguments.set:
        key, equals, value = item.partition("=")
        if not equals:
            raise ValueError(f"write --set {item} as KEY=VALUE")
        values[key] = read_value(value, f"--set {key}")
    if arguments.limit is not None:
        values["limit"] = arguments.limit
    # A checkpoint's folder may be named like step=500.
    renames = [model for model in arguments.model if "=" in model and not Path(model).is_dir()]
    if everywhere := [model for model in arguments.model if model not in renames]:
        values["model"] = everywhere
    return Overrides(values, dict(model.split("=", 1) for model in renames))
