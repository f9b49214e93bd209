"""The life of a completion request: admit, prepare, decode, respond."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from ..automata.constraint import start_build
from ..automata.vocabulary import read_vocabulary
from ..options import ChatParams, DecodeParams
from ..text.completion import Completion, sample_seed
from ..text.prompts import Prompt, PromptEncoder, read_stops
from ..text.reply import Reply
from ..utils.limits import MAX_BODY_BYTES, MAX_CHARACTERS_PER_TOKEN
from .errors import ApiError, blaming, json_response, refusal
from .protocol import AnswerBody, CompletionBody, TokenizeBody, read_body
from .request_log import JOB
from .responses import Writer, event
from .worker import Job, Worker

T = TypeVar("T")

# nginx's status for a client that left before the response. It is only ever seen in the metrics and the log.
CLIENT_LEFT = 499
# A body up to this size is tokenized in less time than handing it to a thread would take.
SMALL_BODY_BYTES = 2 << 10
# Larger ones than this are read one at a time, with pauses of `REST` times what the last one took.
LARGE_BODY_BYTES = 64 << 10
REST = 3


class EventStream(StreamingResponse):
    """Leaves out Starlette's two tasks that watch for a disconnect, since `Service` watches every request itself."""

    media_type = "text/event-stream"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.stream_response(send)


class Service:
    def __init__(
        self, worker: Worker, name: str, defaults: Mapping[str, Any], chat: ChatParams, max_model_len: int
    ) -> None:
        """`defaults` are keywords of `DecodeParams`. `chat` has the template's variables and the reasoning tags."""
        self.worker, self.name, self.defaults, self.max_model_len = worker, name, dict(defaults), max_model_len
        self._tokenizer, self._reasoning_tags = worker.engine.tokenizer, chat.reasoning_tags
        variables = worker.engine.info.template_variables(chat.chat_template_kwargs)
        self._encoder = PromptEncoder(self._tokenizer, max_model_len * MAX_CHARACTERS_PER_TOKEN, variables=variables)
        self._tokenizers = ThreadPoolExecutor(2, "tokenizer")
        # Work that can take a second has its own threads, so that it never delays a request which needs none.
        self._helpers = ThreadPoolExecutor(4, "helper")
        self._watchers: set[asyncio.Task[None]] = set()
        self._large_body, self._rest_until = asyncio.Lock(), 0.0

    def close(self) -> None:
        for pool in (self._helpers, self._tokenizers):
            pool.shutdown(wait=False, cancel_futures=True)

    def check_model(self, name: str) -> None:
        if name and name != self.name:
            message = f"the model {name!r} is not served here; the only model is {self.name!r}"
            raise ApiError(404, message, "model", "model_not_found")

    async def answer(self, kind: type[AnswerBody], request: Request) -> Response:
        response = await _or_error(self._answer(kind, request))
        self.worker.metrics.responses.labels(response.status_code).inc()
        return response

    async def tokenize(self, request: Request) -> Response:
        return await _or_error(self._tokenize(request))

    async def _answer(self, kind: type[AnswerBody], request: Request) -> Response:
        data = await _receive(request)
        async with self._paced(data):
            body = read_body(kind, data)
            self.check_model(body.model)
            job = self._admit(len(body.prompts) * body.n, request)
            completions = await self._tokenizing(job, data, lambda: self._prepare(body))
        await self._constrain(job, completions)
        self.worker.submit(job, completions)

        writer = Writer(body, self.name, completions)
        job.id = str(writer.header["id"])
        # A stream also waits here, so that a request which the engine refuses gets an error status.
        await job.wait()
        if body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return EventStream(self._stream(job, writer), headers=headers)
        while not all(completion.output for completion in completions):
            await job.wait()
        return Response(await self._write(body, writer.whole), media_type="application/json")

    async def _tokenize(self, request: Request) -> Response:
        def describe(body: TokenizeBody) -> dict[str, Any]:
            with blaming("messages" if body.prompt is None else "prompt"):
                if body.prompt is None:
                    ids = self._encoder.chat(body.messages, body.chat_params(None)).ids
                else:
                    ids = self._encoder.verbatim(body.prompt, body.add_special_tokens is not False)
            spelled = self._tokenizer.convert_ids_to_tokens(ids) if body.return_token_strs else None
            return {"count": len(ids), "max_model_len": self.max_model_len, "tokens": ids, "token_strs": spelled}

        data = await _receive(request)
        async with self._paced(data):
            body = read_body(TokenizeBody, data)
            self.check_model(body.model)
            job = self._admit(1, request)
            described = await self._tokenizing(job, data, lambda: describe(body))
        self.worker.end(job)
        return json_response(described)

    @contextlib.asynccontextmanager
    async def _paced(self, data: bytes) -> AsyncIterator[None]:
        """Reading a body takes the interpreter from the engine's thread, so large ones get only a share of the time."""
        if len(data) <= LARGE_BODY_BYTES:
            yield
            return
        async with self._large_body:
            await asyncio.sleep(self._rest_until - time.perf_counter())
            started = time.perf_counter()
            try:
                yield
            finally:
                self._rest_until = started + (1 + REST) * (time.perf_counter() - started)

    async def _tokenizing(self, job: Job, data: bytes, work: Callable[[], T]) -> T:
        return work() if len(data) <= SMALL_BODY_BYTES else await _in_thread(job, self._tokenizers, work)

    def _admit(self, answers: int, request: Request) -> Job:
        job = request.scope[JOB] = self.worker.admit(answers)
        # The event loop holds tasks only weakly.
        self._watchers.add(watcher := asyncio.create_task(self._end_with_connection(job, request)))
        watcher.add_done_callback(self._watchers.discard)
        return job

    async def _end_with_connection(self, job: Job, request: Request) -> None:
        """uvicorn reports a disconnect also when the response is complete, so this frees every job in the end."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self.worker.end(job, _client_left())

    async def _stream(self, job: Job, writer: Writer) -> AsyncIterator[str]:
        sent = dict.fromkeys(range(job.answers), Reply())  # of each answer that has not ended
        events = "".join(map(writer.opening, sent))
        try:
            while True:
                for index, before in list(sent.items()):
                    output, reply = job.completions[index].output, job.completions[index].reply
                    if job.first_text is None and any(reply):
                        job.first_text = time.perf_counter() - job.arrived
                        self.worker.metrics.first_text.observe(job.first_text)
                    if output is not None:
                        del sent[index]
                        events += await self._write(writer.body, writer.piece, index, before, reply, output)
                    elif reply != before:
                        sent[index] = reply
                        events += writer.piece(index, before, reply, None)
                if not sent:
                    break
                if events:
                    yield events
                events = ""
                await job.wait()
        except ApiError as error:
            yield event(error.body())
        else:
            yield events + writer.closing()

    async def _write(self, body: AnswerBody, write: Callable[..., T], *arguments: Any) -> T:
        """Log-probabilities name every token, which is too much work for the event loop."""
        if body.wants_logprobs:
            return await asyncio.get_running_loop().run_in_executor(self._helpers, write, *arguments)
        return write(*arguments)

    def _prepare(self, body: AnswerBody) -> list[Completion]:
        asked, params, completions = body.grammar(), body.text_params, []
        with blaming("stop"):
            stops = read_stops(body.stop)
        for i, given in enumerate(body.prompts):
            prompt = self._encode(body, given).constrained(asked)
            # The server's window would hide a suffix from the model.
            options = self.defaults | ({"suffix_window": None} if prompt.suffix else {}) | body.options
            gen_length = self._gen_length(prompt, body.options.get("gen_length"))
            for j in range(body.n):
                own = {"gen_length": gen_length, "seed": sample_seed(options.get("seed"), i, j)}
                completions.append(Completion(prompt, options | own, stops, body.stream, params=params))
        return completions

    async def _constrain(self, job: Job, completions: list[Completion]) -> None:
        """All answers of a request have one form. A build ends when the last job that awaits it does."""
        if not completions[0].prompt.reply.is_constrained:
            return

        def make_grammar() -> Any:
            read_vocabulary(self._tokenizer)  # it is kept, and the first reading is too slow for the event loop
            return completions[0].prompt.reply.grammar()

        def bind() -> None:
            # Fitting a constraint to a length is slow too, and cached. After this, the engine's thread finds it ready.
            for completion in {each.gen_length: each for each in completions}.values():
                if job.error is None:
                    self.worker.engine.resolve(completion.options)

        wanted = await _in_thread(job, self._tokenizers, make_grammar)
        constraint = await _until_done(job, asyncio.wrap_future(start_build(self._tokenizer, wanted)))
        for completion in completions:
            completion.options["constraint"] = constraint
        await _in_thread(job, self._helpers, bind)

    def _encode(self, body: AnswerBody, prompt: Any) -> Prompt:
        if isinstance(body, CompletionBody):
            with blaming("prompt"):
                return self._encoder.plain(prompt, body.suffix)
        with blaming("messages"):
            return self._encoder.chat(prompt, body.chat_params(self._reasoning_tags))

    def _gen_length(self, prompt: Prompt, asked: int | None) -> int:
        """A length that the request asks for must fit. The default shrinks to the room that is left."""
        room = self.max_model_len - prompt.length
        if room < (asked or 1):
            sizes = f"the prompt has {prompt.length} tokens" + (f" and max_tokens is {asked}" if asked else "")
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


async def _or_error(response: Awaitable[Response]) -> Response:
    try:
        return await response
    except ValueError as error:
        return refusal(error).response()
    except ApiError as error:
        return error.response()


async def _in_thread(job: Job, pool: ThreadPoolExecutor, function: Callable[[], T]) -> T:
    return await _until_done(job, asyncio.get_running_loop().run_in_executor(pool, function))


async def _until_done(job: Job, future: asyncio.Future[T]) -> T:
    """If the job ends first, this raises at once and cancels the future, so a call that has not begun never runs."""
    future.add_done_callback(lambda _: job.changed.set())
    try:
        await job.wait()
        return future.result()
    finally:
        future.cancel()


def _client_left() -> ApiError:
    return ApiError(CLIENT_LEFT, "the client closed the connection")
