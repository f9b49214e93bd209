"""Checks a policy's text."""

from __future__ import annotations

from . import resolve
from .base import Policy
from .custom import UserPolicy


def read_policy(text: str) -> str | Policy:
    policy = resolve(text)
    return policy.policy if isinstance(policy, UserPolicy) else text
