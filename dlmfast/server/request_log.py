"""The server's log: one line for each request, with its status, sizes and times, and nothing that the client wrote."""

from __future__ import annotations

import logging
import select
import time
from collections.abc import Collection

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .worker import Job, logger

# The key under which a request's scope holds its `Job`, once it has one.
JOB = "dlmfast.job"
LONGEST_PATH = 80


def logged(app: ASGIApp, quiet_paths: Collection[str]) -> ASGIApp:
    """`quiet_paths` are polled all day, so their lines have the level DEBUG."""

    async def log(scope: Scope, receive: Receive, send: Send) -> None:
        level = logging.DEBUG if scope["path"] in quiet_paths else logging.INFO
        if not logger.isEnabledFor(level):
            return await app(scope, receive, send)
        started, counts = time.perf_counter(), {"status": 500, "bytes_in": 0, "bytes_out": 0}

        async def counted_receive() -> Message:
            message = await receive()
            counts["bytes_in"] += len(message.get("body", b""))
            return message

        async def counted_send(message: Message) -> None:
            counts["status"] = message.get("status", counts["status"])
            counts["bytes_out"] += len(message.get("body", b""))
            await send(message)

        try:
            await app(scope, counted_receive, counted_send)
        finally:
            fields = counts | _describe(scope.get(JOB), counts["status"])
            fields["seconds"] = f"{time.perf_counter() - started:.3f}"
            # h11 lets only visible ASCII into a raw path, so it cannot forge a line or steer a terminal.
            asked = f"{scope['method'][:10]} {scope['raw_path'][:LONGEST_PATH].decode('ascii', 'backslashreplace')}"
            described = " ".join(f"{name}={value}" for name, value in fields.items())
            logger.log(level, "%s %s %s", (scope["client"] or "-")[0], asked, described)

    return log


def _describe(job: Job | None, status: int) -> dict[str, object]:
    if job is None or not job.completions:
        return {}
    ended = [(each.request, each.output) for each in job.completions if each.output is not None]
    fields: dict[str, object] = {
        "id": job.id,
        "answers": job.answers,
        "prompt_tokens": sum(each.prompt.length for each in job.completions),
        "completion_tokens": sum(len(output.token_ids) for _, output in ended),
    }
    if job.error is not None and job.error.status != status:  # a stream had begun with 200
        fields["ended"] = job.error.status
    if ended:
        fields["queue_seconds"] = f"{max(request.queued_seconds for request, _ in ended):.3f}"
    if job.first_text is not None:
        fields["first_text_seconds"] = f"{job.first_text:.3f}"
    return fields


class NonBlockingHandler(logging.StreamHandler):
    """Drops lines while its pipe is full. A program that reads only the first line must not stop the server."""

    dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        if not select.select([], [self.stream], [], 0)[1]:
            self.dropped += 1
            return
        if self.dropped:
            message = f"{self.dropped} lines were dropped, because nothing read them"
            super().emit(logging.makeLogRecord({"msg": message, "levelname": "WARNING"}))
            self.dropped = 0
        super().emit(record)


def log_to_stderr(level: str) -> None:
    handler = NonBlockingHandler()
    handler.setLevel(level.upper())
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger.setLevel(level.upper())
    for each in (logger, logging.getLogger("uvicorn")):
        each.handlers, each.propagate = [handler], False
