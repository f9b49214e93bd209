"""`dlmfast doctor`."""

from __future__ import annotations

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if a back end fails or disagrees with the reference; not if it is absent."


def run(arguments: argparse.Namespace) -> int:
    from ..diagnostics import doctor, machine

    for name, value in {**machine.versions(), **machine.hardware()}.items():
        print(f"{name:<14}{value or 'none'}")
    print()
    failures = 0
    for check, status, detail in doctor.examine():
        print(f"{status:<8}{check}{detail and f' ({detail})'}", flush=True)
        failures += status == "FAILED"
    print(f"\n{failures} checks failed." if failures else "\nAll that runs here agrees with the reference.")
    return int(failures > 0)
