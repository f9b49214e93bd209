"""Samples each masked position's token: one uniform number against the running sum of the tempered weights."""

import torch
import triton
import triton.language as tl

from ..ops.buffers import SamplerInput
from .common import (
    FLOOR,
    LOWEST,
    NEG_INF,
    NO_INDEX,
    UNSPECIALISED,
    allowed,
    input_arguments,
    launching,
    load_tile,
    options_for,
    source_of,
    tile_for,
)


@triton.jit
def tempered(logits: tl.tensor, reference: tl.tensor, scale: float) -> tl.tensor:
    distance = (logits - tl.maximum(reference, LOWEST)) * scale
    return tl.where(distance > FLOOR, tl.exp(distance), 0.0)


@triton.jit
def locate(weights: tl.tensor, fraction: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The index whose share of the running sum holds `fraction` of the total, and the place inside that share.

    The sums are in float64, so a rare token keeps its share.
    """
    index, weights = tl.arange(0, SIZE), weights.to(tl.float64)
    running, target = tl.cumsum(weights, 0), fraction * tl.sum(weights)
    last = tl.max(tl.where(weights > 0, index, 0))
    found = tl.minimum(tl.min(tl.where((running > target) & (weights > 0), index, NO_INDEX)), last)
    before, share = tl.sum(tl.where(index < found, weights, 0.0)), tl.sum(tl.where(index == found, weights, 0.0))
    return found, (target - before) / share


@triton.jit(do_not_specialize=UNSPECIALISED)
def draw_kernel(
    drawn_ptr: tl.tensor,
    uniform_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    source_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    banned_ptr: tl.tensor,
    row_stride: tl.tensor,
    position_stride: tl.tensor,
    tokens_row_stride: tl.tensor,
    tokens_stride: tl.tensor,
    block: int,
    vocab: int,
    mask_id: int,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row, position = (index // block).to(tl.int64), (index % block).to(tl.int64)
    source = source_of(row, position, source_ptr, tokens_ptr, tokens_row_stride, tokens_stride, block, mask_id)
    scale = tl.load(scales_ptr + row)
    if scale == 0:
        tl.store(drawn_ptr + index, -1)
    elif source >= 0:
        row_ptr = logits_ptr + row * row_stride + source * position_stride
        # Each tile is weighed against its own maximum, so one read is enough to choose among the tiles.
        peaks, masses = tl.full((TILES,), NEG_INF, tl.float32), tl.zeros((TILES,), tl.float32)
        tile = tl.full((), 0, tl.int32)
        while tile * TILE < vocab:
            logits = allowed(
                load_tile(row_ptr, tile * TILE, vocab, TILE), banned_ptr, tile * TILE, vocab, mask_id, TILE
            )
            peak = tl.max(logits)
            peaks = tl.where(tl.arange(0, TILES) == tile, peak, peaks)
            masses = tl.where(tl.arange(0, TILES) == tile, tl.sum(tempered(logits, peak, scale)), masses)
            tile += 1
        shares = masses * tempered(peaks, tl.max(peaks), scale)
        chosen, fraction = locate(shares, tl.load(uniform_ptr + index), TILES)
        inside = allowed(
            load_tile(row_ptr, chosen * TILE, vocab, TILE), banned_ptr, chosen * TILE, vocab, mask_id, TILE
        )
        offset, _ = locate(tempered(inside, tl.max(inside), scale), fraction, TILE)
        tl.store(drawn_ptr + index, chosen * TILE + offset)


def draw(inputs: SamplerInput) -> torch.Tensor:
    """Returns int64 [rows, block], written for masked positions only. A greedy row gets -1."""
    vocab = inputs.logits.shape[2]
    tile = min(2048, tile_for(vocab))  # a float64 running sum over 4096 lanes would crowd the registers
    drawn = torch.empty(inputs.shape, dtype=torch.int64, device=inputs.logits.device)
    with launching(drawn.device):
        draw_kernel[(drawn.numel(),)](
            drawn,
            inputs.uniform,
            inputs.scales(),
            **input_arguments(inputs),
            TILE=tile,
            TILES=max(2, triton.next_power_of_2(triton.cdiv(vocab, tile))),
            **options_for(tile),
        )
    return drawn
