"""The engine: requests in, steps out. Everything that decodes is its client."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..models.info import ModelInfo, describe
from ..options import DecodeParams, EngineConfig, UnknownOption, split
from ..sampling.sampler import Sampler
from ..utils.checks import OutsideVocabulary, is_out_of_memory, real
from .batch import Row, Scored, build_batch
from .cache_modes import resolve_mode
from .lookahead import make_lookahead
from .processor import Processor
from .request import Request
from .result import Result
from .runner import Pending, Runner
from .scheduler import PROMPT_ROWS, Plan, Scheduler
from .sequence import BadLogits
from .work import Extent
from .wrapped_model import WrappedModel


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
        kv_cache_tokens: int | None = None,
        max_batch_tokens: int | None = None,
        prefix_caching: bool = True,
        info: ModelInfo | None = None,
    ) -> None:
        self.config = config = EngineConfig(
            batch_size, cache, backend, graphs, lookahead, kv_cache_tokens, max_batch_tokens, prefix_caching
        )
        self.info = info or describe(model, torch.device("cpu"))
        self.stepped: list[Request] = []  # the requests that took a step in the last forward pass
        self._mode = mode = resolve_mode(config.cache, self.info.decoding)
        self._runner = runner = Runner(model, self.info, config, cached=mode != "none")
        self.backend, self.kv_pool = runner.backend, runner.pool
        extent = Extent(True, not runner.model.narrow) if isinstance(runner.model, WrappedModel) else Extent()
        drafts = make_lookahead(config.lookahead, runner.pool, runner.device)
        self._scheduler = Scheduler(config, mode, runner.pool, drafts, extent, PROMPT_ROWS[runner.device.type])
        self.processor = Processor(self.info, self.backend, runner.pool, isinstance(runner.model, WrappedModel))
        self._launched: tuple[Plan, Pending | Exception] | None = None
        # An engine that keeps prefixes keeps its graphs too, and must leave them to the next one when it is dropped.
        weakref.finalize(self, runner.release).atexit = False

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
        self,
        prompt: Any,
        *,
        priority: float = 0,
        top_logprobs: int = 0,
        sampler: Callable[..., Sampler] = Sampler,
        **options: Any,
    ) -> Request:
        """Queues one prompt's ids, with the keywords of `DecodeParams`. A bad request raises ValueError here.

        So does one that the KV cache could never hold. Waiting requests start with the lowest `priority`.
        `top_logprobs` is how many tokens `Request.top_logprobs` lists. `sampler` lets the drop-ins score as upstream.
        """
        keywords = {"make_sampler": sampler, "top_logprobs": top_logprobs}
        return self._queue(priority, self.processor.request, prompt, _params(options), False, **keywords)

    def add_infill(
        self,
        tokens: Any,
        *,
        priority: float = 0,
        top_logprobs: int = 0,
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
        keywords = {"make_sampler": sampler, "top_logprobs": top_logprobs, "random": random, "first_step": first_step}
        return self._queue(priority, self.processor.request, tokens, _params(options), True, **keywords)

    def add_scoring(self, tokens: Any, start: int, masked: np.ndarray, priority: float, **options: Any) -> Request:
        """Queues one pass over `tokens` with the positions `masked` hidden, which lie in its last block.

        The result covers the continuation, which begins at `start`, as `ScoringSequence` describes.
        """
        return self._queue(priority, self.processor.scoring_request, tokens, start, masked, _params(options))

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

    def reserve_kv_cache(self) -> None:
        """Allocates the whole KV cache now, and keeps it while the engine is idle. It is for a server."""
        self._runner.reserve()

    def reset_prefix_cache(self) -> None:
        """Forgets the prefixes that earlier requests have computed. An idle engine also frees their memory."""
        if self.kv_pool is not None:
            self.kv_pool.forget_prefixes()
        if not self.busy:
            self._runner.rest()

    def launch(self) -> None:
        """Starts the next forward pass, so that a GPU works while the caller does. `step` finishes it.

        Requests that are added meanwhile join the pass after. If this one fails, it is `step` that raises.
        """
        if self._launched is not None or not self.busy:
            return
        plan = Plan()
        try:
            self._scheduler.schedule(plan)
            self._launched = plan, self._launch([row for own in plan.rows for row in own], plan)
        except OutsideVocabulary as error:
            self._launched = plan, error
        except BaseException as error:
            failure = self._fail(plan, error)
            if not isinstance(failure, Exception):
                raise
            self._launched = plan, failure

    def step(self) -> list[tuple[Request, Result]]:
        """Makes one forward pass, and returns the requests that it finished.

        A request whose logits are bad, or whose policy raises, is among them, with the exception as its result's
        `error`. If the pass itself fails, `step` raises, and every request stays as it was.
        """
        self.launch()
        if self._launched is None:
            self.stepped = []
            return []
        (plan, pending), self._launched = self._launched, None
        self.stepped = [request for request in plan.requests if request.finish_reason is None]
        if isinstance(pending, Exception):  # then it names all that may be at fault
            self.stepped += [request for request, _, _ in plan.chunks if request.finish_reason is None]
        scored = self._collect(plan, pending)
        with torch.no_grad():
            ended = self._scheduler.update(plan, scored)
        for request, error in ended:
            self._finish(request, None if error is None else "error", error)
        return [(request, request.result()) for request, _ in ended]

    def _queue(self, priority: float, build: Callable[..., Request], *arguments: Any, **keywords: Any) -> Request:
        priority = real("priority", priority, least=-np.inf)
        self._runner.wake()
        try:
            request = build(*arguments, **keywords)
            self._scheduler.add(request, priority)
        finally:
            if not self.busy:
                self._runner.rest()
        return request

    def _launch(self, rows: list[Row], plan: Plan) -> Pending:
        return self._runner.launch(build_batch(rows, [chunk for _, _, chunk in plan.chunks]))

    def _collect(self, plan: Plan, pending: Pending | Exception) -> list[Scored | Exception]:
        if isinstance(pending, Pending):
            return list(pending.collect())
        if not isinstance(pending, OutsideVocabulary):
            raise pending
        # A bare callable shows its vocabulary only in a pass. One by one, only the request at fault fails.
        scored: list[Scored | Exception] = []
        for rows in plan.rows:
            try:
                scored += self._launch(rows, plan).collect()
            except Exception as error:
                scored += [error] * len(rows)
        return scored

    def _fail(self, plan: Plan, error: BaseException) -> BaseException:
        """Leaves every request as it was before the plan, and returns what `step` is to raise."""
        if isinstance(error, RuntimeError) and is_out_of_memory(error):
            # A new error, with no traceback that holds the failed pass's tensors, so that a retry has the memory.
            cause = f" ({str(error).splitlines()[0]})" if str(error) else ""
            error = torch.cuda.OutOfMemoryError(self._out_of_memory() + cause)
        self._scheduler.cancel(plan)
        return error

    def _out_of_memory(self) -> str:
        """What was too large, and what to do about it."""
        sequences, pool = [request._sequence for request in self._scheduler.running], self.kv_pool
        longest = max(sequences, key=lambda each: each.grid.length)
        block = max(each.block.stop - each.block.start for each in sequences)
        sizes = f"{len(sequences)} rows of up to {longest.grid.length} tokens, in blocks of {block}"
        several = ["lower batch_size (or pass fewer prompts)"] * (len(sequences) > 1)
        bounded = ["lower max_batch_tokens"] * (len(sequences) > 1 or self._mode == "exact")
        lengths = ["shorten the prompt", "lower gen_length or block_length"]
        remedies = several + bounded + (lengths if 2 * longest.grid.start > longest.grid.length else lengths[::-1])
        if pool is not None:
            sizes += f", with a KV cache of {pool.taken * pool.slot_bytes / 1e6:,.0f} MB"
            remedies.append("pass cache='none'")
        return f"out of memory on {self._runner.device} while decoding {sizes}: {', or '.join(remedies)}"

    def _finish(self, request: Request, reason: str | None = None, error: Exception | None = None) -> None:
        self._scheduler.remove(request)
        request._finish(reason, error)
        if isinstance(error, BadLogits) and self.kv_pool is not None:
            self.kv_pool.forget_prefixes()  # a NaN can reach the keys of the blocks that were computed with it
        if not self.busy:
            self._launched = None
            self._runner.rest()


def _params(options: dict[str, Any]) -> DecodeParams:
    return DecodeParams(**split(options, DecodeParams)[0])
