"""Policies by name: "name", "name:key=value,key=value" or "module.Class:key=value". Nothing here imports torch."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from ...utils.checks import one_of
from . import one_step
from .base import BasePolicy, Policy
from .custom import UserPolicy, import_policy
from .dico import Dico
from .edit import Edit
from .klass import Klass
from .random_order import RandomOrder
from .speculate import Speculate

BUILT_IN: dict[str, Callable[..., BasePolicy]] = {
    "topk": one_step.topk,
    "threshold": one_step.threshold,
    "factor": one_step.factor,
    "entropy_bound": one_step.entropy_bound,
    "margin": one_step.margin,
    "dico": Dico,
    "edit": Edit,
    "speculate": Speculate,
    "klass": Klass,
    "random": RandomOrder,
}
# Those that decide from the scores of a block's masks, and so suit every model, and `unmask`.
STEPWISE = {name: build for name, build in BUILT_IN.items() if build not in (Edit, Speculate)}


def resolve(policy: str | Policy | BasePolicy, *, imports: bool = True) -> BasePolicy:
    """Checks a policy, and returns it in the form that the engine runs.

    "module.Class" imports that module. For text from a stranger pass `imports=False`, which takes built-in names only.
    """
    if isinstance(policy, BasePolicy):
        return policy
    if not isinstance(policy, str):
        if isinstance(policy, type) or not callable(getattr(policy, "select", None)):
            raise ValueError(f"policy must be a name, or an object with a select(scores, state) method, not {policy!r}")
        return UserPolicy(policy)
    name, parameters = split(policy)
    if imports and "." in name and all(part.isidentifier() for part in name.split(".")):
        return UserPolicy(import_policy(name, parameters))
    one_of("policy", name, BUILT_IN)
    for key in parameters:
        one_of(f"{name} parameter", key, defaults(name))
    try:
        return BUILT_IN[name](**parameters)
    except ValueError as error:
        raise ValueError(f"policy {policy!r}: {error}") from None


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
