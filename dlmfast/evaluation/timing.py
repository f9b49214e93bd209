"""Decoding against the clock, for evaluation and lm-eval."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..engine.request import Request
from ..engine.result import Result
from ..text.completion import Completion
from ..text.text_engine import TextEngine

WARMUP_PASSES = 2


class TimedEngine(TextEngine):
    """Charges each answer an equal share of the passes that it takes part in. Text and grading are off the clock."""

    def __init__(self, model: Any, tokenizer: Any, **config: Any) -> None:
        super().__init__(model, tokenizer, **config)
        self._launch_early = False  # or a GPU would work while the clock is stopped
        self._warm = False
        self._seconds: dict[Request, float] = defaultdict(float)
        self._uncharged = 0.0

    def measure(self, completions: Iterable[Completion], on_done: Callable[[Completion, float], object]) -> None:
        """Decodes the answers, and hands over each as soon as it ends, with its seconds."""
        # The longest go first: rows of like length then share a pass, and a lack of memory shows at once.
        ordered = sorted(completions, key=lambda each: -len(each.prompt.ids))
        if ordered and not self._warm:
            self._warm_up(ordered[: self.engine.config.batch_size])
            self._warm = True
        self._seconds.clear()
        self.run(ordered, lambda each: each.done and on_done(each, self._seconds.pop(each.request)))

    def _warm_up(self, batch: Sequence[Completion]) -> None:
        """A GPU compiles kernels and captures graphs for each shape that it meets, so it decodes the whole batch."""
        stop_if = None if self.info.device.type == "cuda" else lambda request: request.forwards >= WARMUP_PASSES
        self.run([Completion(each.prompt, each.options, stop_if=stop_if) for each in batch])
        self.engine.reset_prefix_cache()  # or the first answers would be spared their prompts

    def _forward(self) -> dict[Request, Result]:
        # Each pass ends in a read from the device, so the clock needs no other synchronisation.
        started = time.perf_counter()
        results = super()._forward()
        self._uncharged += time.perf_counter() - started
        # A pass that only computed chunks of prompts is charged together with the next.
        if stepped := self.engine.stepped:
            for request in stepped:
                self._seconds[request] += self._uncharged / len(stepped)
            self._uncharged = 0.0
        return results
