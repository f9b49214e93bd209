"""RMSNorm, SwiGLU and int8 quantisation. dlmfast/ops/interface.py is their reference.

Each rounds to the model's dtype wherever the official models do, so that fusing does not move bf16 results.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ..ops import int8 as reference
from ..ops.int8 import Quantized
from .common import NEG_INF, launching
from .primitives import await_inputs, load, overlap_options, rounded, store

# Elements a program handles; narrow models get several tokens in one program.
TILE = 2048
ROTATION = tl.constexpr(reference.ROTATION)


@triton.jit
def rotate(x: tl.tensor, TOKENS: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """The Hadamard rotation of each 64 lanes, by the reference's additions in the reference's order."""
    for stage in tl.static_range(6):
        pairs = tl.reshape(x, (TOKENS * LANES >> (stage + 1), 2, 1 << stage))
        is_low = tl.arange(0, 2)[None, :, None] == 0
        sums = tl.sum(pairs, axis=1, keep_dims=True)
        differences = tl.sum(tl.where(is_low, pairs, -pairs), axis=1, keep_dims=True)
        x = tl.reshape(tl.where(is_low, sums, differences), (TOKENS, LANES))
    return x * 0.125


@triton.jit
def largest_size(x: tl.tensor) -> tl.tensor:
    """Each row's largest magnitude. A NaN counts as infinite, since a maximum would drop it."""
    return tl.max(tl.where(x == x, tl.abs(x), -NEG_INF), axis=1, keep_dims=True)


@triton.jit
def to_int8(rotated: tl.tensor, peak: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The values and their row's scale."""
    limit = tl.full(peak.shape, 127.0, tl.float32)
    scaled = rotated * tl.div_rn(limit, tl.maximum(peak, 1e-30))
    # Adding 1.5 * 2^23 rounds to even, and leaves the integer in the low bits.
    values = (scaled + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    return values, tl.where(peak < -NEG_INF, tl.div_rn(peak, limit), float("nan"))


@triton.jit(do_not_specialize=["tokens"])
def add_norm_kernel(
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    update_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    tokens: int,
    eps: float,
    WIDTH: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    TOKENS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Adds if there is an update, normalises if there is a weight, and quantises if there are scales."""
    await_inputs(OVERLAP)
    dtype: tl.constexpr = residual_ptr.dtype.element_ty
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    lane = tl.arange(0, LANES)[None, :]
    at, inside = token * WIDTH + lane, (token < tokens) & (lane < WIDTH)
    x = load(residual_ptr + at, inside)
    if weight_ptr is not None:
        weight = load(weight_ptr + lane, lane < WIDTH)
    if update_ptr is not None:
        x = rounded(x + load(update_ptr + at, inside), dtype)
        store(residual_ptr + at, x, inside)
    if weight_ptr is not None:
        x = rounded(x * tl.rsqrt(tl.sum(x * x, axis=1) / WIDTH + eps)[:, None], dtype) * weight
    if scales_ptr is None:
        store(out_ptr + at, x, inside)
    else:
        rotated = rotate(rounded(x, dtype), TOKENS, LANES)
        values, scales = to_int8(rotated, largest_size(rotated))
        tl.store(out_ptr + token * OUT_WIDTH + lane, values, mask=(token < tokens) & (lane < OUT_WIDTH))
        tl.store(scales_ptr + token, scales, mask=token < tokens)


def add_norm(
    residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor | None, eps: float, int8: bool = False
) -> Any:
    """`residual` must be contiguous."""
    tokens, width = residual.shape
    out, scales = _empty_quantized(residual, width) if int8 else (torch.empty_like(residual), None)
    lanes = triton.next_power_of_2(out.shape[1])
    per_program = max(1, TILE // lanes)
    with launching(out.device):
        add_norm_kernel[(triton.cdiv(tokens, per_program),)](
            out,
            scales,
            residual,
            None if update is None else update.contiguous(),
            weight,
            tokens,
            eps,
            WIDTH=width,
            OUT_WIDTH=out.shape[1],
            LANES=lanes,
            TOKENS=per_program,
            num_warps=min(16, lanes * per_program // 512),
            **overlap_options(out.device),
        )
    return out if scales is None else Quantized(out, scales)


def quantize(x: torch.Tensor) -> Quantized:
    return add_norm(x.contiguous(), None, None, 0.0, int8=True)


@triton.jit(do_not_specialize=["tokens"])
def swiglu_kernel(
    out_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    packed_ptr: tl.tensor,
    tokens: int,
    WIDTH: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    TOKENS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """With `peaks_ptr` it writes the rotated result in fp32, and each piece's largest magnitude."""
    await_inputs(OVERLAP)
    dtype: tl.constexpr = packed_ptr.dtype.element_ty
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    lane = tl.program_id(1) * LANES + tl.arange(0, LANES)[None, :]
    inside = (token < tokens) & (lane < WIDTH)
    gate = load(packed_ptr + token * (2 * WIDTH) + lane, inside)
    up = load(packed_ptr + token * (2 * WIDTH) + WIDTH + lane, inside)
    x = rounded(gate / (1.0 + tl.exp(-gate)), dtype) * up
    if peaks_ptr is not None:
        x = rotate(rounded(x, dtype), TOKENS, LANES)
        tl.store(peaks_ptr + token * tl.num_programs(1) + tl.program_id(1), largest_size(x), mask=token < tokens)
    store(out_ptr + token * OUT_WIDTH + lane, x, (token < tokens) & (lane < OUT_WIDTH))


@triton.jit(do_not_specialize=["tokens"])
def round_kernel(
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rotated_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    tokens: int,
    PIECES: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    TOKENS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    lane, piece = tl.program_id(1) * LANES + tl.arange(0, LANES)[None, :], tl.arange(0, PIECES)[None, :]
    inside, pieces = (token < tokens) & (lane < OUT_WIDTH), tl.num_programs(1)
    peaks = load(peaks_ptr + token * pieces + piece, (token < tokens) & (piece < pieces))
    values, scales = to_int8(load(rotated_ptr + token * OUT_WIDTH + lane, inside), largest_size(peaks))
    tl.store(out_ptr + token * OUT_WIDTH + lane, values, mask=inside)
    if tl.program_id(1) == 0:
        tl.store(scales_ptr + token, scales, mask=token < tokens)


def swiglu(packed: torch.Tensor, int8: bool = False) -> torch.Tensor | Quantized:
    """A token's row is spread over several programs, so quantising it takes a second launch, once its peak is known."""
    tokens, width = len(packed), packed.shape[1] // 2
    out, scales = _empty_quantized(packed, width) if int8 else (packed.new_empty((tokens, width)), None)
    lanes = min(TILE, triton.next_power_of_2(out.shape[1]))
    grid = triton.cdiv(tokens, TILE // lanes), triton.cdiv(out.shape[1], lanes)
    shared = {"OUT_WIDTH": out.shape[1], "LANES": lanes, "TOKENS": TILE // lanes, **overlap_options(out.device)}
    with launching(out.device):
        if scales is None:
            swiglu_kernel[grid](out, None, packed.contiguous(), tokens, WIDTH=width, **shared)
            return out
        rotated, peaks = scales.new_empty(out.shape), scales.new_empty((tokens, grid[1]))
        swiglu_kernel[grid](rotated, peaks, packed.contiguous(), tokens, WIDTH=width, **shared)
        round_kernel[grid](out, scales, rotated, peaks, tokens, PIECES=triton.next_power_of_2(grid[1]), **shared)
    return Quantized(out, scales)


def _empty_quantized(like: torch.Tensor, width: int) -> Quantized:
    values = like.new_empty((len(like), width + -width % ROTATION.value), dtype=torch.int8)
    return Quantized(values, like.new_empty(len(like), dtype=torch.float32))
