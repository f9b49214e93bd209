"""A mixture of experts with no host read. dlmfast/ops/interface.py is the reference.

A *pair* is one of a token's choices, numbered token * PER_TOKEN + choice. Every launch has a shape that depends on
the number of tokens alone, so a CUDA graph can hold it; a program whose expert has no pair ends at once.
"""

import torch
import triton
import triton.language as tl

from ..ops.int8 import Matrix, Quantized
from .common import NEG_INF, NO_INDEX, launching
from .layer import swiglu
from .matmul import multiply
from .primitives import await_inputs, bound, dot, load, overlap_options, rounded, store


@triton.jit(do_not_specialize=["tokens"])
def router_kernel(
    logits_ptr: tl.tensor,
    x_ptr: tl.tensor,
    router_ptr: tl.tensor,
    tokens: int,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    expert, total = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None], tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, WIDTH, DEPTH):
        lane = start + tl.arange(0, DEPTH)
        weights = load(router_ptr + expert * WIDTH + lane[None, :], (expert < EXPERTS) & (lane[None, :] < WIDTH))
        x = load(x_ptr + token * WIDTH + lane[:, None], (token < tokens) & (lane[:, None] < WIDTH))
        total = dot(weights, x, total)
    tl.store(logits_ptr + token * EXPERTS + expert, total, mask=(token < tokens) & (expert < EXPERTS))


def router_logits(x: torch.Tensor, router: torch.Tensor) -> torch.Tensor:
    """Unlike cuBLAS, this sums in one order whatever the number of tokens, so a row does not depend on its batch."""
    tokens, (experts, width) = len(x), router.shape
    logits = router.new_empty((tokens, experts))
    with launching(x.device):
        router_kernel[triton.cdiv(tokens, 16), triton.cdiv(experts, 16)](
            logits, x, router, tokens, EXPERTS=experts, WIDTH=width, TILE=16, DEPTH=64, **overlap_options(x.device)
        )
    return logits


@triton.jit
def _best(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The lowest `index` among the largest `values`."""
    return tl.min(tl.where(values == tl.max(values), index, NO_INDEX))


@triton.jit
def route_kernel(
    chosen_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    scale: float,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUPS_PER_TOKEN: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    MEMBER_LANES: tl.constexpr,
    CHOICE_LANES: tl.constexpr,
) -> None:
    """One program for each token, with its experts laid out as [group, member]."""
    token = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, GROUP_LANES), tl.arange(0, MEMBER_LANES)[None, :]
    inside = (group[:, None] < GROUPS) & (member < GROUP_SIZE)
    expert = tl.where(inside, group[:, None] * GROUP_SIZE + member, NO_INDEX)
    offset = tl.where(inside, expert, 0)
    logits, bias = load(logits_ptr + token * (GROUPS * GROUP_SIZE) + offset, inside), load(bias_ptr + offset, inside)
    # The sigmoid would hide an infinity, and the ranking a NaN in the bias.
    scores = tl.where(tl.abs(logits + bias) < float("inf"), 1.0 / (1.0 + tl.exp(-logits)), float("nan"))
    ranks = scores + bias
    # With finite ranks a token always gets distinct experts. A NaN ranks first, so that it reaches the weights.
    ranks = tl.minimum(tl.maximum(tl.where(ranks == ranks, ranks, 1e30), -1e30), 1e30)
    ranks = tl.where(inside, ranks, NEG_INF)

    first = tl.max(ranks, 1)
    first_member = tl.min(tl.where(ranks == first[:, None], member, NO_INDEX), 1)
    group_ranks = first + tl.max(tl.where(member == first_member[:, None], NEG_INF, ranks), 1)
    kept = group < 0
    for _ in tl.static_range(GROUPS_PER_TOKEN):
        kept = kept | (group == _best(tl.where(kept, NEG_INF, group_ranks), group))
    ranks = tl.where(kept[:, None], ranks, NEG_INF)

    choice = tl.arange(0, CHOICE_LANES)
    chosen, weights = tl.zeros((CHOICE_LANES,), tl.int32), tl.zeros((CHOICE_LANES,), tl.float32)
    for turn in tl.static_range(PER_TOKEN):
        best = _best(ranks, expert)
        chosen = tl.where(choice == turn, best, chosen)
        weights = tl.where(choice == turn, tl.sum(tl.where(expert == best, scores, 0.0)), weights)
        ranks = tl.where(expert == best, NEG_INF, ranks)
    if PER_TOKEN > 1:
        weights = weights / (tl.sum(weights) + 1e-20)
    tl.store(chosen_ptr + token * PER_TOKEN + choice, chosen, mask=choice < PER_TOKEN)
    tl.store(weights_ptr + token * PER_TOKEN + choice, weights * scale, mask=choice < PER_TOKEN)


def route(
    logits: torch.Tensor, bias: torch.Tensor, groups: int, groups_per_token: int, per_token: int, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, group_size = len(logits), logits.shape[1] // groups
    chosen, weights = logits.new_empty((tokens, per_token), dtype=torch.int32), logits.new_empty((tokens, per_token))
    with launching(logits.device):
        route_kernel[(tokens,)](
            chosen,
            weights,
            logits,
            bias,
            scale,
            GROUPS=groups,
            GROUP_SIZE=group_size,
            GROUPS_PER_TOKEN=groups_per_token,
            PER_TOKEN=per_token,
            GROUP_LANES=triton.next_power_of_2(groups),
            MEMBER_LANES=triton.next_power_of_2(group_size),
            CHOICE_LANES=triton.next_power_of_2(per_token),
            num_warps=1,
            enable_fp_fusion=False,
        )
    return chosen, weights


@triton.jit
def softmax_route_kernel(
    chosen_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    NORMALIZE: tl.constexpr,
    LANES: tl.constexpr,
    CHOICE_LANES: tl.constexpr,
) -> None:
    """One program for each token."""
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    inside = expert < EXPERTS
    logits = load(logits_ptr + token * EXPERTS + expert, inside)
    finite = tl.abs(logits) < float("inf")
    # With finite ranks a token always gets distinct experts. Any other logit ranks first, and makes the weights NaN.
    ranks = tl.where(inside, tl.where(finite, logits, 3e38), NEG_INF)
    shares = tl.where(inside, tl.where(finite, tl.exp(ranks - tl.max(ranks)), float("nan")), 0.0)

    choice = tl.arange(0, CHOICE_LANES)
    chosen, weights = tl.zeros((CHOICE_LANES,), tl.int32), tl.zeros((CHOICE_LANES,), tl.float32)
    for turn in tl.static_range(PER_TOKEN):
        best = _best(ranks, expert)
        chosen = tl.where(choice == turn, best, chosen)
        weights = tl.where(choice == turn, tl.sum(tl.where(expert == best, shares, 0.0)), weights)
        ranks = tl.where(expert == best, NEG_INF, ranks)
    total = tl.sum(weights) if NORMALIZE else tl.sum(shares)
    tl.store(chosen_ptr + token * PER_TOKEN + choice, chosen, mask=choice < PER_TOKEN)
    tl.store(weights_ptr + token * PER_TOKEN + choice, weights / total, mask=choice < PER_TOKEN)


def softmax_route(logits: torch.Tensor, per_token: int, normalize: bool) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, experts = logits.shape
    chosen, weights = logits.new_empty((tokens, per_token), dtype=torch.int32), logits.new_empty((tokens, per_token))
    with launching(logits.device):
        softmax_route_kernel[(tokens,)](
            chosen,
            weights,
            logits,
            EXPERTS=experts,
            PER_TOKEN=per_token,
            NORMALIZE=normalize,
            LANES=triton.next_power_of_2(experts),
            CHOICE_LANES=triton.next_power_of_2(per_token),
            num_warps=1,
        )
    return chosen, weights


@triton.jit(do_not_specialize=["pairs", "tokens"])
def group_kernel(
    members_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    pairs: int,
    tokens: int,
    LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program for each expert lists its pairs. A token chooses an expert once at most, so `tokens` places do."""
    await_inputs(OVERLAP)
    expert, count = tl.program_id(0), tl.zeros((), tl.int32)
    for start in range(0, bound(pairs), LANES):
        pair = start + tl.arange(0, LANES)
        mine = tl.load(chosen_ptr + pair, mask=pair < pairs, other=-1) == expert
        place = count + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(members_ptr + expert.to(tl.int64) * tokens + place, pair, mask=mine)
        count += tl.sum(mine.to(tl.int32))
    tl.store(counts_ptr + expert, count)


@triton.jit(do_not_specialize=["tokens"])
def grouped_matmul_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    weight_scales_ptr: tl.tensor,
    members_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    tokens: int,
    outputs: int,
    depth: int,
    PAIRS_PER_ROW: tl.constexpr,
    PAIRS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """out[pair] = its expert's weight times x[pair // PAIRS_PER_ROW]. A program has some outputs of one expert."""
    await_inputs(OVERLAP)
    expert = tl.program_id(1).to(tl.int64)
    count = tl.load(counts_ptr + expert)
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    # Rows past the end repeat the last one, which keeps masks out of the inner loop.
    weight_row = expert * outputs + tl.minimum(output, outputs - 1)
    for first in range(0, bound(count), PAIRS):
        place = first + tl.arange(0, PAIRS)
        pair = tl.load(members_ptr + expert * tokens + tl.minimum(place, count - 1)).to(tl.int64)
        x_row = pair // PAIRS_PER_ROW
        result = multiply(weight_ptr + weight_row[:, None] * depth, x_ptr + x_row[None, :] * depth, depth, DEPTH, EVEN)
        if x_scales_ptr is not None:
            result = result * tl.load(x_scales_ptr + x_row)[None, :] * tl.load(weight_scales_ptr + weight_row)[:, None]
        inside = (place < count)[None, :] & (output < outputs)[:, None]
        store(out_ptr + pair[None, :] * outputs + output[:, None], result, inside)


@triton.jit
def combine_kernel(
    out_ptr: tl.tensor,
    outputs_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    shared_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Sums a token's pairs in a fixed order. Atomic additions would make the result vary from run to run."""
    await_inputs(OVERLAP)
    token, lane = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    total = tl.zeros((LANES,), tl.float32)
    for choice in tl.static_range(PER_TOKEN):
        pair = token * PER_TOKEN + choice
        total += load(outputs_ptr + pair * WIDTH + lane, lane < WIDTH) * tl.load(weights_ptr + pair)
    total = rounded(total, out_ptr.dtype.element_ty) + load(shared_ptr + token * WIDTH + lane, lane < WIDTH)
    store(out_ptr + token * WIDTH + lane, total, lane < WIDTH)


def mix(
    x: torch.Tensor | Quantized,
    chosen: torch.Tensor,
    weights: torch.Tensor,
    gate_up: Matrix,
    down: Matrix,
    shared: torch.Tensor,
) -> torch.Tensor:
    """All must be contiguous."""
    (tokens, per_token), experts, width = chosen.shape, len(gate_up[0]), shared.shape[1]
    members, counts = chosen.new_empty((experts, tokens)), chosen.new_empty(experts)
    overlap, out = overlap_options(shared.device), torch.empty_like(shared)

    def product(rows: torch.Tensor | Quantized, stack: Matrix, pairs_per_row: int) -> torch.Tensor:
        outputs, depth = stack[0].shape[1:]
        # A cached step gives an expert one or two pairs, and is bound by reading weights. A prompt gives it many.
        pairs, depth_bytes = (16, 256) if chosen.numel() <= 16 * experts else (64, 128)
        step, result = depth_bytes // stack[0].element_size(), shared.new_empty((chosen.numel(), outputs))
        grouped_matmul_kernel[triton.cdiv(outputs, 64), experts](
            result,
            *((rows, None) if isinstance(rows, torch.Tensor) else rows),
            *stack,
            members,
            counts,
            tokens,
            outputs,
            depth,
            PAIRS_PER_ROW=pairs_per_row,
            PAIRS=pairs,
            OUTPUTS=64,
            DEPTH=step,
            EVEN=depth % step == 0,
            num_warps=4,
            num_stages=3,
            **overlap,
        )
        return result

    with launching(shared.device):
        group_kernel[(experts,)](members, counts, chosen, chosen.numel(), tokens, LANES=512, **overlap)
        hidden = product(x, gate_up, per_token)
    gated = swiglu(hidden, down[1] is not None)
    with launching(shared.device):
        combine_kernel[tokens, triton.cdiv(width, 1024)](
            out, product(gated, down, 1), weights, shared, WIDTH=width, PER_TOKEN=per_token, LANES=1024, **overlap
        )
    return out
