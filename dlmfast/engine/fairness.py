"""Keeps one caller's costly requests from holding up the others. It changes when a step is taken, and never a token."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Collection, Mapping

from .request import Request

# The transitions that a constraint's step may follow, and still count as cheap: a few milliseconds' worth.
CHEAP = 1 << 21
# Those of all costly steps in one pass, unless a single one has more.
PER_PASS = 8 * CHEAP
# After a pass of this many token rows, a caller rests if it has so many times the tokens of another. Callers of like
# size never do, since that would only make their batches smaller.
LARGE_PASS, LARGER = 1024, 8
# A rest lasts this many times as long as the work that caused it.
REST = 2


class Fairness:
    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self._costs: dict[Request, int] = {}  # of the running requests whose constraints are costly
        self._pass_started = self._constraints_rest_until = self._large_rest_until = 0.0

    def has_place(self, request: Request, running: Collection[Request]) -> bool:
        """A caller that holds every place lends one: its newest request sits out while the newcomer runs."""
        if len(running) != self.batch_size:
            return len(running) < self.batch_size
        owners = {each.owner for each in running}
        return self.batch_size > 1 and len(owners) == 1 and request.owner not in owners

    def admit(self, request: Request) -> None:
        sequence = request._sequence
        positions = min(sequence.grid.sub_block_length, sequence.grid.stop - sequence.grid.start)
        if sequence.constraint is not None and (cost := sequence.constraint.cost(positions)) > CHEAP:
            self._costs[request] = cost

    def remove(self, request: Request) -> None:
        self._costs.pop(request, None)

    def sitting_out(self, last_served: Mapping[Request, int]) -> set[Request]:
        """Those of the running requests, given in the order of admission, that the next pass leaves out."""
        self._pass_started = now = time.perf_counter()
        out = set(list(last_served)[-2:-1]) if len(last_served) > self.batch_size else set()
        resting = out | (self._larger(last_served) if now < self._large_rest_until else set())
        if now < self._constraints_rest_until:
            resting |= self._costs.keys()
        out = resting if len(resting) < len(last_served) else out

        waiting, spent = sorted(self._costs.keys() - out, key=lambda each: (last_served[each], each.id)), 0
        for served, request in enumerate(waiting):
            if (spent := spent + self._costs[request]) > PER_PASS and served:
                return out.union(waiting[served:])
        return out

    def end_pass(self, rows: int) -> None:
        now = time.perf_counter()
        if rows >= LARGE_PASS:
            self._large_rest_until = now + REST * (now - self._pass_started)
        if seconds := sum(request._sequence.constraint_seconds for request in self._costs):
            self._constraints_rest_until = now + REST * seconds
        for request in self._costs:
            request._sequence.constraint_seconds = 0.0

    @staticmethod
    def _larger(running: Collection[Request]) -> set[Request]:
        tokens = Counter[object]()
        for request in running:
            tokens[request.owner] += len(request._sequence.tokens)
        least = LARGER * min(tokens.values(), default=0)
        return {request for request in running if tokens[request.owner] >= least}
