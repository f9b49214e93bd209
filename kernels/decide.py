"""Second launch of a decision: merges the slices into scores, applies the rule, and writes the tokens back."""

import torch
import triton
import triton.language as tl

from ..ops import buffers, rules
from ..ops.buffers import SamplerInput, SamplerOutput
from .common import NEG_INF, NO_INDEX, UNSPECIALISED, below, input_arguments, launching, options_for, source_of
from .scan import FIELDS

NOT_MASKED = tl.constexpr(buffers.NOT_MASKED)
BAD_LOGITS = tl.constexpr(buffers.BAD_LOGITS)
FACTOR_SLACK = tl.constexpr(rules.FACTOR_SLACK)


@triton.jit
def merge(
    fields_ptr: tl.tensor, masked: tl.tensor, mask_logit: tl.tensor, splits: int, SPLITS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The fields of scan.py over the whole vocabulary, with the mask's logit among the rest; and the margin."""
    split = tl.arange(0, SPLITS)[None, :]
    at, present = fields_ptr[:, None] + split, masked[:, None] & (split < splits)
    bests = tl.load(at, mask=present, other=NEG_INF)
    ids = tl.load(at + splits, mask=present, other=0.0).to(tl.int32, bitcast=True)
    peaks = tl.load(at + 2 * splits, mask=present, other=NEG_INF)
    masses = tl.load(at + 3 * splits, mask=present, other=0.0)
    moments = tl.load(at + 4 * splits, mask=present, other=0.0)

    best = tl.max(bests, axis=1)
    token = tl.min(tl.where(bests == best[:, None], ids, NO_INDEX), axis=1)
    losers = tl.where(ids == token[:, None], NEG_INF, bests)
    second = tl.max(tl.maximum(peaks, losers), axis=1)
    peak = tl.maximum(second, mask_logit)
    shift, lost, own = below(peaks, peak[:, None]), below(losers, peak[:, None]), below(mask_logit, peak)
    mass = tl.sum(masses * tl.exp(shift) + tl.exp(lost), axis=1) + tl.exp(own)
    moment = tl.sum((moments + shift * masses) * tl.exp(shift) + lost * tl.exp(lost), axis=1) + own * tl.exp(own)
    return best, token, peak, mass, moment, best - second


@triton.jit
def logit_of(row_ptr: tl.tensor, banned_ptr: tl.tensor, ids: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    logit = tl.load(row_ptr + ids, mask=wanted, other=NEG_INF).to(tl.float32)
    if banned_ptr is not None:
        logit = tl.where(tl.load(banned_ptr + ids, mask=wanted, other=0) != 0, NEG_INF, logit)
    return logit


@triton.jit
def rank(
    token_ptr: tl.tensor,
    entropy_ptr: tl.tensor,
    log_odds_ptr: tl.tensor,
    log_odds: tl.tensor,
    block: int,
    BLOCK: tl.constexpr,
    RIVALS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For each position: its rank from 1, and the summed entropy up to that rank minus the largest.

    Comparing all pairs, RIVALS at a time, needs neither a sort nor a permutation back, and few registers.
    """
    position = tl.arange(0, BLOCK)[:, None]
    ranks = tl.zeros((BLOCK,), tl.int32)
    summed, largest = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    start = tl.full((), 0, tl.int32)
    while start < block:
        rival = start + tl.arange(0, RIVALS)[None, :]
        present = tl.load(token_ptr + rival, mask=rival < block, other=NOT_MASKED) >= 0
        odds = tl.load(log_odds_ptr + rival, mask=present, other=0.0)
        ahead = present & ((odds > log_odds[:, None]) | ((odds == log_odds[:, None]) & (rival <= position)))
        entropy = tl.where(ahead, tl.load(entropy_ptr + rival, mask=present, other=0.0), 0.0)
        ranks += tl.sum(ahead.to(tl.int32), axis=1)
        summed += tl.sum(entropy, axis=1)
        largest = tl.maximum(largest, tl.max(entropy, axis=1))
        start += RIVALS
    return ranks, summed - largest


@triton.jit
def pick(
    token_ptr: tl.tensor,
    values_ptr: tl.tensor,
    plane: int,
    block: int,
    limit: float,
    sure: float,
    RULE: tl.constexpr,
    BLOCK: tl.constexpr,
    RIVALS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One block's tokens, and which of them the rule commits.

    It reads the scores back, so that every comparison sees the same bits: the compiler may compute a value in
    registers twice, in two layouts, with sums in two orders.
    """
    position = tl.arange(0, BLOCK)
    token = tl.load(token_ptr + position, mask=position < block, other=NOT_MASKED)
    masked = token >= 0
    confidence = tl.load(values_ptr + position, mask=masked, other=NEG_INF)
    log_odds = tl.load(values_ptr + 3 * plane + position, mask=masked, other=NEG_INF)
    if RULE == "threshold":
        picked = confidence > limit
    elif RULE == "margin":
        picked = (tl.load(values_ptr + plane + position, mask=masked, other=NEG_INF) > limit) | (confidence > sure)
    else:
        ranks, cost = rank(token_ptr, values_ptr + 2 * plane, values_ptr + 3 * plane, log_odds, block, BLOCK, RIVALS)
        if RULE == "topk":
            cost = ranks.to(tl.float32)
        elif RULE == "factor":
            cost = (ranks + 1).to(tl.float32) * (1.0 - confidence + FACTOR_SLACK)
        picked = masked & (ranks <= tl.max(tl.where(masked & (cost <= limit), ranks, 0)))
    top1 = tl.min(tl.where(masked & (log_odds == tl.max(log_odds)), position, NO_INDEX))
    return token, picked | (position == tl.where(tl.max(picked.to(tl.int32)) == 0, top1, -1))


@triton.jit(do_not_specialize=[*UNSPECIALISED, "splits", "plane"])
def decide_kernel(
    partial_ptr: tl.tensor,
    given_ptr: tl.tensor,
    token_ptr: tl.tensor,
    values_ptr: tl.tensor,
    picked_ptr: tl.tensor,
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
    splits: int,
    plane: int,
    limit: float,
    sure: float,
    RULE: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    RIVALS: tl.constexpr,
) -> None:
    program, parts = tl.program_id(0), tl.cdiv(block, BLOCK)
    row, position = (program // parts).to(tl.int64), (program % parts * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
    index, inside = row * block + position, position < block
    source = source_of(row, position, source_ptr, tokens_ptr, tokens_row_stride, tokens_stride, block, mask_id)
    masked = source >= 0
    row_ptr = logits_ptr + row * row_stride + source * position_stride
    mask_ids = tl.zeros((BLOCK,), tl.int32) + mask_id
    mask_logit = logit_of(row_ptr, banned_ptr, mask_ids, masked & (mask_ids >= 0))
    fields_ptr = partial_ptr + index * FIELDS * splits
    best, token, peak, mass, moment, margin = merge(fields_ptr, masked, mask_logit, splits, SPLITS)
    sound = masked & (best > NEG_INF) & (best < -NEG_INF) & (moment == moment)

    # From here on all is relative to `top`, the largest logit; that may be the mask's.
    top = tl.maximum(best, peak)
    weight, scale = tl.exp(best - top), tl.exp(peak - top)
    others = mass * scale
    total = weight + others
    # log(1 + x) by its series where 1 + x would drop x's digits.
    series = others * (1.0 - others * (0.5 - others * (1.0 / 3.0 - others * 0.25)))
    log_total = tl.where((best == top) & (others < 0.02), series, tl.log(total))
    entropy = log_total - (below(best, top) * weight + below(peak, top) * others + moment * scale) / total
    log_odds = best - peak - tl.log(mass)
    token = token.to(tl.int64)
    if given_ptr is not None:
        given = tl.load(given_ptr + index, mask=masked, other=0)
        given = tl.where(given == NOT_MASKED, token, given)
        sound = sound & (given >= 0) & (given < vocab)
        logit = logit_of(row_ptr, banned_ptr, given, sound) - top
        weight = tl.where(given == token, weight, tl.exp(logit))
        log_odds = tl.where(given == token, log_odds, logit - tl.log(total - weight))
        token = given
    confidence = tl.div_rn(weight, total)

    blank = tl.where(masked, float("nan"), NEG_INF)
    tl.store(token_ptr + index, tl.where(sound, token, tl.where(masked, BAD_LOGITS, NOT_MASKED)), mask=inside)
    tl.store(values_ptr + index, tl.where(sound, confidence, blank), mask=inside)
    tl.store(values_ptr + plane + index, tl.where(sound, margin, blank), mask=inside)
    tl.store(values_ptr + 2 * plane + index, tl.where(sound, entropy, -blank), mask=inside)
    tl.store(values_ptr + 3 * plane + index, tl.where(sound, log_odds, blank), mask=inside)

    if RULE is not None:
        # One program holds the whole block here. All its warps must have read `tokens`, and written their scores,
        # before any goes on.
        tl.debug_barrier()
        chosen, picked = pick(
            token_ptr + row * block, values_ptr + row * block, plane, block, limit, sure, RULE, BLOCK, RIVALS
        )
        tl.store(picked_ptr + index, picked, mask=inside)
        if tokens_ptr is not None:
            at = tokens_ptr + row * tokens_row_stride + position * tokens_stride
            tl.store(at, chosen.to(tokens_ptr.dtype.element_ty), mask=picked)


def decide(
    inputs: SamplerInput,
    partial: torch.Tensor,
    given: torch.Tensor | None,
    rule: rules.Rule | None,
    output: SamplerOutput,
) -> None:
    """Fills `output` from what `scan` returned for the input."""
    rows, block = inputs.shape
    splits = partial.shape[2]
    name, limit, sure = (rule.name, rule.limit, rule.sure) if rule else (None, 0.0, 0.0)
    # A rule needs the whole block in one program; scores alone can be spread over many.
    width = max(32, triton.next_power_of_2(block)) if rule else 32
    with launching(partial.device):
        decide_kernel[(rows * triton.cdiv(block, width),)](
            partial,
            given,
            output.token,
            output.values,
            output.picked,
            **input_arguments(inputs),
            splits=splits,
            plane=rows * block,
            limit=limit,
            sure=sure,
            RULE=name,
            BLOCK=width,
            SPLITS=triton.next_power_of_2(splits),
            RIVALS=min(32, max(1, 4096 // width)),
            maxnreg=255,  # few programs run, so occupancy is no reason for the assembler to spill
            **options_for(max(1024, 8 * width)),
        )
