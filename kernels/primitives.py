"""What the transformer's kernels share: rounding, matrix instructions, and the overlap of consecutive launches."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from .common import INTERPRETED

IN_INTERPRETER = tl.constexpr(INTERPRETED)
# Earlier releases have `gdc_wait` too, but in some it does not compile (triton-lang/triton#7377).
_TRITON_HAS_OVERLAP = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 6)


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """fp32 `x` rounded to the nearest value of `dtype`, as fp32."""
    if IN_INTERPRETER and dtype == tl.bfloat16:
        # By hand, because the interpreter's own conversion truncates.
        bits = x.to(tl.uint32, bitcast=True)
        nearest = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
        result = tl.where(x == x, nearest, x)
    else:
        result = x.to(dtype).to(tl.float32)
    return result


@triton.jit
def load(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def store(pointer: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointer, rounded(x, pointer.dtype.element_ty).to(pointer.dtype.element_ty), mask=mask)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b on the tensor cores, with `a` first rounded to the type of `b`."""
    if b.dtype == tl.int8:
        total = tl.dot(a, b, total, out_dtype=tl.int32)
    elif IN_INTERPRETER:  # whose bf16 products are wrong
        total = tl.dot(rounded(a.to(tl.float32), b.dtype), b.to(tl.float32), total, input_precision="ieee")
    elif b.dtype == tl.float32:
        total = tl.dot(a, b, total, input_precision="tf32x3")  # three products, for fp32's accuracy
    else:
        total = tl.dot(a.to(b.dtype), b, total)
    return total


def _interpreted_bound(x: tl.tensor) -> int:
    return x.handle.data.item()


@triton.jit
def _compiled_bound(x: tl.tensor) -> tl.tensor:
    return x


# Wraps a run-time bound of `range`, which Triton 3.6's interpreter cannot read under numpy 2.4. A `while` loop would
# do without, but the compiler overlaps loads with arithmetic only in a `for`.
bound = _interpreted_bound if INTERPRETED else _compiled_bound


@triton.jit
def _await_inputs(OVERLAP: tl.constexpr) -> None:
    """Waits for the previous kernel, and lets the next one start. No memory may be read or written before this."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def _carry_on(OVERLAP: tl.constexpr) -> None:
    tl.static_assert(not OVERLAP)


# Chosen out here, because Triton looks up every name in a kernel, even in a branch that it will not compile.
await_inputs = _await_inputs if _TRITON_HAS_OVERLAP else _carry_on


@functools.cache
def capability(device: torch.device) -> int:
    """An NVIDIA GPU's compute capability, such as 90 for an H100; 0 for anything else."""
    if INTERPRETED or device.type != "cuda" or torch.version.cuda is None:
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def can_overlap(device: torch.device) -> bool:
    """Whether this GPU (sm_90 on) and this Triton have programmatic dependent launch.

    A cached step is some 300 short kernels, and that feature lets each start while the one before it ends.
    """
    return capability(device) >= 90 and _TRITON_HAS_OVERLAP


def overlap_options(device: torch.device) -> dict[str, Any]:
    """Launch options for a kernel that calls `await_inputs`."""
    # No fused multiply-add, so that these kernels round where the torch reference does.
    options = {"OVERLAP": False, "enable_fp_fusion": False}
    return options | {"OVERLAP": True, "launch_pdl": True} if can_overlap(device) else options
