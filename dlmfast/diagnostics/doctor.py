"""Runs each back end, and the graph path, that this machine has against the reference."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from ..ops import backends, cases
from .decode_check import check_rounded, check_tokens

CPU = torch.device("cpu")


class Finding(NamedTuple):
    check: str
    status: str  # "ok", "absent" or "FAILED"
    detail: str = ""


def examine() -> Iterator[Finding]:
    """Yields each finding as it is made. One failure does not stop the rest."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    places = [("torch", CPU), ("cpu", CPU), *(("torch", gpu) for gpu in gpus), *(("triton", d) for d in gpus or [CPU])]
    for name, device in places:
        try:
            checks = list(_checks(name, device))
        except backends.Unavailable as error:
            yield Finding(f"{name} on {device}", "absent", str(error))
            continue
        for label, check in checks:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("error", message="a step runs eagerly")
                    check()
                yield Finding(f"{name} on {device}: {label}", "ok")
            except Exception as error:  # whatever went wrong is the finding
                yield Finding(f"{name} on {device}: {label}", "FAILED", f"{type(error).__name__}: {error}")


def _checks(name: str, device: torch.device) -> Iterator[tuple[str, Callable[[], object]]]:
    backend = backends.resolve(name, device)
    variants = {"": backend} if (name, device) != ("torch", CPU) else {}
    if name == "cpu":
        from .. import _native
        from ..ops.cpu import CpuBackend

        variants = {f", {simd}": CpuBackend(simd) for simd in _native.simd_targets()}
    for target, variant in variants.items():
        for dtype in cases.VOCABULARIES:
            yield f"kernels, {dtype}{target}", functools.partial(cases.check, variant, device, dtype, cases.CASES)
    # In the interpreter a decode takes seconds, so there the fixed-buffer one stands for both.
    if name != "triton" or device != CPU:
        yield "decoding, eager", functools.partial(check_tokens, name, device, False)
    if name != "torch":
        label = "decoding, fixed buffers" if device == CPU else "decoding, CUDA graphs"
        yield label, functools.partial(check_tokens, name, device, True)
    if name == "cpu" or (name == "triton" and device != CPU):
        for weights in ("bfloat16", "int8"):
            yield f"decoding in {weights}", functools.partial(check_rounded, name, device, weights)
