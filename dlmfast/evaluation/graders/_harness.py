"""Runs inside the sandbox: sets the limits, runs the program's parts, and reports how they ended."""

from __future__ import annotations

import json
import os
import resource
import signal
import sys
import types


def main() -> None:
    job = json.load(sys.stdin)
    report, write, leave = os.dup(1), os.write, os._exit
    # The program's output goes to a file, where the limit on file size holds it.
    output = os.open("output.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    for name, value in job["limits"].items():
        kind = getattr(resource, name)
        ceiling = resource.getrlimit(kind)[1]
        value = value if ceiling == resource.RLIM_INFINITY else min(value, ceiling)
        resource.setrlimit(kind, (value, value))
    os.dup2(output, 2)
    # Ends a sleeping program even if the grader that waits for it has been killed.
    signal.setitimer(signal.ITIMER_REAL, job["seconds"] + 1)
    write(report, b"started\n")

    # Not __main__, so that a demonstration under `if __name__ == "__main__"` does not run.
    module = sys.modules["solution"] = types.ModuleType("solution")
    try:
        for part in job["parts"]:
            exec(compile(part, "<program>", "exec", dont_inherit=True), vars(module))
    except BaseException as error:
        outcome = f"{type(error).__name__}: {error}"[:200].removesuffix(": ")
    else:
        outcome = job["token"]
    write(report, outcome.encode(errors="replace"))
    leave(0)


if __name__ == "__main__":
    main()
