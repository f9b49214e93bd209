"""The decode loop. Every public function that decodes ends up here."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from .row import Row
from .step import Stepper


def run(
    rows: list[Row],
    stepper: Stepper,
    batch_size: int,
    lockstep: bool = False,
    on_step: Callable[[list[Row]], object] | None = None,
) -> int:
    """Decodes all rows, at most `batch_size` at a time, and returns the number of forward passes.

    Each row moves through its blocks at its own pace, unless `lockstep` makes it wait for the slowest.
    """
    # Sorted, so that rows of like length share a batch; longest first, so that a lack of memory shows at once.
    waiting = deque(sorted((row for row in rows if not row.done), key=lambda row: -len(row.tokens)))
    active: list[Row] = []
    passes = 0
    while waiting or active:
        while waiting and len(active) < batch_size:
            active.append(waiting.popleft())
        group = active
        if lockstep:
            earliest = min(row.block_start - row.start for row in active)
            group = [row for row in active if row.block_start - row.start == earliest]
        if stepper.forward.cached:
            # Opening a block takes a whole-sequence pass. Those go first, so that the short passes are always full.
            group = [row for row in group if row.opens_block] or group

        token, values, picked = stepper(group).read()  # forward, score, select, and the step's one host read
        for i, row in enumerate(group):
            row.commit(token[i], values[:, i], picked[i])
        passes += 1

        if on_step is not None:
            on_step(group)
        active = [row for row in active if not row.done]
    return passes
