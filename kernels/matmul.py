"""Matrix products with a layer's weight. dlmfast/backends/int8_reference.py is the reference for the int8 one."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .common import launching
from .layer import Quantized
from .primitives import await_inputs, bound, dot, load, overlap_options, store

PREFETCH = 1024
OWN_TOKENS = 0


class Tiling(NamedTuple):
    tokens: int
    outputs: int
    depth_bytes: int  # of each row, in one turn of the loop
    warps: int
    stages: int


@triton.jit
def multiply(
    weight_rows: tl.tensor, x_rows: tl.tensor, depth: int, DEPTH: tl.constexpr, EVEN: tl.constexpr
) -> tl.tensor:
    """fp32 [outputs, tokens], from pointers to the rows' starts: [outputs, 1] and [1, tokens]. int8 sums are exact.

    The weight is the left operand, because Hopper's matrix instruction needs 64 rows there, and only 8 on the right.
    """
    lane = tl.arange(0, DEPTH)
    weight_tile, x_tile = weight_rows + lane[None, :], x_rows + lane[:, None]
    sum_type: tl.constexpr = tl.int32 if x_rows.dtype.element_ty == tl.int8 else tl.float32
    total = tl.zeros((weight_rows.shape[0], x_rows.shape[1]), sum_type)
    for start in range(0, bound(depth), DEPTH):
        if EVEN:
            total = dot(tl.load(weight_tile), tl.load(x_tile), total)
        else:
            weights = tl.load(weight_tile, mask=lane[None, :] < depth - start, other=0)
            total = dot(weights, tl.load(x_tile, mask=lane[:, None] < depth - start, other=0), total)
        weight_tile += DEPTH
        x_tile += DEPTH
    return total.to(tl.float32)


@triton.jit(do_not_specialize=["tokens"])
def matmul_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    weight_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    tokens: int,
    outputs: int,
    depth: int,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    PREFETCH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # Tokens vary fastest across programs, so that those that run together read the same weights.
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    # Rows past the end repeat the last one, which keeps masks out of the loop.
    weight_rows = weight_ptr + tl.minimum(output, outputs - 1).to(tl.int64)[:, None] * depth
    x_rows = x_ptr + tl.minimum(token, tokens - 1).to(tl.int64)[None, :] * depth
    if OVERLAP and PREFETCH > 0:
        # While the kernel before this one still runs, the memory bus would stand idle.
        LINE: tl.constexpr = 1024 // weight_ptr.dtype.element_ty.primitive_bitwidth
        lines = weight_rows + tl.minimum(tl.arange(0, PREFETCH // 128) * LINE, depth - 1)[None, :]
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [lines], tl.int32, is_pure=False, pack=1)
    await_inputs(OVERLAP)

    result = multiply(weight_rows, x_rows, depth, DEPTH, EVEN)
    if x_scales_ptr is not None:
        result *= load(x_scales_ptr + token, token < tokens)[None, :]
        result *= load(weight_scales_ptr + output, output < outputs)[:, None]
    if bias_ptr is not None:
        result += load(bias_ptr + output, output < outputs)[:, None]
    at = token.to(tl.int64)[None, :] * outputs + output[:, None]
    store(out_ptr + at, result, (token < tokens)[None, :] & (output < outputs)[:, None])


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if len(x) > OWN_TOKENS or weight.element_size() != 2:
        return torch.nn.functional.linear(x, weight, bias)
    return _matmul(x, None, weight, None, bias, x.dtype)


def int8_linear(x: Quantized, weight: Quantized, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    return _matmul(*x, *weight, bias, dtype)


def tiling_for(tokens: int, outputs: int, itemsize: int) -> Tiling:
    if tokens > 128:
        return Tiling(128, 128, 128, 8, 3)
    return Tiling(max(16, triton.next_power_of_2(tokens)), 64 if outputs > 8192 else 32, 256, 4, 3)


def _matmul(
    x: torch.Tensor,
    x_scales: torch.Tensor | None,
    weight: torch.Tensor,
    weight_scales: torch.Tensor | None,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    """All must be contiguous."""
    tokens, (outputs, depth) = len(x), weight.shape
    tiling = tiling_for(tokens, outputs, weight.element_size())
    step = tiling.depth_bytes // weight.element_size()
    out = x.new_empty((tokens, outputs), dtype=dtype)
    with launching(out.device):
        matmul_kernel[triton.cdiv(tokens, tiling.tokens), triton.cdiv(outputs, tiling.outputs)](
            out,
            x,
            x_scales,
            weight,
            weight_scales,
            bias,
            tokens,
            outputs,
            depth,
            TOKENS=tiling.tokens,
            OUTPUTS=tiling.outputs,
            DEPTH=step,
            EVEN=depth % step == 0,
            PREFETCH=PREFETCH if tokens <= 128 else 0,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **overlap_options(out.device),
        )
    return out
