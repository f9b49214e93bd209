"""The hardware and the versions, for `dlmfast doctor` and for stored results."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from ..ops import backends


def hardware() -> dict[str, Any]:
    try:
        simd = getattr(backends.resolve("cpu", torch.device("cpu")), "simd", None)
    except backends.Unavailable:
        simd = None
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return {"cpu": processor_name(), "cores": os.cpu_count(), "simd": simd, "gpu": ", ".join(gpus) or None}


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"dlmfast": __version__, "python": platform.python_version()}
    for name in ("torch", "triton", "transformers", "numpy"):
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            found[name] = None
    return found


def processor_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"(?m)^model name\s*: (.+)", info.read_text(errors="replace")) if info.exists() else None
    return found[1].strip() if found else platform.processor() or platform.machine()
