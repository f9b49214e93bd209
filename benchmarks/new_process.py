"""Calls a benchmark's function in a Python of its own, with another environment or another checkout of dlmfast."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import dlmfast

IMPORTED_FROM = Path(dlmfast.__file__).resolve().parent.parent


def in_new_process(function, *arguments, env=None, checkout=IMPORTED_FROM):
    """The arguments and the result travel as JSON. `checkout` is the folder that holds the built `dlmfast` package."""
    search = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, __file__, str(checkout), function.__module__, function.__name__, json.dumps(arguments)]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": search} | (env or {}), stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout)


def main(checkout, module, function, arguments):
    # Python would quietly take an installed copy instead, and a comparison would set that against itself.
    if Path(checkout).resolve() != IMPORTED_FROM:
        sys.exit(f"dlmfast was imported from {IMPORTED_FROM}, not from {checkout}")
    print(json.dumps(getattr(importlib.import_module(module), function)(*json.loads(arguments))))


if __name__ == "__main__":
    main(*sys.argv[1:])
