"""Exact lookahead: a pass also scores drafts of later states, and a step that reaches one of them needs no pass."""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict

import numpy as np
import torch

from ..models.forward_batch import Segment
from .batch import Row, Scored
from .blocks import Block
from .drafts import Draft, draft
from .graphs import GRAPH_SIZES
from .kv_pool import KVPool
from .sequence import Sequence


def make_lookahead(drafts: int | str, pool: KVPool | None, device: torch.device) -> Lookahead | None:
    if isinstance(drafts, int):
        return Lookahead(drafts, None, pool) if drafts else None
    # A CPU is bound by arithmetic, so a draft costs as much as the pass that it might save.
    return Lookahead(0, DraftTuner(), pool) if has_spare_rows(device) else None


class Lookahead:
    def __init__(self, drafts: int, tuner: DraftTuner | None, pool: KVPool | None) -> None:
        self.drafts, self.tuner, self.pool = drafts, tuner, pool

    def add_drafts(self, sequences: list[Sequence], rows: list[list[Row]], size: int, budget: float) -> None:
        """Appends drafts to each sequence's own row, while the pass has rows to spare and the pool has slots."""
        able = [(sequence, own) for sequence, own in zip(sequences, rows, strict=True) if sequence.can_draft()]
        count = self.tuner.start_pass(size) if self.tuner is not None and able else self.drafts
        if not count:
            return
        sizes = [len(own[0].segments) * len(own[0].segments[0].tokens) for _, own in able]
        room, spare = int(min(count * sum(sizes), budget - size)), None
        if self.pool is not None and room > 0:
            spare = self.pool.spare(room)
            room = len(spare)
        used = 0
        for (sequence, own), cost in zip(able, sizes, strict=True):
            if (affordable := min(count, (room - used) // cost)) > 0:
                for guess in draft(sequence, affordable):
                    own.append(self._row(sequence, own[0], guess, spare, used))
                    used += cost
        if self.tuner is not None and max(map(len, rows), default=0) <= count:
            self.tuner.discard_pass()  # with fewer drafts than asked for, it would make that count look cheap

    def _row(self, sequence: Sequence, own: Row, guess: Draft, spare: np.ndarray | None, used: int) -> Row:
        """A draft reads the sequence's cache, and writes its own keys to the spare slots after the `used` ones."""
        masked, segments = own.masked.copy(), []
        if sequence.scored is sequence.masked:
            for position in guess.commits:
                masked.remove(position)
        for tokens, start, keys, wanted, slots, *rest in own.segments:
            tokens, first = tokens.copy(), sequence.block.sub_start - start
            for position, token in guess.commits.items():
                tokens[first + position] = token
            if slots is not None and spare is not None:
                slots = slots.copy()
                slots[start : start + len(tokens)], used = spare[used : used + len(tokens)], used + len(tokens)
            segments.append(Segment(tokens, start, keys, masked if wanted is own.masked else wanted, slots, *rest))
        return Row(segments, own.width, masked, guess.uniform, own.sampler, own.rule)

    def follow(self, sequence: Sequence, block: Block, rows: list[Row], scored: list[Scored]) -> None:
        """After its own step in `block`, the sequence takes another for as long as it stands where a draft stood."""
        unused, start = list(range(1, len(rows))), rows[0].segments[0].start

        def reached(row: Row) -> bool:
            tokens = row.segments[0].tokens
            return (
                tokens.tobytes() == sequence.tokens[start : start + len(tokens)].tobytes()
                and (row.sampler is sequence.sampler or row.sampler == sequence.sampler)
                and row.uniform.tobytes() == sequence.draws().tobytes()
            )

        while not sequence.done and sequence.block is block:
            hits = [index for index in unused if rows[index].masked == sequence.scored and reached(rows[index])]
            if not hits:
                break
            unused.remove(hits[0])
            sequence.advance(*scored[hits[0]])
        if self.tuner is not None:
            self.tuner.count_hits([index not in unused for index in range(1, len(rows))])

    def end_pass(self) -> None:
        if self.tuner is not None:
            self.tuner.end_pass()


class DraftTuner:
    """For `lookahead="auto"`: picks the number of drafts that has given the most steps a second."""

    COUNTS = (0, 1, 3, 7)
    # A pass is timed this often before its time is trusted: the first may have captured a graph.
    TRIALS = 2
    # Every so many passes, one tries the next larger count, since a hit rate is measured only for drafts made.
    EXPLORE_EVERY = 32
    # Hit rates follow about the last 1 / FORGETTING drafts.
    FORGETTING = 0.03

    def __init__(self) -> None:
        self.hit_rates = [0.4 / rank for rank in range(1, self.COUNTS[-1] + 1)]  # of the first draft, the second, ...
        # By the pass's size without drafts, and the count. The least time, since a disturbance only ever adds to it.
        self.seconds: defaultdict[tuple[int, int], float] = defaultdict(lambda: math.inf)
        self.trials: Counter[tuple[int, int]] = Counter()
        self.passes = 0
        self.current: tuple[tuple[int, int], float] | None = None

    def start_pass(self, tokens: int) -> int:
        # Past the largest graph a pass is bound by arithmetic, as on a CPU.
        counts = [count for count in self.COUNTS if not count or tokens * (count + 1) <= GRAPH_SIZES[-1]]
        size = -(-tokens // GRAPH_SIZES[0])
        self.passes += 1
        count = next((count for count in counts if self.trials[size, count] < self.TRIALS), None)
        if count is None:
            count = max(counts, key=lambda count: (1 + sum(self.hit_rates[:count])) / self.seconds[size, count])
            if self.passes % self.EXPLORE_EVERY == 0:
                count = next((larger for larger in counts if larger > count), count)
        self.trials[size, count] += 1
        self.current = (size, count), time.perf_counter()
        return count

    def count_hits(self, hits: list[bool]) -> None:
        for rank, hit in enumerate(hits):
            self.hit_rates[rank] += self.FORGETTING * (hit - self.hit_rates[rank])

    def discard_pass(self) -> None:
        self.current = None

    def end_pass(self) -> None:
        if self.current is not None:
            key, started = self.current
            self.seconds[key] = min(self.seconds[key], time.perf_counter() - started)
        self.current = None


def has_spare_rows(device: torch.device) -> bool:
    return device.type == "cuda"
