"""Runs a policy for one row, and holds all that must last from one step to the next."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from ..ops.buffers import Banned
from ..ops.interface import Backend
from .policies.base import BasePolicy, Choice, RowState
from .scores import BlockScores


class PolicyState:
    def __init__(
        self, policy: BasePolicy, backend: Backend, mask_id: int, banned: Banned | None = None, surplus: int = 0
    ) -> None:
        """`surplus` counts the positions past the answer that fill up a block-causal model's last block."""
        self.policy = policy.on(backend)
        self.backend, self.mask_id, self.banned = backend, mask_id, banned or Banned()
        self.reads_answer = bool(policy.may_remask or policy.needs or policy.logits_blocks)
        self.memory: dict[str, Any] = {}
        self.surplus, self.remasked = surplus, 0
        self.remasking = False  # whether a token of the current block may still be taken back
        # The previous pass's logits and the answer position of their first row. Copies share them, so never edit them.
        self._previous: tuple[int, torch.Tensor] | None = None

    def copy(self) -> PolicyState:
        twin = object.__new__(PolicyState)
        twin.__dict__ = self.__dict__ | {"memory": self.policy.copy_memory(self.memory)}
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> PolicyState:
        return self.copy()

    def step(
        self,
        scores: BlockScores,
        answer: np.ndarray,
        block_start: int,
        steps: int,
        given: np.ndarray | None = None,
        random: np.random.Generator | None = None,
        logits: torch.Tensor | None = None,
    ) -> Choice:
        """Decides one step. The caller applies the choice, whose remasks are all legal.

        `answer` holds the tokens before the step, and `given` marks those that may never be remasked. `logits` is
        [n, V] from `block_start` on, for a policy whose `logits_blocks` is not 0, and covers at least the block.
        """
        policy = self.policy
        if policy.logits_blocks:
            if logits is None:
                raise ValueError(f"policy {policy.name} needs the logits of its whole block")
            scores = self._with_needs(scores, logits, block_start)
        known = answer != self.mask_id
        progress = len(answer), block_start, int(np.count_nonzero(known)), steps, self.memory
        random = random if "random" in policy.needs else None
        if not policy.may_remask:
            return policy.select(scores, RowState(*progress, random=random))

        block = slice(block_start, block_start + len(scores.token))
        committed = known[block] if given is None else known[block] & ~given[block]
        tokens = torch.from_numpy(answer[block].astype(np.int64))
        choice = policy.select(scores, RowState(*progress, tokens, torch.from_numpy(committed.copy()), random))
        # A row may remask as many positions as its answer has, so that every decode ends.
        budget = len(answer) - self.surplus
        remask = np.intersect1d(choice.remask, np.flatnonzero(committed))[: max(budget - self.remasked, 0)]
        self.remasked += len(remask)
        self.remasking = (self.remasking or choice.may_remask) and self.remasked < budget
        return choice._replace(remask=remask)

    def step_on_counts(
        self, scores: BlockScores, gen_length: int, block_start: int, unmasked: int, steps: int
    ) -> Choice:
        """`step`, unless the policy `reads_answer`."""
        return self.policy.select_on_counts(scores, gen_length, block_start, unmasked, steps, self.memory)

    def _with_needs(self, scores: BlockScores, logits: torch.Tensor, block_start: int) -> BlockScores:
        needs, length = self.policy.needs, len(scores.token)
        # A copy, because the next replay of a CUDA graph overwrites its output.
        logits = logits.clone(memory_format=torch.contiguous_format)
        if (banned := self.banned.table(logits)) is not None:
            logits.masked_fill_(banned, -math.inf)
        if needs & {"kl", "reverse_kl"}:
            scores = scores._replace(kl=self._kl(logits[:length], block_start))
            self._previous = block_start, logits
        if "logits" in needs:
            # The policy may edit its logits, so it never gets those that the next KL reads.
            scores = scores._replace(logits=logits[:length].clone() if "kl" in needs else logits[:length])
        return scores

    def _kl(self, logits: torch.Tensor, block_start: int) -> np.ndarray:
        """One value for each position of the block; +inf where the previous pass did not cover it."""
        if self._previous is not None:
            first, previous = self._previous
            previous = previous[block_start - first :][: len(logits)].to(logits.dtype)
            if len(previous) == len(logits):
                p, q = (logits, previous) if "reverse_kl" in self.policy.needs else (previous, logits)
                return self.backend.kl(p, q).cpu().numpy()
        return np.full(len(logits), np.inf, np.float32)
