"""Talks to math-verify in a process of its own: SymPy may never finish on an answer such as 9^9^9^9."""

from __future__ import annotations

import contextlib
import json
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from . import GraderError


class MathWorker:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.process: subprocess.Popen[str] | None = None

    def call(self, function: str, *arguments: str | int) -> Any:
        """Runs a function of _math_worker.py. After a time-out the next call starts a new worker."""
        process = self.process or self._start()
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([function, arguments, self.seconds]), file=process.stdin, flush=True)
        if reply := process.stdout.readline():
            return json.loads(reply)
        status = process.wait()
        self.close()
        if status == -signal.SIGALRM:
            raise GraderError("timeout", f"math-verify took more than {self.seconds:g} s")
        raise GraderError("grader", f"math-verify's worker ended with status {status}")

    def close(self) -> None:
        if self.process is not None:
            self.process.kill()
            with contextlib.suppress(BrokenPipeError):
                self.process.communicate()
            self.process = None

    def _start(self) -> subprocess.Popen[str]:
        command = [sys.executable, str(Path(__file__).with_name("_math_worker.py"))]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = process = subprocess.Popen(command, text=True, **pipes)
        assert process.stdout
        if (greeting := process.stdout.readline().strip()) != "ready":
            self.close()
            raise OSError(f"math-verify could not start: {greeting or 'its worker ended without a word'}")
        return process
