"""What `Engine.add` returns: a client's view of one request."""

from __future__ import annotations

import time

import numpy as np
import torch

from ..options import DecodeParams
from .result import Result, Step
from .sequence import Sequence
from .work import Work


class Request:
    """Read-only for clients. Positions count from the answer's start; for infilling, from the row's."""

    def __init__(self, sequence: Sequence, params: DecodeParams, shown: slice, backend: str) -> None:
        self.id = sequence.index  # 0, 1, ... in the order of arrival
        self.owner: object = None  # shared by the requests of one caller, where the engine serves several
        self.params = params  # with the model's defaults filled in
        self.finish_reason: str | None = None  # "stop" (the answer holds an end token), "length", "abort" or "error"
        self._sequence, self._shown, self._backend = sequence, shown, backend
        self._error: Exception | None = None
        self._added, self._started, self._finished = time.perf_counter(), 0.0, 0.0

    def __repr__(self) -> str:
        return f"Request(id={self.id}, steps={self.steps}, finish_reason={self.finish_reason!r})"

    @property
    def steps(self) -> int:
        return self._sequence.steps

    @property
    def forwards(self) -> int:
        return self._sequence.forwards

    @property
    def work(self) -> Work:
        return self._sequence.work

    @property
    def cached_tokens(self) -> int:
        """How many tokens of the prompt it did not compute, because another request had."""
        sequence = self._sequence
        return sequence.tables[0].reused if sequence.tables else sequence.cached_tokens

    @property
    def queued_seconds(self) -> float:
        """How long it has waited for a place in the batch and for room in the KV cache."""
        return (self._started or self._finished or time.perf_counter()) - self._added

    def settled(self) -> list[int]:
        """The answer's first tokens, as far as they can no longer change. They are not cut at an end token."""
        return self._sequence.settled().tolist()

    def top_logprobs(self) -> list[list[tuple[int, float]]]:
        """For each position, the likeliest tokens in the pass that committed it, with their log-probabilities."""
        noted, order = self._sequence.top_logprobs, self._sequence.order
        return [noted.get(at, []) if order[at] >= 0 else [] for at in range(self._shown.start, self._shown.stop)]

    def result(self, *, surplus: bool = False) -> Result:
        """The result so far, as a batch of one row. Where nothing is committed yet, it holds the mask id.

        `surplus` adds the positions past `gen_length` that were decoded to fill a block-causal model's last block.
        """
        shown = self._shown
        if surplus:
            shown = slice(shown.start, max(shown.stop, self._sequence.decoded_stop))
        tokens, order, confidence = self._arrays(shown)
        log_odds = self._sequence.log_odds[shown]
        logprobs = np.where(order < 0, np.float32(0), -np.logaddexp(np.float32(0), -log_odds))
        return Result(
            _row(tokens),
            _row(order),
            _row(confidence),
            torch.from_numpy(np.array([self.steps])),
            torch.from_numpy(np.array([self.forwards])),
            (self._finished or time.perf_counter()) - self._added,
            self._backend,
            _row(logprobs),
            (self.finish_reason,),
            self._error,
        )

    def last_step(self) -> Step:
        """What the last forward pass did, as a `Step` of one row."""
        sequence = self._sequence
        tokens, order, confidence = self._arrays(self._shown)
        phase, zones = None, []
        if sequence.latest is not None:
            start, latest, choice = sequence.last_step()
            start -= self._shown.start
            waiting = np.flatnonzero(tokens[start : start + len(latest.token)] == sequence.mask_id)
            confidence[start + waiting] = latest.confidence[waiting].clip(min=0)  # -inf if just remasked
            phase, zones = choice.phase, [(start + first, start + last) for first, last in choice.zones]
        committed = order >= sequence.commits_before_pass
        done = self.finish_reason is not None
        return Step([self.id], _row(tokens), _row(committed), _row(confidence), [done], [phase], [zones])

    def _arrays(self, shown: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        sequence = self._sequence
        return sequence.tokens[shown].copy(), sequence.order[shown].copy(), sequence.confidence[shown].copy()

    def _start(self) -> None:
        self._started = self._started or time.perf_counter()

    def _finish(self, reason: str | None = None, error: Exception | None = None) -> None:
        if reason is None:
            reason = "length" if self._sequence.end_ids.isdisjoint(self.settled()) else "stop"
        self.finish_reason, self._error, self._finished = reason, error, time.perf_counter()
        self._sequence.close()


def _row(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array[None])
