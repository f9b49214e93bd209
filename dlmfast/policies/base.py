"""What a policy is, for users and for the decode loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy as np

    from ..scoring.scores import BlockScores, Scores


@dataclass(frozen=True)
class RowState:
    """Where one row stands before a step. Positions count from the answer's start."""

    gen_length: int
    block_start: int
    unmasked: int  # in the whole answer
    steps: int
    memory: dict[str, Any] = field(default_factory=dict)  # the policy's own; one per row, kept for the whole answer


class Policy(Protocol):
    """A policy of your own. See docs/policies.md."""

    def select(self, scores: Scores, state: RowState) -> Any:
        """Given one row's block, returns the positions to commit: a bool mask over the block, or indices into it."""


class Choice(NamedTuple):
    """Positions count from the block's start."""

    picks: np.ndarray  # masked positions to commit
    steps: int = 1  # taken on these scores, idle ones included
    phase: str | None = None  # DiCo's, in the step that committed
    zones: Sequence[tuple[int, int]] = ()  # and its zones, by first and last position


class Selector(Protocol):
    """Follows one row on the host: how the loop runs each policy that the kernels do not apply themselves."""

    def advance(self, block: BlockScores, state: RowState) -> Choice: ...
