"""The policy protocol: `select(scores, state)` returns what to commit, and what to mask again."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

if TYPE_CHECKING:
    import torch

    from ...ops.interface import Backend
    from ...ops.rules import Rule
    from ..scores import BlockScores, Scores

NO_POSITIONS = np.empty(0, np.int64)


@dataclass(frozen=True)
class RowState:
    """Where one row stands before a step. Positions count from the answer's start."""

    gen_length: int
    block_start: int
    unmasked: int  # in the whole answer
    steps: int
    memory: dict[str, Any] = field(default_factory=dict)  # the policy's own; one per row, kept for the whole answer
    # Built-in policies never remask, so only a user's policy is given these two.
    tokens: torch.Tensor | None = field(default=None, compare=False)  # the block's ids, masks included
    committed: torch.Tensor | None = field(default=None, compare=False)  # bool: the block's remaskable positions
    random: np.random.Generator | None = field(default=None, compare=False)  # the row's stream, if "random" is needed


@dataclass(frozen=True, eq=False)
class Decision:
    """What a policy returns in order to remask. Each field is indices into the block, or a bool mask over it."""

    commit: Any = ()
    remask: Any = ()


class Policy(Protocol):
    """Your own policy. It may also have `needs`, a set of "logits", "kl" and "random". See docs/custom-policies.md."""

    def select(self, scores: Scores, state: RowState) -> Any:
        """Given one row's block, returns a `Decision`, or only the positions to commit."""


class Choice(NamedTuple):
    """A checked decision, with what the trace shows of it. Positions count from the block's start."""

    picks: np.ndarray  # masked positions to commit
    steps: int = 1  # taken on these scores, including those that committed nothing
    phase: str | None = None  # DiCo's, in the step that committed
    zones: Sequence[tuple[int, int]] = ()  # and its zones, by first and last position
    remask: np.ndarray = NO_POSITIONS  # committed positions to mask again
    may_remask: bool = False  # the policy returned a `Decision`, so a later step may remask even if this one does not


class BasePolicy(ABC):
    """A policy as the engine runs it. One object serves all rows: what it knows of a row stands in `state.memory`."""

    name: str
    needs: frozenset[str] = frozenset()
    may_remask = False
    # Whether a block's first step always commits its first position. With shifted logits (Dream), the cached passes
    # then need not recompute the token before the block.
    commits_first_position = False

    @property
    def device_rule(self) -> Rule | None:
        """The rule that a kernel may apply in place of `select`, if there is one."""
        return None

    @property
    def logits_blocks(self) -> int:
        """How many blocks, from the current one on, the policy needs the logits of at every position."""
        return 1 if self.needs & {"logits", "kl"} else 0

    @abstractmethod
    def select(self, scores: BlockScores, state: RowState) -> Choice:
        """Decides one step of one row."""

    def on(self, backend: Backend) -> BasePolicy:
        """The form of the policy that runs on a back end."""
        return self

    def copy_memory(self, memory: dict[str, Any]) -> dict[str, Any]:
        return copy.deepcopy(memory)

    def select_on_counts(
        self, scores: BlockScores, gen_length: int, block_start: int, unmasked: int, steps: int, memory: dict[str, Any]
    ) -> Choice:
        """`select`, from the first fields of `RowState`. Building one takes as long as a step of DiCo in C++."""
        return self.select(scores, RowState(gen_length, block_start, unmasked, steps, memory))


class EnginePolicy(BasePolicy):
    """A policy that needs other scores than those of a block's masks, so that only the engine can run it."""

    def select(self, scores: BlockScores, state: RowState) -> Choice:
        raise ValueError(f"policy {self.name} decides what each pass computes; use decode, LLM or Engine for it")
