"""Runs each back end, and the graph path, that this machine has against the reference."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from .. import backends
from ..backends import layer_reference, selfcheck
from ..backends.layer_check import check_int8_kernels, check_layer_kernels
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
    if name == "cpu":
        from .. import _native
        from ..backends.cpu import CpuBackend

        for simd in _native.simd_targets():
            yield f"score and select, {simd}", functools.partial(selfcheck.check_decisions, CpuBackend(simd), device)
    elif (name, device) != ("torch", CPU):
        yield "score and select", functools.partial(selfcheck.check_decisions, backend, device)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        if (ops := backends.layer_ops(name, device, dtype)) is not layer_reference:
            yield f"layer kernels, {dtype}", functools.partial(check_layer_kernels, ops, device, dtype)
            yield f"int8 kernels, {dtype}", functools.partial(check_int8_kernels, ops, device, dtype)
    # In the interpreter a decode takes seconds, so there the fixed-buffer one stands for both.
    if name != "triton" or device != CPU:
        yield "decoding, eager", functools.partial(check_tokens, name, device, False)
    if name != "torch":
        label = "decoding, fixed buffers" if device == CPU else "decoding, CUDA graphs"
        yield label, functools.partial(check_tokens, name, device, True)
    if name == "cpu" or (name == "triton" and device != CPU):
        for weights in ("bfloat16", "int8"):
            yield f"decoding in {weights}", functools.partial(check_rounded, name, device, weights)
