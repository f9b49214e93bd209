"""Keeps requests whose constraints cost the host much time from holding up the others."""

from __future__ import annotations

import time
from collections.abc import Mapping

from .request import Request

# The transitions that a constraint's step may follow, and still count as cheap: a few milliseconds' worth.
CHEAP = 1 << 21
# Those of all costly steps in one pass, unless a single one has more.
PER_PASS = 8 * CHEAP
# While cheap requests run, costly ones rest this many times as long as their last steps took.
REST = 2


class ConstraintBudget:
    def __init__(self) -> None:
        self.costs: dict[Request, int] = {}  # of the costly requests that are running
        self._rest_until = 0.0

    def admit(self, request: Request) -> None:
        sequence = request._sequence
        positions = min(sequence.grid.sub_block_length, sequence.grid.stop - sequence.grid.start)
        if sequence.constraint is not None and (cost := sequence.constraint.cost(positions)) > CHEAP:
            self.costs[request] = cost

    def sitting_out(self, last_served: Mapping[Request, int]) -> set[Request]:
        """Those of the running requests that the next pass leaves out. The others have waited longer."""
        waiting, spent = sorted(self.costs, key=last_served.__getitem__), 0
        if len(last_served) > len(waiting) and time.perf_counter() < self._rest_until:
            return set(waiting)
        for served, request in enumerate(waiting):
            if (spent := spent + self.costs[request]) > PER_PASS and served:
                return set(waiting[served:])
        return set()

    def end_pass(self) -> None:
        if seconds := sum(request._sequence.constraint_seconds for request in self.costs):
            self._rest_until = time.perf_counter() + REST * seconds
        for request in self.costs:
            request._sequence.constraint_seconds = 0.0
