"""A user's policy object: finding its class by name, and checking what it asks for and what it returns."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from ...utils.checks import one_of
from ...utils.imports import import_attribute
from .base import NO_POSITIONS, BasePolicy, Choice, Decision, Policy, RowState

if TYPE_CHECKING:
    from ..scores import BlockScores

NEEDS = ("logits", "kl", "random")


class UserPolicy(BasePolicy):
    """Gives the user's object torch tensors, and makes sure that each step commits something."""

    may_remask = True

    def __init__(self, policy: Policy) -> None:
        self.policy, self.name = policy, type(policy).__name__
        needs = getattr(policy, "needs", None) or ()
        listed = list(needs) if isinstance(needs, Iterable) and not isinstance(needs, str) else [needs]
        for need in listed:
            one_of(f"need of policy {self.name}:", need, NEEDS)
        self.needs = frozenset(listed)

    def select(self, scores: BlockScores, state: RowState) -> Choice:
        answer = self.policy.select(scores.as_tensors(), state)
        masked, length = scores.masked(), len(scores.token)
        if isinstance(answer, Decision):
            commit = self._positions(() if answer.commit is None else answer.commit, length, " as `commit`")
            remask = self._positions(() if answer.remask is None else answer.remask, length, " as `remask`")
        else:
            commit, remask = self._positions(answer, length), NO_POSITIONS
        picks = np.intersect1d(commit, masked)
        if not len(picks):
            picks = scores.ranked(masked)[:1]
        return Choice(picks, remask=remask, may_remask=isinstance(answer, Decision))

    def _positions(self, answer: Any, length: int, role: str = "") -> np.ndarray:
        try:
            chosen = np.atleast_1d(answer.detach().cpu().numpy() if hasattr(answer, "detach") else np.array(answer))
        except (TypeError, ValueError, RuntimeError):  # a ragged list, or a dtype that numpy lacks
            chosen = np.array([None])
        if chosen.size == 0:
            return NO_POSITIONS
        if chosen.dtype == bool:
            if chosen.shape == (length,):
                return np.flatnonzero(chosen)
            cause = f"a mask of shape {list(chosen.shape)}"
        elif chosen.dtype.kind not in "iu":
            cause = f"{' '.join(repr(answer).split()):.80}, which is neither bools nor integers"
        elif chosen.squeeze().ndim > 1:  # `nonzero()` gives [n, 1], which is as good as [n]
            cause = f"indices of shape {list(chosen.shape)}"
        elif len(outside := chosen[(chosen < 0) | (chosen >= length)]):
            cause = f"index {outside[0]}, which is out of range"
        else:
            return chosen.astype(np.int64).ravel()
        raise ValueError(
            f"{self.name}.select must return a bool mask of length {length}, "
            f"or indices from 0 to {length - 1}; it returned{role} {cause}"
        )


def import_policy(name: str, parameters: dict[str, Any]) -> Policy:
    """An object of the class named "module.Class"."""
    module_name, _, class_name = name.rpartition(".")
    kind = import_attribute("policy", name)
    if not isinstance(kind, type) or not hasattr(kind, "select"):
        raise ValueError(f"unknown policy {name!r}: {module_name} has no class {class_name} with a select method")
    try:
        return kind(**parameters)
    except Exception as error:  # an unknown parameter, or anything that the user's constructor raises
        raise ValueError(f"policy {name!r}: {type(error).__name__}: {error}") from error
