"""Steps an `Engine` on behalf of answers in text."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tqdm.auto import tqdm

from ..engine.engine import Engine
from ..engine.request import Request
from ..engine.result import Result
from ..options import DecodeParams
from ..utils.checks import is_out_of_memory
from ..utils.text import Detokenizer
from .completion import Completion, CompletionOutput

# A batch that takes less time than this shows no progress bar.
PROGRESS_DELAY_SECONDS = 1


class TextEngine:
    """Any thread may call these methods. A step advances all answers, whoever added them."""

    def __init__(self, model: Any, tokenizer: Any, **config: Any) -> None:
        """`config` holds the keywords of `Engine`."""
        self.engine = Engine(model, **config)
        self.info, self.tokenizer, self.detokenizer = self.engine.info, tokenizer, Detokenizer(tokenizer)
        self.engine.processor.numbers_rows = False  # the count includes other callers' answers
        self._live: dict[Request, Completion] = {}
        self._abandoned: deque[Completion] = deque()
        self._lock = threading.Lock()
        self._turn = 0  # the latest that has begun
        # A GPU works on the next pass while the host makes text. On a CPU that would only delay the text.
        self._launch_early = self.info.device.type == "cuda"

    def resolve(self, options: Mapping[str, Any]) -> DecodeParams:
        """These options with the model's defaults, or ValueError if it would refuse them. It waits for no step."""
        return self.engine.processor.resolve(DecodeParams(**options))

    def add(self, completions: Sequence[Completion]) -> None:
        """Adds all of them or, if one is refused, none.

        The answers of different calls take turns, so that a call with many does not hold up a later one with few.
        """
        with self.exclusive():
            try:
                owner = object()
                for turn, completion in enumerate(completions, self._turn):
                    completion.turn = turn
                    completion.start(self.engine, self.detokenizer)
                    completion.request.owner, self._live[completion.request] = owner, completion
            except BaseException:
                self._abandoned.extend(completions)
                raise

    def abort(self, completions: Iterable[Completion]) -> None:
        """Never waits for the lock, because the garbage collector can close a stream in the middle of a step."""
        self._abandoned.extend(completions)
        if self._lock.acquire(blocking=False):
            try:
                self._drop_abandoned()
            finally:
                self._lock.release()

    def step(self) -> list[Completion]:
        """One forward pass. Returns the answers that took part in it; one that failed has its `error` set."""
        with self.exclusive():
            if not self.engine.busy:
                return self._finish_strays()
            try:
                results = self._forward()
            except Exception as error:
                return self._fail(self._suspects(error), error)
            # Requests that were added to the engine directly advance too, and are their owner's to read.
            stepped = [
                self._live[each] for each in dict.fromkeys([*self.engine.stepped, *results]) if each in self._live
            ]
            if self._launch_early:
                self.engine.launch()
            for completion in stepped:
                self._turn = max(self._turn, completion.turn)
                self._advance(completion, results.get(completion.request))
            return stepped

    def run(
        self,
        completions: Sequence[Completion],
        on_step: Callable[[Completion], object] | None = None,
        progress: bool = False,
    ) -> list[CompletionOutput]:
        """Decodes the answers to their ends. If one fails, the others are dropped and its error is raised."""
        self.add(completions)
        own, outputs = set(completions), []
        # tqdm's `disable=None` shows the bar in a terminal or a notebook, and keeps it out of logs.
        hidden = None if progress and len(own) > 1 else True
        try:
            with tqdm(total=len(own), unit="answer", delay=PROGRESS_DELAY_SECONDS, leave=False, disable=hidden) as bar:
                for awaited in completions:
                    while awaited.output is None:
                        raise_error(awaited)
                        stepped = [each for each in self.step() if each in own]
                        raise_error(*stepped)
                        for completion in stepped:
                            bar.update(completion.done)
                            if on_step is not None:
                                on_step(completion)
                    outputs.append(awaited.output)
        finally:
            self.abort(completions)
        return outputs

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keeps other threads away from the engine."""
        with self._lock:
            self._drop_abandoned()
            try:
                yield
            finally:
                self._drop_abandoned()

    def _forward(self) -> dict[Request, Result]:
        return dict(self.engine.step())

    def _drop_abandoned(self) -> None:
        while self._abandoned:
            # An answer that was refused, or came after one that was, has no request.
            request = getattr(self._abandoned.popleft(), "request", None)
            if request in self._live:
                del self._live[request]
                self.engine.abort(request)

    def _advance(self, completion: Completion, result: Result | None) -> None:
        """`result` is None while the engine has not finished the request."""
        if result is None and completion.advance():
            result = self.engine.abort(completion.request)
        if result is None:
            return
        if result.error is None:
            completion.finish(result)
        else:
            completion.error = result.error
        del self._live[completion.request]

    def _finish_strays(self) -> list[Completion]:
        """Answers that ended unseen, in a step that Ctrl-C cut short or that was made on the engine directly."""
        strays = list(self._live.values())
        for completion in strays:
            if completion.request.finish_reason == "abort":
                self._fail([completion], RuntimeError("the answer was interrupted"))
            else:
                self._advance(completion, completion.request.result())
        return strays

    def _suspects(self, error: Exception) -> list[Completion]:
        """Who fails with a pass that has raised. If memory ran out, the longest does, and the others try again."""
        suspects = [self._live[request] for request in self.engine.stepped if request in self._live]
        suspects = suspects or list(self._live.values())
        if is_out_of_memory(error):
            return [max(suspects, key=lambda completion: completion.prompt.length + completion.gen_length)]
        return suspects

    def _fail(self, completions: list[Completion], error: Exception) -> list[Completion]:
        for completion in completions:
            completion.error = error
        self._abandoned.extend(completions)
        return completions


def raise_error(*completions: Completion) -> None:
    for completion in completions:
        if completion.error is not None:
            raise completion.error
