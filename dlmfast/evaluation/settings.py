"""One evaluation's settings. Building them checks all that can be checked without a file or a model."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from .. import policies
from ..policies.base import Policy
from ..policies.imported import read_policy
from ..utils.checks import integer, one_of, real
from .tasks import TASKS
from .tasks.base import PROTOCOLS, Grading
from .voting import read_strategy

FILES = ("data", "shots_file", "system_file")
MOST_QUESTIONS = 10**7


@dataclass(frozen=True)
class Settings:
    """The keywords of `evaluate`, which are also the flags of `dlmfast eval` and the keys of a sweep."""

    task: str
    data: str | os.PathLike[str] | None = None
    protocol: str = "corrected"
    limit: int | None = None
    shots: int | None = None
    shots_file: str | os.PathLike[str] | None = None
    system_file: str | os.PathLike[str] | None = None
    chat: bool | None = None
    policy: str | Policy = "dico"
    strategy: str = "single"
    gen_length: int | None = None
    block_length: int | None = None
    cache: str | None = None
    temperature: float = 0.0
    top_p: float | None = None
    top_k: int | None = None
    cfg_scale: float = 0.0
    seed: int = 0
    batch_size: int = 8
    backend: str = "auto"
    graphs: bool | None = None
    run_code: bool = False
    sandbox: bool = True
    grader_timeout: float | None = None

    def __post_init__(self) -> None:
        def keep(name: str, check: Any, optional: bool = True, **bounds: Any) -> None:
            # Stored as plain Python numbers, so that numpy's can be written as JSON and 0 equals 0.0.
            if getattr(self, name) is not None or not optional:
                object.__setattr__(self, name, check(name, getattr(self, name), **bounds))

        check_grading(self.task, self.protocol, self.grader_timeout)
        one_of("cache", self.cache, (None, "prefix", "dual"))
        one_of("backend", self.backend, ("auto", "torch", "cpu", "triton"))
        for name in ("gen_length", "block_length", "top_k"):
            keep(name, integer, least=1)
        keep("limit", integer, least=1, most=MOST_QUESTIONS)
        keep("shots", integer, most=1000)
        keep("batch_size", integer, False, least=1)
        keep("seed", integer, False, most=2**63)
        keep("temperature", real, False, ends="[)")
        keep("cfg_scale", real, False, ends="[)")
        keep("top_p", real, most=1, ends="(]")
        keep("grader_timeout", real)
        for name in ("chat", "graphs", "run_code", "sandbox"):
            if not isinstance(value := getattr(self, name), bool) and (value is not None or name == "sandbox"):
                raise ValueError(f"{name} must be true or false, not {value!r}")
        for name in FILES:
            if not isinstance(getattr(self, name), str | os.PathLike | None):
                raise ValueError(f"{name} must be the path of a file, not {getattr(self, name)!r}")
        self.read_policy()
        if read_strategy(self.strategy).traces > 1 and not self.temperature:
            raise ValueError(f"strategy {self.strategy!r} needs a temperature above 0: greedy traces are all alike")

    @property
    def grading(self) -> Grading:
        return Grading(self.protocol, self.run_code, self.sandbox, self.grader_timeout)

    def read_policy(self) -> Any:
        """The policy as the decoder takes it."""
        return policies.resolve(read_policy(self.policy) if isinstance(self.policy, str) else self.policy)


def check_grading(task: str, protocol: str, timeout: float | None) -> None:
    one_of("task", task, TASKS)
    one_of("protocol", protocol, PROTOCOLS)
    if protocol == "paper" and TASKS[task].paper is None:
        raise ValueError(f"the paper has no protocol for the task {task}; use the corrected one")
    if timeout is not None:
        real("grader_timeout", timeout, least=0.001, most=86400)


def policy_name(policy: str | Policy) -> str:
    """One spelling for each policy: its parameters in order, without those that are at their default."""
    if isinstance(policy, str):
        name, given = policies.split(policy)
    else:
        name, given = f"{type(policy).__module__}.{type(policy).__qualname__}", getattr(policy, "__dict__", {})
    defaults = policies.defaults(name) if name in policies.BUILT_IN else {}
    listed = [
        f"{key}={int(value) if isinstance(value, float) and value.is_integer() else value}"
        for key, value in sorted(given.items())
        if isinstance(value, str | int | float) and not key.startswith("_") and value != defaults.get(key)
    ]
    return f"{name}:{','.join(listed)}" if listed else name
