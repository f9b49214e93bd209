"""Times several ways to do one thing, in turns, so that a noisy machine disturbs them alike."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

# Written before each GPU timing, to empty the L2 cache. It is several times the size of any card's.
FLUSH_BYTES = 256 << 20
# A CPU call shorter than this is repeated, and the mean is taken.
SHORTEST_TIMING = 2e-3


@dataclass
class Comparison:
    """`variants` are the ways to time, dlmfast's first. `facts` describe the case, and are stored with the times."""

    group: str
    facts: dict[str, Any]
    variants: Mapping[str, Callable[[], object]]
    device: torch.device
    rounds: int = 7
    threads: int = 1
    seconds: dict[str, float] = field(default_factory=dict)  # the best time of each
    failed: dict[str, str] = field(default_factory=dict)  # baselines that cannot run here, and why

    def run(self) -> dict[str, Any]:
        self.time_once(self.variants)  # warms up, and compiles
        self.seconds.clear()
        for _ in range(self.rounds):
            self.time_once(self.variants)
        return self.record()

    def time_once(self, names: Iterable[str]) -> None:
        before = torch.get_num_threads()
        try:
            for name in (name for name in names if name not in self.failed):
                torch.set_num_threads(self.threads)
                try:
                    seconds = self._time(self.variants[name])
                except RuntimeError as error:  # no memory for float64, or no compiler for torch.compile
                    if name == next(iter(self.variants)):
                        raise
                    self.failed[name] = f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
                else:
                    self.seconds[name] = min(seconds, self.seconds.get(name, seconds))
        finally:
            torch.set_num_threads(before)

    def record(self) -> dict[str, Any]:
        where = {"device": self.device.type, "threads": self.threads}
        return {"group": self.group, **where, **self.facts, "seconds": dict(self.seconds), "failed": self.failed}

    @torch.no_grad()
    def _time(self, function: Callable[[], object]) -> float:
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):
                start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                torch.zeros(FLUSH_BYTES, dtype=torch.uint8, device=self.device)
                start.record()
                function()
                end.record()
                end.synchronize()
                return start.elapsed_time(end) / 1e3
        calls, began = 0, time.perf_counter()
        while not calls or time.perf_counter() - began < SHORTEST_TIMING:
            function()
            calls += 1
        return (time.perf_counter() - began) / calls
