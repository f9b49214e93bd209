"""What `decode`, `infill` and `Engine.step` return, and what `on_step` receives."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch


@dataclass(frozen=True, eq=False)
class Result:
    """The tensors are on the prompt's device. From `infill`, those by position have the shape of its input."""

    tokens: torch.Tensor  # [batch, gen_length]: the answer alone
    order: torch.Tensor  # which committing step filled each position, from 0; -1 if none did
    confidence: torch.Tensor  # at the moment of the commit; 0 where `order` is -1
    steps: torch.Tensor  # [batch]: idle ones included
    forwards: torch.Tensor  # [batch]: the forward passes that the row took part in
    seconds: float
    backend: str  # the one that ran
    # The logarithm of `confidence`, also where that rounds to 0 or 1. 0 where `order` is -1.
    logprobs: torch.Tensor = field(default_factory=lambda: torch.empty(0))
    finish_reasons: tuple[str | None, ...] = ()  # for each row, as `Request.finish_reason`
    error: Exception | None = None  # why an engine's request failed; `decode` and `infill` raise it instead

    @property
    def srr(self) -> float:
        """The step reduction ratio: committed positions per forward pass, summed over rows."""
        return self._committed / max(int(self.forwards.sum()), 1)

    @property
    def tps(self) -> float:
        """Tokens per second: committed positions over the wall time."""
        return self._committed / self.seconds

    @property
    def _committed(self) -> int:
        return int((self.order >= 0).sum())


@dataclass(frozen=True, eq=False)
class Step:
    """The rows that have just taken a step. The tensors are CPU copies, [len(rows), length], yours to keep."""

    rows: list[int]  # their indices in the batch
    tokens: torch.Tensor  # laid out as in `Result`, with the mask id where nothing is committed yet
    committed: torch.Tensor  # bool: what this step filled
    confidence: torch.Tensor  # as in `Result`, and at the block's masks, that of the token they would have taken
    done: list[bool]  # for each row, whether this was its last step
    phases: list[str | None]  # for each row, DiCo's "divide", "conquer" or "finalize"; in "divide" it commits seeds
    zones: list[list[tuple[int, int]]]  # for each row, DiCo's zones, by first and last position
