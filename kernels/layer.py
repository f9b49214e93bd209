"""The three fused operations of a transformer layer. dlmfast/models/layer_ops.py is their reference.

Each rounds to the model's dtype wherever the official models do, so that fusing does not move bf16 results.
"""

import torch
import triton
import triton.language as tl

from .common import launching, options_for

# Elements a program handles; narrow models get several tokens in one program.
TILE = 2048


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """fp32 `x` rounded to the nearest value of `dtype`, as fp32."""
    if dtype == tl.bfloat16:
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


@triton.jit(do_not_specialize=["tokens"])
def add_norm_kernel(
    out_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    update_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    tokens: int,
    eps: float,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    lane = tl.arange(0, LANES)[None, :]
    at, inside = token * WIDTH + lane, (token < tokens) & (lane < WIDTH)
    x = load(residual_ptr + at, inside)
    if update_ptr is not None:
        x = rounded(x + load(update_ptr + at, inside), out_ptr.dtype.element_ty)
        store(residual_ptr + at, x, inside)
    scale = tl.rsqrt(tl.sum(x * x, axis=1) / WIDTH + eps)[:, None]
    store(out_ptr + at, rounded(x * scale, out_ptr.dtype.element_ty) * load(weight_ptr + lane, lane < WIDTH), inside)


def add_norm(residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """`residual` must be contiguous."""
    out = torch.empty_like(residual)
    width = residual.shape[-1]
    tokens, lanes = residual.numel() // width, triton.next_power_of_2(width)
    per_program = max(1, TILE // lanes)
    with launching(out.device):
        add_norm_kernel[(triton.cdiv(tokens, per_program),)](
            out,
            residual,
            None if update is None else update.contiguous(),
            weight,
            tokens,
            eps,
            WIDTH=width,
            LANES=lanes,
            TOKENS=per_program,
            **options_for(lanes * per_program),
        )
    return out


@triton.jit(do_not_specialize=["tokens", "window", "capacity"])
def rope_kernel(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    packed_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    tokens: int,
    window: int,
    capacity: int,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    LANES: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    # A program takes HEADS consecutive heads of `packed`, be they queries, keys or values, of one token or several.
    flat = tl.program_id(0).to(tl.int64) * HEADS + tl.arange(0, HEADS)[:, None]
    token, head = flat // (Q_HEADS + 2 * KV_HEADS), flat % (Q_HEADS + 2 * KV_HEADS)
    lane = tl.arange(0, LANES)[None, :]
    inside = (token < tokens) & (lane < HALF)
    low = load(packed_ptr + flat * (2 * HALF) + lane, inside)
    high = load(packed_ptr + flat * (2 * HALF) + HALF + lane, inside)
    cos, sin = load(cos_ptr + token * HALF + lane, inside), load(sin_ptr + token * HALF + lane, inside)
    # The tables' dtype is the arithmetic's: fp32 for LLaDA, the model's for Dream.
    new_low = rounded(low * cos, cos_ptr.dtype.element_ty) - rounded(high * sin, cos_ptr.dtype.element_ty)
    new_high = rounded(high * cos, cos_ptr.dtype.element_ty) + rounded(low * sin, cos_ptr.dtype.element_ty)

    row = (token.to(tl.int32) // window).to(tl.int64)  # 64-bit division is a slow subroutine
    if Q_HEADS > 0:
        at = ((row * Q_HEADS + head) * window + token - row * window) * (2 * HALF) + lane
        store(queries_ptr + at, new_low, inside & (head < Q_HEADS))
        store(queries_ptr + at + HALF, new_high, inside & (head < Q_HEADS))
    if KV_HEADS > 0:
        column = tl.load(columns_ptr + token, mask=token < tokens, other=0)
        is_key, is_value = (head >= Q_HEADS) & (head < Q_HEADS + KV_HEADS), head >= Q_HEADS + KV_HEADS
        kv_head = head - tl.where(is_value, Q_HEADS + KV_HEADS, Q_HEADS)
        at = ((row * KV_HEADS + kv_head) * capacity + column) * (2 * HALF) + lane
        store(keys_ptr + at, new_low, inside & is_key)
        store(keys_ptr + at + HALF, new_high, inside & is_key)
        store(values_ptr + at, low, inside & is_value)
        store(values_ptr + at + HALF, high, inside & is_value)


def rope(
    packed: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    keys: torch.Tensor | None = None,
    values: torch.Tensor | None = None,
    columns: torch.Tensor | None = None,
) -> torch.Tensor:
    """All but `packed` must be contiguous, and `columns` within the capacity."""
    rows, window, half = cos.shape
    heads = packed.shape[-1] // (2 * half)
    kv_heads, capacity = (0, 0) if keys is None else keys.shape[1:3]
    queries = packed.new_empty((rows, heads - 2 * kv_heads, window, 2 * half))
    lanes = triton.next_power_of_2(half)
    per_program = max(1, TILE // (2 * lanes))
    with launching(packed.device):
        rope_kernel[(triton.cdiv(rows * window * heads, per_program),)](
            queries if queries.numel() else None,
            keys,
            values,
            packed.contiguous(),
            cos,
            sin,
            columns,
            rows * window,
            window,
            capacity,
            Q_HEADS=queries.shape[1],
            KV_HEADS=kv_heads,
            HALF=half,
            LANES=lanes,
            HEADS=per_program,
            **options_for(TILE // 2),
        )
    return queries


@triton.jit(do_not_specialize=["tokens"])
def swiglu_kernel(
    out_ptr: tl.tensor,
    packed_ptr: tl.tensor,
    tokens: int,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    lane = tl.program_id(1) * LANES + tl.arange(0, LANES)[None, :]
    inside = (token < tokens) & (lane < WIDTH)
    gate = load(packed_ptr + token * (2 * WIDTH) + lane, inside)
    up = load(packed_ptr + token * (2 * WIDTH) + WIDTH + lane, inside)
    store(out_ptr + token * WIDTH + lane, rounded(gate / (1.0 + tl.exp(-gate)), out_ptr.dtype.element_ty) * up, inside)


def swiglu(packed: torch.Tensor) -> torch.Tensor:
    width = packed.shape[-1] // 2
    out = packed.new_empty((*packed.shape[:-1], width))
    tokens, lanes = out.numel() // width, min(TILE, triton.next_power_of_2(width))
    with launching(out.device):
        swiglu_kernel[triton.cdiv(tokens, TILE // lanes), triton.cdiv(width, lanes)](
            out, packed.contiguous(), tokens, WIDTH=width, LANES=lanes, TOKENS=TILE // lanes, **options_for(TILE)
        )
    return out
