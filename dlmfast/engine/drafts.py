"""Guesses a sequence's next states from the scores of its last step. A wrong guess costs time, never a token."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..ops import rules
from ..ops.buffers import BLANK, NOT_MASKED
from ..sampling.scores import BlockScores
from .sequence import NO_DRAWS, Sequence

# A rough model of which position a policy takes next, fitted on replays of the bundled model and of roberta-base.
# A candidate's weight falls by a factor e for this much less log-odds than the best one has, ...
LOG_ODDS_SCALE = 0.75
# ... and by exp(-RANK_PENALTY) for each candidate ahead of it.
RANK_PENALTY = 0.35
# The chance that a step commits the tokens that the old scores predict.
SAME_TOKENS = 0.8
# The candidates tried for the last place of a step.
BRANCHES = 4

_BLANK = np.array(BLANK, np.float32)[:, None]


class Draft(NamedTuple):
    commits: dict[int, int]  # the token at each position that it fills, counted from the sub-block's start
    uniform: np.ndarray  # the numbers that the sequence would draw in that state


def draft(sequence: Sequence, count: int) -> list[Draft]:
    """Up to `count` later states of the sub-block, the likeliest first, of a sequence that `can_draft`."""
    _, scores, choice = sequence.last_step()
    log_odds, masks = scores.values[3].tolist(), len(sequence.masked)
    # A position that has just been masked again has no scores.
    scored = [each for each in sequence.masked if each not in choice.remask] if len(choice.remask) else sequence.masked
    ranked, per_step = _candidates(sequence, scores, sorted(scored, key=log_odds.__getitem__, reverse=True))
    ranked = ranked[: (count + 1) * per_step + BRANCHES]
    keys, least = [], 1e4  # an infinite log-odds would give a NaN weight
    for rank, position in enumerate(ranked):
        if log_odds[position] < least:
            least = max(log_odds[position], -1e4)
        keys.append(least / LOG_ODDS_SCALE - RANK_PENALTY * rank)
    guesses = _likeliest(keys, per_step, masks, count)

    numbers = NO_DRAWS
    if guesses and sequence.random is not None and sequence.sampler.temperature:
        # The stream is put back, so that the sequence will draw these very numbers.
        state = sequence.random.bit_generator.state
        numbers = sequence.random.random(max(skipped for _, skipped in guesses) + masks)
        sequence.random.bit_generator.state = state
    token = scores.token.item
    return [
        Draft({ranked[rank]: token(ranked[rank]) for rank in ranks}, numbers[skipped : skipped + masks - len(ranks)])
        for ranks, skipped in guesses
    ]


def _candidates(sequence: Sequence, scores: BlockScores, ranked: list[int]) -> tuple[list[int], int]:
    """The masks in the order in which they may be committed, and how many a step may commit."""
    policy = sequence.policy
    if policy.may_remask or policy.needs:
        # A user's policy must not see a step that is not real, and others need more than the old scores hold.
        # If the last two steps were of one size, the next may be too.
        sizes = [np.count_nonzero(sequence.order == sequence.commits - back) for back in (1, 2)]
        return ranked, max(int(sizes[0]), 1) if sequence.commits > 1 and sizes[0] == sizes[1] else 1
    if (rule := policy.device_rule) is not None:
        if rule.name in ("threshold", "margin"):
            return ranked, 1  # the last step has taken all that pass
        count = rule.limit if rule.name == "topk" else len(rules.apply(rule, scores.values, np.array(ranked)))
        return ranked, max(min(int(count), len(ranked)), 1)
    left = sequence.tokens[sequence.block.sub_start : sequence.block.sub_stop] == sequence.mask_id
    scores = BlockScores(np.where(left, scores.token, NOT_MASKED), np.where(left, scores.values, _BLANK))
    picked = set(sequence.ask(sequence.policy_state.copy(), scores).picks.tolist())
    return sorted(ranked, key=picked.__contains__, reverse=True), max(len(picked), 1)


def _likeliest(keys: list[float], per_step: int, masks: int, count: int) -> list[tuple[list[int], int]]:
    """A best-first search over sets of candidates, given as ranks. Each set is one step on from an earlier one.

    It returns the sets, each with the count of random numbers that the steps before it use up.
    """
    chosen: dict[int, tuple[list[int], int]] = {}  # by a bit for each rank
    chances: dict[int, float] = {}  # of the sets that may be chosen next, ...
    origins: dict[int, tuple[list[int], int, int]] = {}  # ... with their other ranks, last rank and skipped numbers
    bits, ranks, chance, skipped = 0, list[int](), 1.0, 0
    for _ in range(count):
        if len(ranks) + per_step < masks:
            near = range(min(len(keys), len(ranks) + per_step + BRANCHES - 1))
            rest = [rank for rank in near if rank not in ranks]
            sure, last = ranks + rest[: per_step - 1], rest[per_step - 1 :]
            for rank in rest[: per_step - 1]:
                bits |= 1 << rank
            weights = [math.exp(keys[rank] - keys[last[0]]) for rank in last]
            share = chance * SAME_TOKENS / (sum(weights) or 1)
            for rank, weight in zip(last, weights, strict=False):
                if (child := bits | 1 << rank) not in chosen:
                    chances[child], origins[child] = chances.get(child, 0) + share * weight, (sure, rank, skipped)
        if not chances:
            break
        bits = max(chances, key=chances.__getitem__)
        chance, (sure, rank, skipped) = chances.pop(bits), origins[bits]
        ranks = [*sure, rank]
        chosen[bits] = ranks, skipped
        skipped += masks - len(ranks)
    return list(chosen.values())
