"""Chooses the back end that makes each step's decision."""

from __future__ import annotations

import functools
import importlib
import os
import warnings
from types import ModuleType

import torch

from ..utils.checks import one_of
from . import layer_check, layer_reference, selfcheck
from .base import Backend
from .reference import TorchBackend

NAMES = ("auto", "torch", "cpu", "triton")


def resolve(name: str, device: torch.device) -> Backend:
    """The back end for tensors on `device`. One that is named and cannot run is an error; "auto" warns instead."""
    one_of("backend", name, NAMES)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"no back end takes tensors on {device}; move them to the CPU or a CUDA device")
    if name == "torch":
        return TorchBackend()
    if name == "auto":
        name = "cpu" if device.type == "cpu" else "triton"
        if not _usable(name, device):
            return TorchBackend()
    return _cpu(device) if name == "cpu" else _triton(device)


def default_name(device: torch.device) -> str:
    """The back end for a model used outside an engine, which may be on any of torch's devices."""
    return resolve("auto", device).name if device.type in ("cpu", "cuda") else "torch"


def layer_ops(backend: str, device: torch.device, dtype: torch.dtype) -> ModuleType:
    """The back end's operations for a transformer layer, where it has them for this dtype; else the reference's."""
    if backend == "triton" and dtype != torch.float64:
        return importlib.import_module(".layer_gpu", __package__)
    if backend == "cpu" and device.type == "cpu" and dtype != torch.float64:
        return importlib.import_module(".layer_cpu", __package__)
    return layer_reference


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
        selfcheck.check_decisions(backend, device, small=True)
        layer_check.check_layer_kernels(layer_ops("triton", device, torch.bfloat16), device, torch.bfloat16)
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
        from .gpu import TritonBackend
    except ImportError as error:
        raise Unavailable(f"backend 'triton' needs Triton, which did not load ({error}); pip install triton") from error
    if device.type == "cpu" and not INTERPRETED:
        raise needs_gpu
    return TritonBackend()
