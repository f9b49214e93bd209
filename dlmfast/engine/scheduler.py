"""Decides which requests run, what the next forward pass computes for each, and applies its scores to them."""

from __future__ import annotations

import heapq
import math
from dataclasses import dataclass, field
from typing import Any

from ..models.forward_batch import Segment
from ..options import EngineConfig
from . import cache_modes
from .batch import Row, Scored
from .fairness import Fairness
from .kv_pool import KVPool, SlotTable
from .lookahead import Lookahead
from .request import Request
from .sequence import Sequence
from .work import Extent

# Without `max_batch_tokens`, the rows of a pass that go to prompts while other requests decode: by device type, about
# the fewest that keep it as efficient as a whole prompt would.
PROMPT_ROWS = {"cpu": 256, "cuda": 4096}


@dataclass
class Plan:
    """One forward pass."""

    requests: list[Request] = field(default_factory=list)  # those that take a step
    rows: list[list[Row]] = field(default_factory=list)  # for each of them: its own, and then its drafts
    # Parts of block-causal prompts, which only fill the cache.
    chunks: list[tuple[Request, SlotTable, Segment]] = field(default_factory=list)
    size: int = 0  # token rows
    shared: list[tuple[SlotTable, int, int]] = field(default_factory=list)  # the positions that others may rely on


class Scheduler:
    """Requests start by priority, then by arrival, while there are places and slots. Each runs until it finishes."""

    def __init__(
        self,
        config: EngineConfig,
        mode: str,
        pool: KVPool | None,
        lookahead: Lookahead | None,
        extent: Extent,
        prompt_rows: int,
    ) -> None:
        self.config, self.mode, self.pool, self.lookahead = config, mode, pool, lookahead
        self.extent, self.prompt_rows = extent, prompt_rows
        self.running: dict[Request, int] = {}  # in the order of admission, each with the last pass that served it
        self.waiting: set[Request] = set()
        # A heap. An aborted request's entry stays until it is reached, or until such entries are the majority.
        self._queue: list[tuple[float, int, Request]] = []
        self._blocked: Request | None = None  # the first in the queue, if it cannot fit until another has finished
        self._passes = 0
        self._fairness = Fairness(config.batch_size)
        self._weights_version = 0

    def add(self, request: Request, priority: float) -> None:
        self.waiting.add(request)
        heapq.heappush(self._queue, (priority, request.id, request))

    def remove(self, request: Request) -> None:
        if request in self.waiting:
            self.waiting.remove(request)
            if len(self._queue) > 2 * len(self.waiting):
                self._queue = sorted(entry for entry in self._queue if entry[-1] in self.waiting)
        elif request in self.running:
            del self.running[request]
            self._fairness.remove(request)
            self._release(request._sequence)
        else:
            raise ValueError(f"request {request.id} belongs to another engine")

    def schedule(self, plan: Plan) -> None:
        """Fills an empty plan. The caller holds it, so that it can be cancelled if this is interrupted."""
        self._admit()
        self._passes += 1
        budget = self.config.max_batch_tokens or math.inf
        decoding, prompts = list[Request](), list[Request]()
        resting = self._fairness.sitting_out(self.running)
        for request in self.running:
            sequence = request._sequence
            if not sequence.done and request not in resting:
                (prompts if self.mode == "exact" and not sequence.forwards else decoding).append(request)
        left = {request: self._rows_left(request._sequence) for request in prompts}

        # Decoding comes first, but leaves up to half of a pass to prompts. Requests that do not all fit take turns.
        limit = max(budget / 2, budget - sum(left.values()))
        if budget < math.inf:
            decoding.sort(key=self.running.__getitem__)
        for request in decoding:
            self._serve(plan, request, limit if plan.size else budget)
        limit = plan.size + self.prompt_rows if budget == math.inf and decoding else budget
        # A short prompt does not wait for all chunks of a long one.
        for request in sorted(prompts, key=lambda each: left[each] > limit - plan.size):
            self._serve(plan, request, limit, may_exceed=budget == math.inf and limit == plan.size + self.prompt_rows)
        if self.lookahead is not None:
            self.lookahead.add_drafts([each._sequence for each in plan.requests], plan.rows, plan.size, budget)

    def update(self, plan: Plan, scored: list[Scored | Exception]) -> list[tuple[Request, Exception | None]]:
        """Applies a pass, whose rows were scored in the plan's order. Returns the requests that have ended."""
        for request, table, chunk in plan.chunks:
            request.work.add(chunk, self.extent)
            table.reused, table.computed = table.reused + chunk.start - table.computed, chunk.keys
        errors, first = {}, 0
        for request, rows in zip(plan.requests, plan.rows, strict=True):
            if request.finish_reason is None:  # it may have been aborted while the device was at work
                try:
                    self._advance(request._sequence, rows, scored, first)
                except Exception as error:  # a user's policy may raise anything
                    errors[request] = error
            first += len(rows)
        if self.lookahead is not None:
            self.lookahead.end_pass()
        self._fairness.end_pass(plan.size)
        return [(each, errors.get(each)) for each in self.running if each._sequence.done or each in errors]

    def cancel(self, plan: Plan) -> None:
        """Undoes the plan of a pass that has failed."""
        if self.pool is None:
            return
        for table, start, stop in plan.shared:
            self.pool.mark(table, start, stop, filled=False)
        # Those who have just joined give up their slots, so that a retry without one of them needs fewer.
        for request in [each for each in self.running if not each.work.tokens]:
            self.remove(request)
            self.add(request, -math.inf)

    def _admit(self) -> None:
        while self.waiting:
            request = self._queue[0][-1]
            if request in self.waiting:
                if not self._fairness.has_place(request, self.running):
                    return
                # Later ones wait too, or a stream of small requests could keep a large one out for ever.
                if request is self._blocked or not self._acquire(request._sequence):
                    self._blocked = request
                    return
                self.waiting.remove(request)
                self.running[request] = 0
                self._fairness.admit(request)
                request._start()
            heapq.heappop(self._queue)

    def _acquire(self, sequence: Sequence) -> bool:
        pool, grid = self.pool, sequence.grid
        if pool is None or sequence.done:
            return True
        if self._weights_version != pool.model.weights_version:
            self._weights_version = pool.model.weights_version
            pool.forget_prefixes()
        shares = self.mode == "exact" and self.config.prefix_caching
        prefixes = [sequence.part(copy, 0, sequence.block.context) for copy in range(sequence.copies)]
        sequence.tables = pool.acquire(grid.length, grid.attention if shares else None, prefixes) or []
        return bool(sequence.tables)

    def _release(self, sequence: Sequence) -> None:
        if self.pool is not None and sequence.tables:
            sequence.cached_tokens = sequence.tables[0].reused
            for copy, table in enumerate(sequence.tables):
                self.pool.release(table, sequence.part(copy, 0, table.computed))
        sequence.tables, self._blocked = [], None

    def _starts(self, sequence: Sequence) -> list[int]:
        assert self.pool is not None
        return [self.pool.first_missing(table) for table in sequence.tables]

    def _rows_left(self, sequence: Sequence) -> int:
        return sum(sequence.block.visible - start for start in self._starts(sequence))

    def _serve(self, plan: Plan, request: Request, limit: float, may_exceed: bool = False) -> None:
        """Adds the request's step if the plan stays within `limit`; otherwise, as much of its prompt as does."""
        sequence = request._sequence
        segments = sequence.segments or self._segments(sequence)
        size = sum([len(each.tokens) for each in segments]) if sequence.copies > 1 else len(segments[0].tokens)
        if plan.size + size > limit:
            may_exceed = may_exceed or not plan.size
            if self.mode == "exact" and min(each.start for each in segments) < sequence.block.context:
                self._add_chunks(plan, request, limit, may_exceed)
                return
            if not may_exceed:
                return
        width = sequence.block.sub_stop - sequence.block.sub_start
        row = Row(segments, width, sequence.scored, sequence.draws(), sequence.sampler, sequence.device_rule)
        plan.requests.append(request)
        plan.rows.append([row])
        plan.size, self.running[request] = plan.size + size, self._passes
        if not sequence.forwards and self.mode == "exact":
            for table, segment in zip(sequence.tables, segments, strict=True):
                self._share(plan, table, segment.start, segment.keys)

    def _segments(self, sequence: Sequence) -> list[Segment]:
        if self.mode == "exact":
            starts, stop = self._starts(sequence), sequence.block.visible
        else:
            start, stop = cache_modes.span(self.mode, sequence)
            starts = [start] * sequence.copies
        segments = cache_modes.step_segments(self.mode, sequence, starts, stop)
        if sequence.cached_block == sequence.block.start and sequence.copies == 1:
            sequence.segments = segments
        return segments

    def _add_chunks(self, plan: Plan, request: Request, limit: float, may_exceed: bool) -> None:
        """A chunk is whole blocks, because the tokens of a block attend to each other."""
        assert self.pool is not None
        sequence, grid = request._sequence, request._sequence.grid.attention
        for copy, table in enumerate(sequence.tables):
            start = self.pool.first_missing(table)
            stop = grid.floor(start + max(int(limit) - plan.size, 0))
            stop = min(max(stop, grid.block_end(start)) if may_exceed else stop, sequence.block.context)
            if start < stop:
                plan.chunks.append((request, table, cache_modes.chunk(sequence, copy, start, stop)))
                plan.size, self.running[request], may_exceed = plan.size + stop - start, self._passes, False
                self._share(plan, table, start, stop)

    def _share(self, plan: Plan, table: SlotTable, start: int, stop: int) -> None:
        """Each layer writes all of a pass's keys before it attends, so others may read these in this very pass."""
        assert self.pool is not None
        plan.shared.append((table, start, stop))
        self.pool.mark(table, start, stop, filled=True)

    def _advance(self, sequence: Sequence, rows: list[Row], scored: list[Any], first: int) -> None:
        """The scores of `rows` begin at `first`."""
        if isinstance(own := scored[first], Exception):
            raise own
        for row in rows:
            for segment in row.segments:
                sequence.work.add(segment, self.extent)
        block = sequence.block
        if sequence.cached_block != block.start:
            sequence.cached_block = block.start
            if self.mode == "exact":
                for table, segment in zip(sequence.tables, rows[0].segments, strict=True):
                    table.reused, table.computed = table.reused + segment.start - table.computed, block.start
        sequence.forwards, sequence.commits_before_pass = sequence.forwards + 1, sequence.commits
        sequence.advance(own[0], own[1])
        if len(rows) > 1 and self.lookahead is not None:
            self.lookahead.follow(sequence, block, rows, scored[first : first + len(rows)])
