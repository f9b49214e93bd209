"""KL(softmax(p) || softmax(q)) for each position, from one read of both rows of logits.

A block has too few positions to fill a GPU, so each program sums one tile of one position's vocabulary. A second
launch merges the tiles.
"""

import torch
import triton
import triton.language as tl

from .common import FLOOR, LOWEST, NEG_INF, launching, load_tile, options_for, tile_for

# Per tile: the maximum of each row; then, with x and y the logits of p and q less those maxima, the sums of exp(x),
# exp(y) and exp(x) * (x - y) / UNIT; then 0, or the +inf or NaN that the result must be.
FIELDS = tl.constexpr(6)
# A tile's distances are counted in this unit, so that neither the one from the lowest float to the highest, nor a sum
# of such, overflows. A power of two changes no rounding.
UNIT = tl.constexpr(2.0**24)


@triton.jit
def root_at(distance: tl.tensor) -> tl.tensor:
    """The square root of the weight at a distance in UNITs, and exactly 0 for a token that is ruled out.

    The weight itself may be too small for fp32, and yet count beside a gap of 1e38.
    """
    half = distance * (UNIT / 2)
    return tl.where(half >= FLOOR, tl.exp(half), 0.0)


@triton.jit
def distance_to(values: tl.tensor, top: tl.tensor) -> tl.tensor:
    return values * (1 / UNIT) - top * (1 / UNIT)


@triton.jit(do_not_specialize=["tiles"])
def kl_scan_kernel(
    partial_ptr: tl.tensor, p_ptr: tl.tensor, q_ptr: tl.tensor, vocab: int, tiles: int, TILE: tl.constexpr
) -> None:
    position, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    p = load_tile(p_ptr + position * vocab, tile * TILE, vocab, TILE).to(tl.float32)
    q = load_tile(q_ptr + position * vocab, tile * TILE, vocab, TILE).to(tl.float32)
    # The maxima stay finite, so that a tile of nothing but -inf gives no NaN.
    p_max, q_max = tl.maximum(tl.max(p), LOWEST), tl.maximum(tl.max(q), LOWEST)
    x, y = distance_to(p, p_max), distance_to(q, q_max)
    p_root, q_root, gap = root_at(x), root_at(y), x - y
    # The gap is +inf where q alone rules the token out, and -inf or NaN where p does.
    finite_gap = tl.where(tl.abs(gap) < -NEG_INF, gap, 0.0)
    both = x + y  # NaN only for a NaN or +inf logit, since no distance is positive
    special = tl.where(both != both, both, tl.where(gap == -NEG_INF, gap, 0.0))

    out_ptr = partial_ptr + position * FIELDS * tiles + tile
    tl.store(out_ptr, p_max)
    tl.store(out_ptr + tiles, q_max)
    tl.store(out_ptr + 2 * tiles, tl.sum(p_root * p_root))
    tl.store(out_ptr + 3 * tiles, tl.sum(q_root * q_root))
    tl.store(out_ptr + 4 * tiles, tl.sum(p_root * (p_root * finite_gap)))
    tl.store(out_ptr + 5 * tiles, tl.sum(special))


@triton.jit(do_not_specialize=["tiles"])
def kl_merge_kernel(out_ptr: tl.tensor, partial_ptr: tl.tensor, tiles: int, TILES: tl.constexpr) -> None:
    position, tile = tl.program_id(0).to(tl.int64), tl.arange(0, TILES)
    in_ptr, real = partial_ptr + position * FIELDS * tiles + tile, tile < tiles
    p_max = tl.load(in_ptr, mask=real, other=LOWEST)
    q_max = tl.load(in_ptr + tiles, mask=real, other=LOWEST)
    p_mass = tl.load(in_ptr + 2 * tiles, mask=real, other=0.0)
    q_mass = tl.load(in_ptr + 3 * tiles, mask=real, other=0.0)
    log_ratio = tl.load(in_ptr + 4 * tiles, mask=real, other=0.0)
    special = tl.sum(tl.load(in_ptr + 5 * tiles, mask=real, other=0.0))

    p_shift, q_shift = distance_to(p_max, tl.max(p_max)), distance_to(q_max, tl.max(q_max))
    p_root, q_root = root_at(p_shift), root_at(q_shift)
    p_total, q_total = tl.sum(p_root * p_root * p_mass), tl.sum(q_root * q_root * q_mass)
    units = tl.sum(p_root * (p_root * (log_ratio + p_mass * (p_shift - q_shift)))) / p_total
    divergence = units * UNIT + tl.log(q_total / p_total)
    # Rounding can leave a divergence of nearly 0 just below it, and one of nearly the highest float just above.
    divergence = tl.where(units > -LOWEST / UNIT * (1 + 1e-5), -NEG_INF, tl.minimum(divergence, -LOWEST))
    divergence = tl.where(special != 0, special, tl.where(divergence < 0, 0.0, divergence))
    bad = (special != special) | (p_total == 0) | (q_total == 0)
    tl.store(out_ptr + position, tl.where(bad, float("nan"), divergence))


def kl(p: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    positions, vocab = p.shape
    tile = tile_for(vocab)
    tiles = triton.cdiv(vocab, tile)
    partial = torch.empty((positions, FIELDS.value, tiles), dtype=torch.float32, device=p.device)
    out = torch.empty(positions, dtype=torch.float32, device=p.device)
    with launching(p.device):
        kl_scan_kernel[positions, tiles](partial, p, q, vocab, tiles, TILE=tile, **options_for(tile))
        kl_merge_kernel[(positions,)](out, partial, tiles, TILES=max(32, triton.next_power_of_2(tiles)), num_warps=1)
    return out
