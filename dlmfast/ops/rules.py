"""The rules that pick positions from one step's scores: the definition of csrc/select.cpp and kernels/decide.py.

`values` is [4, block]: each position's confidence, margin, entropy and log-odds. This module does not import torch.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

# The DiCo release adds this to 1 - c in Fast-dLLM's factor rule.
FACTOR_SLACK = 1e-6


@dataclass(frozen=True)
class Rule:
    name: str
    limit: float  # k, threshold, factor, gamma or margin
    sure: float = 1.0  # `margin` only


def ranked(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Sorts the ascending positions `among` by falling confidence, the leftmost first among equals."""
    return among[np.argsort(-values[3, among], kind="stable")]


def apply(rule: Rule, values: np.ndarray, among: np.ndarray) -> np.ndarray:
    """The positions in `among` that the rule picks; possibly none. All comparisons are in fp32."""
    limit, (confidence, margin, entropy, _) = np.float32(rule.limit), values
    if rule.name == "threshold":
        return among[confidence[among] > limit]
    if rule.name == "margin":
        return among[(margin[among] > limit) | (confidence[among] > np.float32(rule.sure))]

    # The other rules take the n most confident, for the largest n whose cost is within the limit.
    order = ranked(values, among)
    cost = n = np.arange(1, len(order) + 1, dtype=np.float32)
    if rule.name == "factor":
        cost = (n + 1) * (1 - confidence[order] + np.float32(FACTOR_SLACK))
    elif rule.name == "entropy_bound":
        entropies = entropy[order].astype(np.float64)
        cost = (entropies.cumsum() - np.maximum.accumulate(entropies)).astype(np.float32)
    return order[: int(n[cost <= limit].max(initial=0))]


def select(rule: Rule, values: np.ndarray, among: np.ndarray) -> np.ndarray:
    """The same, with the top-1 where the rule picks nothing."""
    picks = apply(rule, values, among)
    return picks if len(picks) else ranked(values, among)[:1]
