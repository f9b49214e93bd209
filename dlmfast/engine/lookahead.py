"""Exact lookahead: a pass also scores drafts of later states, and a step that reaches one of them needs no pass."""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict

import numpy as np

from .drafts import can_draft, draft
from .graphs import GRAPH_SIZES
from .runner import ModelRunner, State
from .sequence import Sequence, SequenceOutput


class Lookahead:
    def __init__(self, drafts: int | str, runner: ModelRunner) -> None:
        self.cache = runner.cache
        self.drafts = drafts if isinstance(drafts, int) else 0
        # A CPU is bound by arithmetic, so a draft costs as much as the pass that it might save.
        self.tuner = DraftTuner() if drafts == "auto" and has_spare_rows(runner) else None

    def propose(self, sequences: list[Sequence]) -> list[list[State]]:
        """For each sequence, its own state and then its drafts."""
        states = [[State(each, each.tokens, each.masked, each.draws())] for each in sequences]
        count = self.drafts
        if self.tuner is not None and any(map(can_draft, sequences)):
            count = self.tuner.start_pass(sum(map(self._tokens, sequences)))
        if count:
            for sequence, own in zip(sequences, states, strict=True):
                own += draft(sequence, count)
        if self.tuner is not None and max(map(len, states), default=0) <= count:
            self.tuner.discard_pass()  # with fewer drafts than asked for, it would make that count look cheap
        return states

    def advance(self, sequence: Sequence, states: list[State], outputs: list[SequenceOutput]) -> None:
        """Takes the sequence's step, and a further one for as long as it stands exactly where a draft stood."""
        block, sampler, unused = sequence.block, sequence.sampler, list(range(1, len(states)))
        positions = slice(block.sub_start, block.sub_stop)

        def reached(state: State) -> bool:
            same_tokens = np.array_equal(state.tokens[positions], sequence.tokens[positions])
            return same_tokens and sequence.sampler == sampler and np.array_equal(state.uniform, sequence.draws())

        sequence.count_pass()
        sequence.advance(outputs[0])
        while unused and not sequence.done and sequence.block is block:
            if (hit := next((index for index in unused if reached(states[index])), None)) is None:
                break
            unused.remove(hit)
            sequence.advance(outputs[hit])
        if self.tuner is not None:
            self.tuner.count_hits([index not in unused for index in range(1, len(states))])

    def end_pass(self) -> None:
        if self.tuner is not None:
            self.tuner.end_pass()

    def _tokens(self, sequence: Sequence) -> int:
        start, stop = self.cache.span(sequence)
        return (stop - start) * (2 if sequence.sampler.cfg_scale else 1)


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


def has_spare_rows(runner: ModelRunner) -> bool:
    return runner.device.type == "cuda"
