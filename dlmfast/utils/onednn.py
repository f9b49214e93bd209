"""Which float products oneDNN, the library behind torch.ops.mkldnn, does well on this CPU."""

from __future__ import annotations

import functools

import torch

# A oneDNN call costs tens of microseconds more than F.linear, which a smaller weight does not win back.
MIN_WEIGHTS = 1 << 18


def is_faster(dtype: torch.dtype) -> bool:
    """Whether oneDNN beats F.linear on a large weight. That was measured on x86 only, so others keep F.linear."""
    if not (_is_x86() and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and not is_emulated(dtype))


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`weight` is plain or packed."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@functools.cache
def is_emulated(dtype: torch.dtype) -> bool:
    """Whether this is a 16-bit dtype that this CPU cannot multiply, which torch runs far slower than fp32."""
    if dtype not in (torch.bfloat16, torch.float16):
        return False
    if not torch.backends.mkldnn.is_available():
        return True
    if dtype == torch.float16:
        return not torch.ops.mkldnn._is_mkldnn_fp16_supported()
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return True
    # oneDNN claims bf16 on every processor with AVX-512, and emulates it on those without the instructions.
    return _is_x86() and not getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()


def _is_x86() -> bool:
    return torch.backends.cpu.get_cpu_capability().startswith("AVX")
