"""First launch of a decision: reads the logits once, each program one slice of one position's vocabulary."""

import torch
import triton
import triton.language as tl

from ..ops.buffers import SamplerInput
from .common import (
    NEG_INF,
    NO_INDEX,
    UNSPECIALISED,
    allowed,
    below,
    input_arguments,
    launching,
    load_tile,
    options_for,
    source_of,
    tile_for,
)

# A step has as few as 32 positions for over 100 multiprocessors, so the vocabulary is split until there are about
# this many programs. It also bounds the [positions, splits] tile that the second launch merges.
PROGRAMS = 1024
MAX_SPLITS = 32
# Three programs fit a multiprocessor. Left to itself, the assembler spills on sm_89 to fit a fourth.
REGISTERS = 80
# Per slice: the best logit and its id; then, over the other logits x, their maximum `peak`, the sum of
# exp(x - peak), and the sum of (x - peak) * exp(x - peak). Measured from the runner-up, the mass outside the top
# token can neither vanish beside 1 nor underflow.
FIELDS = tl.constexpr(5)


@triton.jit(do_not_specialize=[*UNSPECIALISED, "tiles", "splits"])
def scan_kernel(
    partial_ptr: tl.tensor,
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
    tiles: int,
    splits: int,
    TILE: tl.constexpr,
) -> None:
    index, split = tl.program_id(0), tl.program_id(1)
    # 64-bit from here on: rows times vocabulary passes 2^31.
    row, position = (index // block).to(tl.int64), (index % block).to(tl.int64)
    source = source_of(row, position, source_ptr, tokens_ptr, tokens_row_stride, tokens_stride, block, mask_id)
    if source >= 0:
        row_ptr = logits_ptr + row * row_stride + source * position_stride
        best, peak = tl.full((), NEG_INF, tl.float32), tl.full((), NEG_INF, tl.float32)
        token = tl.full((), NO_INDEX, tl.int32)
        # The sums stay inside their threads until the end, so most tiles need one reduction across threads only.
        mass, moment = tl.zeros((TILE // 4,), tl.float32), tl.zeros((TILE // 4,), tl.float32)
        tile = split * tiles
        end = tl.minimum((tile + tiles) * TILE, vocab)
        stored = load_tile(row_ptr, tile * TILE, end, TILE)
        while tile * TILE < end:
            start = tile * TILE
            logits = allowed(stored, banned_ptr, start, vocab, mask_id, TILE)
            stored = load_tile(row_ptr, start + TILE, end, TILE)  # in flight while this tile is worked on
            highest = tl.max(logits)
            if highest > best:
                # The former best takes the new one's lane, and so joins the rest.
                ids = start + tl.arange(0, TILE)
                token = tl.min(tl.where(logits == highest, ids, NO_INDEX))
                logits = tl.where(ids == token, best, logits)
                best = highest
                highest = tl.max(logits)
            if highest > peak:
                shift = below(peak, highest)
                moment = (moment + shift * mass) * tl.exp(shift)
                mass *= tl.exp(shift)
                peak = highest
            distance = below(logits, peak)
            weight = tl.exp(distance)
            mass += tl.sum(tl.reshape(weight, (TILE // 4, 4)), axis=1)
            moment += tl.sum(tl.reshape(distance * weight, (TILE // 4, 4)), axis=1)
            tile += 1

        out_ptr = partial_ptr + index.to(tl.int64) * FIELDS * splits + split
        tl.store(out_ptr, best)
        tl.store(out_ptr + splits, token.to(tl.float32, bitcast=True))
        tl.store(out_ptr + 2 * splits, peak)
        tl.store(out_ptr + 3 * splits, tl.sum(mass))
        tl.store(out_ptr + 4 * splits, tl.sum(moment))


def scan(inputs: SamplerInput) -> torch.Tensor:
    """Returns [positions, FIELDS, splits], written for masked positions only."""
    positions, vocab = inputs.shape[0] * inputs.shape[1], inputs.logits.shape[2]
    tile = tile_for(vocab)
    all_tiles = triton.cdiv(vocab, tile)
    tiles = triton.cdiv(all_tiles, min(MAX_SPLITS, max(1, PROGRAMS // positions)))
    splits = triton.cdiv(all_tiles, tiles)
    partial = torch.empty((positions, FIELDS.value, splits), dtype=torch.float32, device=inputs.logits.device)
    with launching(partial.device):
        scan_kernel[positions, splits](
            partial,
            **input_arguments(inputs),
            tiles=tiles,
            splits=splits,
            TILE=tile,
            maxnreg=REGISTERS,
            **options_for(tile),
        )
    return partial
