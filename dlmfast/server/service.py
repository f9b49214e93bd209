"""The life of a completion request: admit, prepare, decode, respond."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from ..options import DecodeParams
from ..text.completion import Completion, CompletionOutput, sample_seed
from ..text.prompts import Prompt, PromptEncoder, build_constraint, read_stops
from ..utils.limits import MAX_BODY_BYTES, MAX_CHARACTERS_PER_TOKEN
from .errors import ApiError, blaming, json_response
from .protocol import Body, read_body
from .responses import Reply, event
from .worker import Job, Worker

T = TypeVar("T")

# Each build is a child process with a memory cap, so this number bounds their memory too.
CONSTRAINT_BUILDERS = 4
# nginx's status for a client that left before the response. It is only ever seen in the metrics.
CLIENT_LEFT = 499


class EventStream(StreamingResponse):
    """Leaves out Starlette's two tasks that watch for a disconnect, since `Service` watches every request itself."""

    media_type = "text/event-stream"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.stream_response(send)


class Service:
    def __init__(self, worker: Worker, name: str, defaults: Mapping[str, Any], max_model_len: int) -> None:
        """`defaults` are keywords of `Engine.add`."""
        self.worker, self.name, self.defaults, self.max_model_len = worker, name, dict(defaults), max_model_len
        self._encoder = PromptEncoder(worker.engine.tokenizer, max_model_len * MAX_CHARACTERS_PER_TOKEN)
        # Constraints have their own threads, so that a slow pattern never delays a request that has none.
        self._builders = ThreadPoolExecutor(CONSTRAINT_BUILDERS, "constraint")
        self._tokenizers = ThreadPoolExecutor(2, "tokenizer")
        self._watchers: set[asyncio.Task[None]] = set()

    def close(self) -> None:
        for pool in (self._builders, self._tokenizers):
            pool.shutdown(wait=False, cancel_futures=True)

    def check_model(self, name: str) -> None:
        if name and name != self.name:
            message = f"the model {name!r} is not served here; the only model is {self.name!r}"
            raise ApiError(404, message, "model", "model_not_found")

    async def answer(self, kind: type[Body], request: Request) -> Response:
        try:
            response = await self._answer(kind, request)
        except ValueError as error:
            response = ApiError(400, str(error)).response()
        except ApiError as error:
            response = error.response()
        self.worker.metrics.responses.labels(response.status_code).inc()
        return response

    async def _answer(self, kind: type[Body], request: Request) -> Response:
        body = read_body(kind, await _receive(request))
        self.check_model(body.model)
        constraint = body.constraint()
        job = self.worker.admit(len(body.prompts) * body.n)
        # The event loop holds tasks only weakly.
        self._watchers.add(watcher := asyncio.create_task(self._end_with_connection(job, request)))
        watcher.add_done_callback(self._watchers.discard)

        completions = await _in_thread(job, self._tokenizers, lambda: self._prepare(body))
        if constraint:
            await _in_thread(job, self._builders, lambda: self._constrain(completions, constraint))
        self.worker.submit(job, completions)

        reply = Reply(body, self.name, self.worker.engine.detokenizer)
        # A stream also waits here, so that a request which the engine refuses gets an error status.
        await job.wait()
        if body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return EventStream(self._stream(job, reply), headers=headers)
        while not all(completion.output for completion in completions):
            await job.wait()
        return json_response(await self._write(body, lambda: reply.whole(_outputs(job))))

    async def _end_with_connection(self, job: Job, request: Request) -> None:
        """uvicorn reports a disconnect also when the response is complete, so this frees every job in the end."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self.worker.end(job, _client_left())

    async def _stream(self, job: Job, reply: Reply) -> AsyncIterator[str]:
        sent = dict.fromkeys(range(job.answers), 0)  # characters, for each answer that has not ended
        events, has_text = "".join(map(reply.opening, sent)), False
        try:
            while True:
                for index, start in list(sent.items()):
                    output, text = job.completions[index].output, job.completions[index].text[start:]
                    if text and not has_text:
                        has_text = True
                        self.worker.metrics.first_text.observe(time.perf_counter() - job.arrived)
                    if output is not None:
                        del sent[index]
                        events += await self._write(reply.body, reply.piece, index, text, output)
                    elif text:
                        sent[index] += len(text)
                        events += reply.piece(index, text, None)
                if not sent:
                    break
                if events:
                    yield events
                events = ""
                await job.wait()
        except ApiError as error:
            yield event(error.body())
        else:
            yield events + reply.closing(_outputs(job))

    async def _write(self, body: Body, write: Callable[..., T], *arguments: Any) -> T:
        """Log-probabilities name every token, which is too much work for the event loop."""
        if body.wants_logprobs:
            return await asyncio.get_running_loop().run_in_executor(self._tokenizers, write, *arguments)
        return write(*arguments)

    def _prepare(self, body: Body) -> list[Completion]:
        options, completions = self.defaults | body.options, []
        with blaming("stop"):
            stops = read_stops(body.stop)
        for i, given in enumerate(body.prompts):
            with blaming("messages" if body.is_chat else "prompt"):
                prompt = self._encode(body, given)
            gen_length = self._gen_length(prompt, body.options.get("gen_length"))
            for j in range(body.n):
                own = {"gen_length": gen_length, "seed": sample_seed(options.get("seed"), i, j)}
                completions.append(Completion(prompt, options | own, stops, body.stream))
        return completions

    def _constrain(self, completions: list[Completion], source: dict[str, Any]) -> None:
        constraint = build_constraint(self.worker.engine.tokenizer, **source)
        for completion in completions:
            completion.options["constraint"] = constraint
        # Fitting a constraint to a length is slow too, and cached. After this, the engine's thread finds it ready.
        for completion in {each.gen_length: each for each in completions}.values():
            self.worker.engine.resolve(completion.options)

    def _encode(self, body: Body, prompt: Any) -> Prompt:
        if body.is_chat:
            return self._encoder.chat(prompt)
        if isinstance(prompt, str):
            return self._encoder.plain(prompt)
        if not isinstance(prompt, list) or not prompt or not all(type(token) is int for token in prompt):
            raise ValueError("prompt must be a string, a list of token ids, or a list of either")
        return Prompt(prompt)

    def _gen_length(self, prompt: Prompt, asked: int | None) -> int:
        """A length that the request asks for must fit. The default shrinks to the room that is left."""
        room = self.max_model_len - len(prompt.ids)
        if room < (asked or 1):
            sizes = f"the prompt has {len(prompt.ids)} tokens" + (f" and max_tokens is {asked}" if asked else "")
            message = f"this model's maximum context length is {self.max_model_len} tokens, but {sizes}"
            raise ApiError(400, message, "max_tokens" if room > 0 else None, "context_length_exceeded")
        return asked or min(room, self.defaults.get("gen_length") or prompt.gen_length or DecodeParams.gen_length)


async def _receive(request: Request) -> bytes:
    """Stops reading as soon as the body is known to be too large."""
    too_large = ApiError(413, f"the request body is over the limit of {MAX_BODY_BYTES:,} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data, more = bytearray(), True
    while more:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise _client_left()
        data += message.get("body", b"")
        more = message.get("more_body", False)
        if len(data) > MAX_BODY_BYTES:
            raise too_large
    return bytes(data)


async def _in_thread(job: Job, pool: ThreadPoolExecutor, function: Callable[[], T]) -> T:
    """If the job ends first, this raises at once, and a call that has not begun never runs."""
    future = asyncio.get_running_loop().run_in_executor(pool, function)
    future.add_done_callback(lambda _: job.changed.set())
    try:
        await job.wait()
        return future.result()
    finally:
        future.cancel()


def _outputs(job: Job) -> list[CompletionOutput]:
    return [completion.output for completion in job.completions if completion.output is not None]


def _client_left() -> ApiError:
    return ApiError(CLIENT_LEFT, "the client closed the connection")
