"""What a policy is, for users and for the decode loop."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import numpy as np

    from ..scores import Block, Scores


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


class Selector(Protocol):
    """Follows one row on the host: how the loop runs each policy that the kernels do not apply themselves."""

    def advance(self, block: Block, state: RowState) -> tuple[np.ndarray, int]:
        """Returns the masked positions to commit, and the steps taken on these scores, idle ones included."""
