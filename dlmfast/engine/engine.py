"""The engine: requests in, steps out. Everything that decodes is its client."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..models.info import ModelInfo, describe
from ..options import DecodeParams, EngineConfig, UnknownOption, split
from ..utils.checks import OutsideVocabulary, is_out_of_memory, real
from .lookahead import Lookahead
from .processor import Processor
from .request import Request
from .result import Result
from .runner import ModelRunner, State
from .sampler import Sampler
from .scheduler import Scheduler
from .sequence import SequenceOutput


class Engine:
    """Decodes requests that join at any time, differ in every keyword, and share forward passes.

    In fp32 each request gives what `decode` gives for it alone. One thread at a time may use an engine; several
    engines may share a model. `info` overrides what the model tells of itself.
    """

    def __init__(
        self,
        model: Any,
        batch_size: int = EngineConfig.batch_size,
        cache: str | None = None,
        backend: str = "auto",
        graphs: bool | None = None,
        lookahead: int | str = 0,
        *,
        info: ModelInfo | None = None,
    ) -> None:
        self.config = EngineConfig(batch_size, cache, backend, graphs, lookahead)
        self.info = info or describe(model, torch.device("cpu"))
        self.stepped: list[Request] = []  # the requests of the last forward pass
        self._runner = ModelRunner(model, self.info, self.config)
        self.backend = self._runner.backend
        self._processor = Processor(self.info, self.backend)
        self._scheduler = Scheduler(self.config.batch_size)
        self._lookahead = Lookahead(self.config.lookahead, self._runner)

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting)

    @property
    def num_running(self) -> int:
        return len(self._scheduler.running)

    @property
    def num_waiting(self) -> int:
        return len(self._scheduler.waiting)

    def add(
        self, prompt: Any, *, priority: float = 0, sampler: Callable[..., Sampler] = Sampler, **options: Any
    ) -> Request:
        """Queues one prompt's ids, with the keywords of `DecodeParams`. A bad request raises ValueError here.

        Waiting requests start with the lowest `priority`. `sampler` lets the drop-ins score as upstream does.
        """
        priority = real("priority", priority, least=-np.inf)
        sequence = self._processor.sequence(prompt, _params(options), False, sampler)
        request = Request(sequence, sequence.answer, self.backend.name)
        self._scheduler.add(request, priority)
        return request

    def add_infill(
        self,
        tokens: Any,
        *,
        priority: float = 0,
        sampler: Callable[..., Sampler] = Sampler,
        random: np.random.Generator | None = None,
        first_step: int = 0,
        **options: Any,
    ) -> Request:
        """Queues a row whose masks are to be filled. It never stops early, and its result is the whole row.

        `random` and `first_step` continue the stream and the step count of an earlier request.
        """
        if "gen_length" in options:
            raise UnknownOption("infilling takes no gen_length: the masks in tokens set the length")
        priority = real("priority", priority, least=-np.inf)
        sequence = self._processor.sequence(tokens, _params(options), True, sampler, random, first_step)
        request = Request(sequence, slice(0, len(sequence.tokens)), self.backend.name)
        self._scheduler.add(request, priority)
        return request

    def abort(self, request: Request) -> Result:
        """Ends a request, unless it has finished, and returns its result so far. `step` will not report it."""
        if not isinstance(request, Request):
            raise ValueError(f"abort takes what add returned, not {request!r}")
        if request.finish_reason is None:
            self._finish(request, "abort")
        return request.result()

    def abort_all(self) -> None:
        for request in [*self._scheduler.running, *self._scheduler.waiting]:
            self._finish(request, "abort")

    def step(self) -> list[tuple[Request, Result]]:
        """Makes one forward pass, and returns the requests that it finished.

        A request whose logits are bad, or whose policy raises, is among them, with the exception as its result's
        `error`. If the pass itself fails, `step` raises, and every request stays as it was.
        """
        scheduled = self._scheduler.schedule()
        self.stepped = [request for request in scheduled if not request._sequence.done]
        states = self._lookahead.propose([request._sequence for request in self.stepped])
        with torch.no_grad():
            for request, own, outputs in zip(self.stepped, states, self._run_together(states), strict=True):
                try:
                    self._lookahead.advance(request._sequence, own, outputs or self._run(own))
                except Exception as error:  # a user's policy may raise anything
                    self._finish(request, "error", error)
        self._lookahead.end_pass()
        for request in scheduled:
            if request._sequence.done and request.finish_reason is None:
                self._finish(request)
        return [(request, request.result()) for request in scheduled if request.finish_reason is not None]

    def _run_together(self, states: list[list[State]]) -> list[list[SequenceOutput]]:
        """Each request's outputs, or none at all if the requests must run one by one."""
        try:
            outputs = iter(self._run([state for own in states for state in own]))
        except OutsideVocabulary:
            # A bare callable shows its vocabulary only in a pass. One by one, only the request at fault fails.
            return [[] for _ in states]
        return [[next(outputs) for _ in own] for own in states]

    def _run(self, states: list[State]) -> list[SequenceOutput]:
        try:
            return self._runner.run(states) if states else []
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            message = self._runner.out_of_memory([request._sequence for request in self.stepped])
            message += f" ({str(error).splitlines()[0]})" if str(error) else ""
            # Those who have just joined give up their slots, so that a retry without one of them needs fewer.
            for request in self.stepped:
                if not request.forwards:
                    self._runner.free(request._sequence, idle=False)
        # Raised out here, where no traceback holds the failed pass's tensors, so that a retry has the memory.
        raise torch.cuda.OutOfMemoryError(message)

    def _finish(self, request: Request, reason: str | None = None, error: Exception | None = None) -> None:
        self._scheduler.remove(request)
        self._runner.free(request._sequence, idle=not self.busy)
        request._finish(reason, error)


def _params(options: dict[str, Any]) -> DecodeParams:
    return DecodeParams(**split(options, DecodeParams)[0])
