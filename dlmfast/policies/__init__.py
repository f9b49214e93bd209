"""Policies by name: "name" or "name:key=value,key=value"."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from ..utils.checks import one_of
from . import rules
from .base import Policy
from .dico import Dico
from .rules import Rule

BUILT_IN: dict[str, Callable[..., Rule | Dico]] = {
    "topk": rules.topk,
    "threshold": rules.threshold,
    "factor": rules.factor,
    "entropy_bound": rules.entropy_bound,
    "margin": rules.margin,
    "dico": Dico,
}


def resolve(policy: str | Policy) -> Rule | Dico | Policy:
    if isinstance(policy, str):
        name, parameters = split(policy)
        one_of("policy", name, BUILT_IN)
        for key in parameters:
            one_of(f"{name} parameter", key, defaults(name))
        try:
            return BUILT_IN[name](**parameters)
        except ValueError as error:
            raise ValueError(f"policy {policy!r}: {error}") from None
    if isinstance(policy, type) or not callable(getattr(policy, "select", None)):
        raise ValueError(f"policy must be a name, or an object with a select(scores, state) method, not {policy!r}")
    return policy


def defaults(name: str) -> dict[str, Any]:
    return {key: parameter.default for key, parameter in inspect.signature(BUILT_IN[name]).parameters.items()}


def split(text: str) -> tuple[str, dict[str, Any]]:
    """The name, and the parameters as ints, floats or strings."""
    name, _, listed = text.partition(":")
    parameters: dict[str, Any] = {}
    for item in filter(str.strip, listed.split(",")):
        key, _, value = (part.strip() for part in item.partition("="))
        if not value:
            raise ValueError(f"policy {text!r}: write {item.strip()!r} as key=value")
        if key in parameters:
            raise ValueError(f"policy {text!r}: {key} is given twice")
        parameters[key] = _typed(value)
    return name.strip(), parameters


def _typed(value: str) -> int | float | str:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(value)
    return value
