"""Heavy libraries are extras, and are imported when a feature first needs them."""

from __future__ import annotations

import importlib.util


def missing(purpose: str, library: str, extra: str) -> str:
    return f"{purpose} needs {library}, from dlmfast's '{extra}' extra: pip install '.[{extra}]' in a checkout"


def require(module: str, purpose: str, extra: str = "eval") -> None:
    if importlib.util.find_spec(module) is None:
        raise ValueError(missing(purpose, module.replace("_", "-"), extra))
