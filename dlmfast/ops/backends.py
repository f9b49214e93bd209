"""Chooses the back end."""

from __future__ import annotations

import functools
import os
import warnings

import torch

from ..utils.checks import one_of
from . import cases
from .interface import Backend

NAMES = ("auto", "torch", "cpu", "triton")


def resolve(name: str, device: torch.device) -> Backend:
    """The back end for tensors on `device`. One that is named and cannot run is an error; "auto" warns instead."""
    one_of("backend", name, NAMES)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"no back end takes tensors on {device}; move them to the CPU or a CUDA device")
    if name == "torch":
        return Backend()
    if name == "auto":
        name = "cpu" if device.type == "cpu" else "triton"
        if not _usable(name, device):
            return Backend()
    return _cpu(device) if name == "cpu" else _triton(device)


def default(device: torch.device) -> Backend:
    """The back end for a model used outside an engine, which may be on any of torch's devices."""
    return resolve("auto", device) if device.type in ("cpu", "cuda") else Backend()


def host() -> Backend:
    return resolve("auto", torch.device("cpu"))


@functools.cache
def _usable(name: str, device: torch.device) -> bool:
    try:
        _cpu(device) if name == "cpu" else _checked(_triton(device), device)
    except Unavailable as error:
        warnings.warn(f"dlmfast is using its slower torch reference, because {error}", RuntimeWarning, stacklevel=4)
        return False
    return True


class Unavailable(ValueError):
    """A back end cannot run here."""


def _checked(backend: Backend, device: torch.device) -> None:
    """Few of our releases meet a GPU first, so the kernels prove themselves on this one before "auto" trusts them."""
    try:
        cases.check(backend, device, torch.bfloat16, cases.FIRST_USE)
    except torch.cuda.OutOfMemoryError:
        raise  # says nothing about the kernels
    except Exception as error:  # Triton's compiler and launcher raise many unrelated types
        raise Unavailable(
            f"its Triton kernels failed their check on {device} ({type(error).__name__}: {error}); run `dlmfast doctor`"
        ) from error


def _cpu(device: torch.device) -> Backend:
    if device.type != "cpu":
        raise Unavailable(f"backend 'cpu' takes CPU tensors, and these are on {device}")
    try:
        from .cpu import CpuBackend
    except ImportError as error:
        raise Unavailable(
            f"backend 'cpu' needs the C++ extension, which did not load ({error}); reinstall dlmfast with g++ or "
            "clang++ present, and do not start Python inside a source tree that was not built"
        ) from error
    return CpuBackend()


def _triton(device: torch.device) -> Backend:
    needs_gpu = Unavailable("backend 'triton' takes CUDA tensors, or CPU ones if Python starts with TRITON_INTERPRET=1")
    # Triton reads the variable on import, so do not import it for a call that is bound to fail.
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        raise needs_gpu
    try:
        from ..kernels.common import INTERPRETED
        from .triton import TritonBackend
    except ImportError as error:
        raise Unavailable(f"backend 'triton' needs Triton, which did not load ({error}); pip install triton") from error
    if device.type == "cpu" and not INTERPRETED:
        raise needs_gpu
    return TritonBackend()
