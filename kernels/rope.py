"""RoPE, fused with the norm of each head and the write to the KV cache. Backend.rope is its reference."""

import torch
import triton
import triton.language as tl

from .common import launching
from .primitives import await_inputs, load, overlap_options, rounded, store

# Elements a program handles.
TILE = 1024


@triton.jit(do_not_specialize=["tokens", "slots"])
def rope_kernel(
    queries_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    packed_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    slot_mapping_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    tokens: int,
    slots: int,
    eps: float,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    LANES: tl.constexpr,
    HEADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    # A program takes HEADS consecutive heads of `packed`, be they queries, keys or values, of one token or several.
    flat = tl.program_id(0).to(tl.int64) * HEADS + tl.arange(0, HEADS)[:, None]
    token, head = flat // (Q_HEADS + 2 * KV_HEADS), flat % (Q_HEADS + 2 * KV_HEADS)
    lane = tl.arange(0, LANES)[None, :]
    # Each lane holds two channels: a pair that turns together, or two of those past the 2 * HALF that turn.
    if 2 * HALF == HEAD_DIM:
        first, second = lane, lane + HALF
    else:
        first, second = tl.where(lane < HALF, lane, lane + HALF), lane + tl.where(lane < HALF, HALF, HEAD_DIM // 2)
    inside, is_value = (token < tokens) & (lane < HEAD_DIM // 2), head >= Q_HEADS + KV_HEADS
    low, high = load(packed_ptr + flat * HEAD_DIM + first, inside), load(packed_ptr + flat * HEAD_DIM + second, inside)
    turns = inside & (lane < HALF) & ~is_value
    cos, sin = load(cos_ptr + token * HALF + lane, turns), load(sin_ptr + token * HALF + lane, turns)
    if norms_ptr is not None:
        dtype: tl.constexpr = packed_ptr.dtype.element_ty
        scale = tl.rsqrt(tl.sum(low * low + high * high, axis=1) / HEAD_DIM + eps)[:, None]
        weight_ptr = norms_ptr + (head >= Q_HEADS).to(tl.int32) * HEAD_DIM
        low = tl.where(is_value, low, rounded(rounded(low * scale, dtype) * load(weight_ptr + first, inside), dtype))
        high = tl.where(
            is_value, high, rounded(rounded(high * scale, dtype) * load(weight_ptr + second, inside), dtype)
        )
    # The tables' dtype is the arithmetic's: fp32 for LLaDA, the model's for Dream.
    new_low = rounded(low * cos, cos_ptr.dtype.element_ty) - rounded(high * sin, cos_ptr.dtype.element_ty)
    new_high = rounded(high * cos, cos_ptr.dtype.element_ty) + rounded(low * sin, cos_ptr.dtype.element_ty)
    low, high = tl.where(turns, new_low, low), tl.where(turns, new_high, high)

    if Q_HEADS > 0:
        query_ptr = queries_ptr + (token * Q_HEADS + head) * HEAD_DIM
        store(query_ptr + first, low, inside & (head < Q_HEADS))
        store(query_ptr + second, high, inside & (head < Q_HEADS))
    if KV_HEADS > 0:
        slot = tl.load(slot_mapping_ptr + token, mask=token < tokens, other=0)
        # The value heads follow the key heads in the cache as they do in `packed`.
        entry_ptr = cache_ptr + ((head - Q_HEADS) * slots + slot) * HEAD_DIM
        store(entry_ptr + first, low, inside & (head >= Q_HEADS))
        store(entry_ptr + second, high, inside & (head >= Q_HEADS))


def rope(
    packed: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    head_dim: int,
    cache: torch.Tensor | None = None,
    slot_mapping: torch.Tensor | None = None,
    norms: torch.Tensor | None = None,
    eps: float = 0.0,
) -> torch.Tensor:
    """All but `packed` must be contiguous, and `slot_mapping` within the cache."""
    (tokens, half), heads = cos.shape, packed.shape[1] // head_dim
    kv_heads, slots = (0, 0) if cache is None else cache.shape[1:3]
    queries = packed.new_empty((tokens, heads - 2 * kv_heads, head_dim))
    lanes = triton.next_power_of_2(head_dim // 2)
    per_program = max(1, TILE // (2 * lanes))
    with launching(packed.device):
        rope_kernel[(triton.cdiv(tokens * heads, per_program),)](
            queries if queries.numel() else None,
            cache,
            packed.contiguous(),
            cos,
            sin,
            slot_mapping,
            norms,
            tokens,
            slots,
            eps,
            Q_HEADS=queries.shape[1],
            KV_HEADS=kv_heads,
            HEAD_DIM=head_dim,
            HALF=half,
            LANES=lanes,
            HEADS=per_program,
            num_warps=2,
            **overlap_options(packed.device),
        )
    return queries
