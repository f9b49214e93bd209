"""Fast decoding for masked diffusion language models. The names in `__all__` are the public surface."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

if TYPE_CHECKING:
    from . import compat, evaluation
    from .automata.constraint import Constraint
    from .compat.llada import generate
    from .engine.api import decode, infill
    from .engine.engine import Engine
    from .engine.result import Result, Step
    from .loading.api import convert, load
    from .sampling.api import score, unmask
    from .sampling.policies.base import Decision, Policy, RowState
    from .sampling.scores import Scores
    from .text.llm import LLM
    from .transducer.lm import TransducedLM

__all__ = [
    "LLM",
    "Constraint",
    "Decision",
    "Engine",
    "Policy",
    "Result",
    "RowState",
    "Scores",
    "Step",
    "TransducedLM",
    "compat",
    "convert",
    "decode",
    "evaluation",
    "generate",
    "infill",
    "load",
    "score",
    "unmask",
]

# Imported on first use, so that `dlmfast --help` does not wait for torch.
_HOMES = {
    "Constraint": "automata.constraint",
    "Decision": "sampling.policies.base",
    "Engine": "engine.engine",
    "LLM": "text.llm",
    "Policy": "sampling.policies.base",
    "Result": "engine.result",
    "RowState": "sampling.policies.base",
    "Scores": "sampling.scores",
    "Step": "engine.result",
    "TransducedLM": "transducer.lm",
    "convert": "loading.api",
    "decode": "engine.api",
    "generate": "compat.llada",
    "infill": "engine.api",
    "load": "loading.api",
    "score": "sampling.api",
    "unmask": "sampling.api",
}


def __getattr__(name: str) -> Any:
    if name in ("compat", "evaluation"):
        return importlib.import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
