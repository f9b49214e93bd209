"""The product with a layer's int8 weight. dlmfast/ops/int8.py is its reference."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..ops.int8 import Quantized
from .common import launching
from .primitives import await_inputs, bound, dot, load, overlap_options, store


class Tiling(NamedTuple):
    tokens: int
    outputs: int
    depth: int  # the inputs that one turn of the loop reads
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
    OVERLAP: tl.constexpr,
) -> None:
    # Tokens vary fastest across programs, so that those that run together read the same weights.
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    # Rows past the end repeat the last one, which keeps masks out of the loop.
    weight_rows = weight_ptr + tl.minimum(output, outputs - 1).to(tl.int64)[:, None] * depth
    x_rows = x_ptr + tl.minimum(token, tokens - 1).to(tl.int64)[None, :] * depth
    await_inputs(OVERLAP)

    result = multiply(weight_rows, x_rows, depth, DEPTH, EVEN)
    result *= load(x_scales_ptr + token, token < tokens)[None, :]
    result *= load(weight_scales_ptr + output, output < outputs)[:, None]
    if bias_ptr is not None:
        result += load(bias_ptr + output, output < outputs)[:, None]
    at = token.to(tl.int64)[None, :] * outputs + output[:, None]
    store(out_ptr + at, result, (token < tokens)[None, :] & (output < outputs)[:, None])


def tiling_for(tokens: int, outputs: int) -> Tiling:
    """Every choice fits the 99 KB of shared memory that an sm_89 card gives a program."""
    if tokens > 128:  # bound by arithmetic, so the tiles are large
        return Tiling(128, 128, 128, 8, 3)
    # Bound by reading weights. A narrow layer gets narrow tiles, so that over 100 programs read it, and small tiles
    # get more stages, so that enough bytes are in flight.
    rows, columns = max(16, triton.next_power_of_2(tokens)), 64 if outputs > 8192 else 32
    return Tiling(rows, columns, 256, 4, 5 if rows + columns <= 64 else 3)


def int8_linear(x: Quantized, weight: Quantized, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    """All must be contiguous."""
    tokens, (outputs, depth) = len(x[0]), weight[0].shape
    tiling, out = tiling_for(tokens, outputs), x[0].new_empty((tokens, outputs), dtype=dtype)
    with launching(out.device):
        matmul_kernel[triton.cdiv(tokens, tiling.tokens), triton.cdiv(outputs, tiling.outputs)](
            out,
            *x,
            *weight,
            bias,
            tokens,
            outputs,
            depth,
            TOKENS=tiling.tokens,
            OUTPUTS=tiling.outputs,
            DEPTH=tiling.depth,
            EVEN=depth % tiling.depth == 0,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **overlap_options(out.device),
        )
    return out
