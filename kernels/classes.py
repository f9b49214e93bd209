"""`score_classes`: each program reads one class of tokens for a few rows. With no atomics, it is deterministic."""

import torch
import triton
import triton.language as tl

from .common import FLOOR, LOWEST, NEG_INF, NO_INDEX, launching, options_for

# Logits that a program holds at a time.
ELEMENTS = 2048
MAX_ROWS = 32


@triton.jit
def weigh(values: tl.tensor, reference: tl.tensor, scale: float) -> tl.tensor:
    """exp(scale * (values - reference)), and exactly 0 for -inf."""
    distance = (values - tl.maximum(reference, LOWEST)) * scale
    return tl.where(distance > FLOOR, tl.exp(distance), 0.0)


@triton.jit(do_not_specialize=["count", "classes"])
def classes_kernel(
    out_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    members_ptr: tl.tensor,
    first_member_ptr: tl.tensor,
    row_stride: tl.tensor,
    count: tl.tensor,
    classes: int,
    scale: float,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    # The first axis of the grid is the only one without a low limit, and there may be as many classes as tokens.
    which, index = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    row_ptr = logits_ptr + tl.load(rows_ptr + index, mask=index < count, other=0) * row_stride
    start, stop = tl.load(first_member_ptr + which), tl.load(first_member_ptr + which + 1)

    # Each lane keeps its best logit and that logit's id; then the largest of its other logits, and their sum
    # relative to it. So the loop needs no reduction across threads.
    best, peak = tl.full((ROWS, TILE), NEG_INF, tl.float32), tl.full((ROWS, TILE), NEG_INF, tl.float32)
    token, mass = tl.full((ROWS, TILE), NO_INDEX, tl.int32), tl.zeros((ROWS, TILE), tl.float32)
    while start < stop:
        slots = start + tl.arange(0, TILE)
        ids = tl.load(members_ptr + slots, mask=slots < stop, other=0)[None, :]
        logits = tl.where((slots < stop)[None, :], tl.load(row_ptr[:, None] + ids).to(tl.float32), NEG_INF)
        loser = tl.minimum(logits, best)
        token = tl.where(logits > best, ids, token)
        best = tl.maximum(logits, best)
        factor = weigh(tl.minimum(loser, peak), tl.maximum(loser, peak), scale)
        mass = tl.where(loser > peak, mass * factor + 1.0, mass + factor)
        peak = tl.maximum(loser, peak)
        start += TILE

    top = tl.max(best, axis=1)
    winner = tl.min(tl.where(best == top[:, None], token, NO_INDEX), axis=1)
    best = tl.where(token == winner[:, None], NEG_INF, best)
    second = tl.max(tl.maximum(best, peak), axis=1)
    total = tl.sum(weigh(best, second[:, None], scale) + mass * weigh(peak, second[:, None], scale), axis=1)
    rest = tl.where(total > 0, (second - top) * scale + tl.log(total), NEG_INF)
    winner = tl.where(winner == NO_INDEX, -1, winner)

    at, plane = out_ptr + index.to(tl.int64) * classes + which, count.to(tl.int64) * classes
    tl.store(at, top, mask=index < count)
    tl.store(at + plane, rest, mask=index < count)
    tl.store(at + 2 * plane, winner.to(tl.float32, bitcast=True), mask=index < count)


def score_classes(
    logits: torch.Tensor,
    rows: torch.Tensor,
    members: torch.Tensor,
    first_member: torch.Tensor,
    largest_size: int,
    scale: float,
) -> torch.Tensor:
    count, classes = len(rows), len(first_member) - 1
    tile = min(ELEMENTS, max(16, triton.next_power_of_2(largest_size)))
    together = min(MAX_ROWS, ELEMENTS // tile)
    out = torch.empty((3, count, classes), dtype=torch.float32, device=logits.device)
    with launching(out.device):
        classes_kernel[classes, triton.cdiv(count, together)](
            out,
            logits,
            rows,
            members,
            first_member,
            logits.stride(0),
            count,
            classes,
            scale,
            ROWS=together,
            TILE=tile,
            maxnreg=128,  # left to itself, the assembler spills on sm_80 to fit more programs
            **options_for(together * tile),
        )
    return out
