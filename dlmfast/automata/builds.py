"""Runs compiler.py in child processes, a few at a time, and remembers what each build gave."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

from ..utils import limits
from ..utils.lru import LruCache
from .grammar import kind_of, too_large
from .vocabulary import Vocabulary

T = TypeVar("T")

# Each build may take MAX_CONSTRAINT_MEMORY, so only a few run at once.
BUILDERS = 4

# Automata, bound constraints, and the messages of refusals.
cache: LruCache[bytes, Any] = LruCache(limits.MAX_CONSTRAINT_CACHE)
_lock = threading.RLock()
_running: dict[bytes, _Build] = {}
_waiting: dict[bytes, _Build] = {}  # oldest first


def keep(key: bytes, value: Any) -> None:
    # Each is charged something beside its arrays, so that the number of entries is bounded too.
    cache.add(key, value, 1 << 14 if isinstance(value, str) else value.nbytes + (1 << 20))


def start(key: bytes, source: str, vocabulary: Vocabulary, finish: Callable[[Any], T]) -> Future[T]:
    """The future holds what `finish` makes of the compiler's result. Callers with equal keys share one build."""
    future: Future[T] = Future()
    with _lock:
        known = cache.get(key)
        if known is None:
            build = _running.get(key) or _waiting.get(key)
            if build is None:
                build = _waiting[key] = _Build(key, source, vocabulary)
            build.callers[future] = finish
            future.add_done_callback(build.leave)
            _start_waiting()
            return future
    _settle(future, finish, known)
    return future


def _start_waiting() -> None:
    while _waiting and len(_running) < BUILDERS:
        key = next(iter(_waiting))
        _running[key] = _waiting.pop(key)
        threading.Thread(target=_running[key].run, name="constraint", daemon=True).start()


def _settle(future: Future[T], finish: Callable[[Any], T], outcome: Any) -> None:
    with contextlib.suppress(InvalidStateError):  # it was cancelled meanwhile
        if isinstance(outcome, str | Exception):
            future.set_exception(ValueError(outcome) if isinstance(outcome, str) else outcome)
        else:
            future.set_result(finish(outcome))


class _Build:
    def __init__(self, key: bytes, source: str, vocabulary: Vocabulary) -> None:
        self.key, self.source, self.vocabulary = key, source, vocabulary
        self.callers: dict[Future[Any], Callable[[Any], Any]] = {}
        self.child: subprocess.Popen[bytes] | None = None

    def leave(self, future: Future[Any]) -> None:
        with _lock:
            if self.callers.pop(future, None) and not self.callers:
                if self.child is not None:
                    self.child.kill()
                self.retire()

    def retire(self) -> None:
        for builds in (_running, _waiting):
            if builds.get(self.key) is self:
                del builds[self.key]
        _start_waiting()

    def run(self) -> None:
        try:
            outcome = self.compile()
            keep(self.key, outcome)
        except Exception as error:  # not the grammar's fault, so it is not remembered
            outcome = error
        with _lock:
            callers, self.callers = self.callers, {}
            self.retire()
        for future, finish in callers.items():
            _settle(future, finish, outcome)

    def compile(self) -> Any:
        """The compiler's result, or the message of a refusal. The child sets its own limits on time and memory."""
        lifeline, held = os.pipe()
        program = f"import sys; sys.path[:] = sys.argv[1:]; from {__package__}.compiler import main; main({lifeline})"
        try:
            child = subprocess.Popen(
                [sys.executable, "-c", program, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[lifeline],
                # numpy's BLAS reserves memory for each thread that it starts, which would count against the limit.
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
            )
            with _lock:
                self.child = child
                if not self.callers:
                    child.kill()
            vocabulary = dataclasses.replace(self.vocabulary)  # without what it has cached
            output, stderr = child.communicate(pickle.dumps((self.source, vocabulary)))
        finally:
            os.close(lifeline)
            os.close(held)
        if not child.returncode:
            reply = pickle.loads(output)
            return " ".join(reply.splitlines()) if isinstance(reply, str) else reply
        grammar, errors = json.loads(self.source), stderr.decode(errors="replace").strip()
        if child.returncode == -signal.SIGXCPU:
            return too_large(grammar, f"building it passed the time limit of {limits.MAX_CONSTRAINT_SECONDS} s")
        if "MemoryError" in errors:
            return too_large(grammar, f"building it passed the memory limit of {limits.MAX_CONSTRAINT_MEMORY >> 20} MB")
        cause = errors.splitlines()[-1] if errors else f"status {child.returncode}"
        raise ValueError(f"the automaton of the {kind_of(grammar)} could not be built: {cause:.200}")
