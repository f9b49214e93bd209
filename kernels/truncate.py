"""Top-p and top-k without a sort. `truncate` in dlmfast/ops/interface.py is the reference.

Both filters keep every logit above some value, so one program for each position finds that value by bisection. Each
round moves a bound to a logit that really occurs, so it takes a handful of rounds, not one for each bit.
"""

import torch
import triton
import triton.language as tl

from .common import NEG_INF, launching, load_tile, options_for, tile_for
from .draw import tempered
from .primitives import bound


@triton.jit
def split_at(
    row_ptr: tl.tensor, pivot: tl.tensor, best: tl.tensor, scale: float, vocab: int, TILE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Of the logits above `pivot`: their weight, their number and the least. Then the greatest of the others."""
    mass, count = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.int32)
    least, greatest = tl.full((TILE,), -NEG_INF, tl.float32), tl.full((TILE,), NEG_INF, tl.float32)
    for start in tl.range(0, bound(vocab), TILE, num_stages=3):
        logits = load_tile(row_ptr, start, vocab, TILE)
        above = logits > pivot
        mass += tl.where(above, tempered(logits, best, scale), 0.0)
        count += above.to(tl.int32)
        least = tl.minimum(least, tl.where(above, logits, -NEG_INF))
        greatest = tl.maximum(greatest, tl.where(logits <= pivot, logits, NEG_INF))
    return tl.sum(mass.to(tl.float64)), tl.sum(count), tl.min(least), tl.max(greatest)


@triton.jit(do_not_specialize=["filters_stride"])
def truncate_kernel(
    logits_ptr: tl.tensor,
    filters_ptr: tl.tensor,
    row_stride: tl.tensor,
    filters_stride: int,
    vocab: int,
    TILE: tl.constexpr,
) -> None:
    row_ptr = logits_ptr + tl.program_id(0).to(tl.int64) * row_stride
    own_ptr = filters_ptr + tl.program_id(0) * filters_stride
    scale, top_p = tl.load(own_ptr).to(tl.float32), tl.load(own_ptr + 1)
    top_k = tl.minimum(tl.load(own_ptr + 2).to(tl.int32), vocab)
    _, _, _, best = split_at(row_ptr, -NEG_INF, 0.0, scale, vocab, TILE)
    total, _, low, _ = split_at(row_ptr, NEG_INF, best, scale, vocab, TILE)
    budget = total * top_p
    # A logit stays if those above it weigh no more than the budget, and number under top_k. `high` is known to stay,
    # and all under `low` to go. A row with +inf is left as it is, for `score` to report.
    high, mass_above, count_above = best, tl.zeros((), tl.float64), tl.zeros((), tl.int32)
    while (low < high) & (best < -NEG_INF):
        middle = 0.5 * low + 0.5 * high
        pivot = tl.where((middle >= low) & (middle < high), middle, low)
        mass, count, least, greatest = split_at(row_ptr, pivot, best, scale, vocab, TILE)
        if (mass <= budget) & (count < top_k):
            high, mass_above, count_above = greatest, mass, count
        else:
            low = least

    # Of the logits equal to `high`, the lowest ids fill the places that top-p has left. Top-k keeps them all.
    room = (budget - mass_above) / tl.maximum(tempered(high, best, scale), 1e-37).to(tl.float64)
    places = tl.where(room < vocab, room, vocab).to(tl.int32) + 1
    places = tl.where(count_above + places > top_k, vocab, places)
    for start in range(0, bound(vocab), TILE):
        logits, ids = load_tile(row_ptr, start, vocab, TILE), start + tl.arange(0, TILE)
        tied, dropped = (logits == high).to(tl.int32), logits < high
        ties = tl.sum(tied)
        if ties > places:
            dropped |= (tied != 0) & (tl.cumsum(tied, 0) > places)
        places = tl.maximum(places - ties, 0)
        tl.store(row_ptr + ids, tl.where(dropped, NEG_INF, logits), mask=ids < vocab)


def truncate(logits: torch.Tensor, filters: torch.Tensor) -> None:
    positions, vocab = logits.shape
    tile = tile_for(vocab)
    with launching(logits.device):
        truncate_kernel[(positions,)](
            logits,
            filters,
            logits.stride(0),
            filters.stride(0),
            vocab,
            TILE=tile,
            maxnreg=128,  # left to itself, the assembler spills on sm_89 to fit a second program
            **options_for(tile) | {"num_warps": max(1, tile // 256)},
        )
