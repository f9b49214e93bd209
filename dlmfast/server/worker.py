"""The thread that steps the engine, and the requests that it shares with the event loop.

The thread writes each answer's text into its `Completion` and wakes the event loop. It never waits for a client, so
a slow reader only gets larger pieces.
"""

from __future__ import annotations

import asyncio
import functools
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable

from ..engine.sequence import BadLogits
from ..text.completion import Completion
from ..text.text_engine import TextEngine
from ..utils.checks import is_out_of_memory
from .errors import ApiError, refusal
from .metrics import Metrics

logger = logging.getLogger("dlmfast.server")


class Job:
    """One HTTP request, from its admission until its last answer. Only the event loop changes it."""

    def __init__(self, answers: int) -> None:
        self.answers = answers
        self.arrived = time.perf_counter()
        self.id: str | None = None  # the response's
        self.first_text: float | None = None  # for a stream, in seconds from its arrival
        self.completions: list[Completion] = []
        self.error: ApiError | None = None
        self.changed = asyncio.Event()

    async def wait(self) -> None:
        """Returns when there is news, or raises the error that has ended the job."""
        if self.error is None:
            await self.changed.wait()
            self.changed.clear()
        if self.error is not None:
            raise self.error


class Worker:
    def __init__(self, engine: TextEngine, max_queue: int) -> None:
        self.engine, self.max_queue, self.metrics = engine, max_queue, Metrics(engine.engine)
        # These belong to the event loop.
        self.accepting = False
        self._jobs: set[Job] = set()
        self._held = 0  # the answers of all those jobs
        self._owners: dict[Completion, Job] = {}
        # Calls for the thread to make between steps. None ends it.
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)

    def start(self) -> None:
        self._loop, self.accepting = asyncio.get_running_loop(), True
        self._thread.start()

    def close(self) -> None:
        """Ends all jobs with status 503, and refuses new ones."""
        self.accepting = False
        for job in list(self._jobs):
            self.end(job, _unavailable())

    def join(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def admit(self, answers: int) -> Job:
        """Reserves places in the queue, before any time is spent on the request."""
        if not self.accepting:
            raise _unavailable()
        if answers > self.max_queue:
            raise ApiError(400, f"{answers} answers can never fit in this server's queue of {self.max_queue}", "n")
        if self._held + answers > self.max_queue:
            message = f"the queue of {self.max_queue} answers is full; try again shortly"
            raise ApiError(429, message, code="rate_limit_exceeded")
        job = Job(answers)
        self._jobs.add(job)
        self._held += answers
        return job

    def submit(self, job: Job, completions: list[Completion]) -> None:
        """The job's first news is that the engine has taken or refused it."""
        if job in self._jobs:
            job.completions = completions
            self._owners |= dict.fromkeys(completions, job)
            self._inbox.put(functools.partial(self._add, job))

    def end(self, job: Job, error: ApiError | None = None) -> None:
        """Frees the job's places. Only the first call has an effect."""
        if job not in self._jobs:
            return
        self._jobs.remove(job)
        self._held -= job.answers
        job.error = error
        job.changed.set()
        for completion in job.completions:
            del self._owners[completion]
            self._count(completion)
        if job.completions and error is None:
            self.metrics.latency.observe(time.perf_counter() - job.arrived)
        elif job.completions:
            self._inbox.put(functools.partial(self.engine.abort, job.completions))

    def _count(self, completion: Completion) -> None:
        if (output := completion.output) is None:
            self.metrics.answers.labels("error" if completion.error else "abort").inc()
            return
        self.metrics.answers.labels(output.finish_reason).inc()
        self.metrics.prompt_tokens.inc(len(output.prompt_token_ids))
        self.metrics.cached_tokens.inc(output.cached_tokens)
        self.metrics.queue_time.observe(completion.request.queued_seconds)
        self.metrics.generation_tokens.inc(len(output.token_ids))

    def _report(self, completions: Iterable[Completion]) -> None:
        for job in {self._owners[completion] for completion in completions if completion in self._owners}:
            if error := next((each.error for each in job.completions if each.error), None):
                self.end(job, failure(error))
            elif all(each.done for each in job.completions):
                self.end(job)
            else:
                job.changed.set()

    # The methods below run on the engine's thread.

    def _work(self) -> None:
        try:
            while True:
                while not (self.engine.engine.busy and self._inbox.empty()):
                    if (call := self._inbox.get()) is None:
                        return
                    call()
                self._step()
        except Exception:
            logger.exception("The engine has stopped. /health now answers 503.")
            self._loop.call_soon_threadsafe(self.close)

    def _add(self, job: Job) -> None:
        try:
            self.engine.add(job.completions)
        except Exception as error:
            answer = refusal(error) if isinstance(error, ValueError) else failure(error)
            self._loop.call_soon_threadsafe(self.end, job, answer)
        else:
            if job.completions[0].stream:
                self._loop.call_soon_threadsafe(job.changed.set)

    def _step(self) -> None:
        stepped = self.engine.step()
        self.metrics.forwards.inc()
        if news := [completion for completion in stepped if completion.done or completion.has_new_text]:
            self._loop.call_soon_threadsafe(self._report, news)


def failure(error: BaseException) -> ApiError:
    """Logs a fault of the model or the server. No error of the engine quotes a prompt.

    A failed pass's error describes the whole batch, so the client does not get its words.
    """
    logger.error("A request failed: %s: %s", type(error).__name__, error)
    if isinstance(error, BadLogits):
        return ApiError(500, str(error))
    if is_out_of_memory(error):
        return ApiError(500, "the server ran out of memory; try again, or with a shorter prompt or fewer max_tokens")
    return ApiError(500, f"the server failed with {type(error).__name__}; its log has the cause")


def _unavailable() -> ApiError:
    return ApiError(503, "the server is shutting down, or its engine has stopped")
