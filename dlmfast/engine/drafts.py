"""Guesses a sequence's next states from the scores of its last step. A wrong guess costs time, never a token."""

from __future__ import annotations

import copy
import math
from typing import NamedTuple

import numpy as np

from ..scoring.scores import BLANK, NOT_MASKED, BlockScores
from .runner import State
from .sequence import Sequence

# A rough model of which position a policy takes next, fitted on replays of the bundled model and of roberta-base.
# A candidate's weight falls by a factor e for this much less log-odds than the best one has, ...
LOG_ODDS_SCALE = 0.75
# ... and by exp(-RANK_PENALTY) for each candidate ahead of it.
RANK_PENALTY = 0.35
# The chance that a step commits the tokens that the old scores predict.
SAME_TOKENS = 0.8
# The candidates tried for the last place of a step.
BRANCHES = 4


class _Guess(NamedTuple):
    chance: float
    skipped_draws: int  # the random numbers that the steps before it use up


def draft(sequence: Sequence, count: int) -> list[State]:
    """Up to `count` later states of the sequence's sub-block, the likeliest first."""
    if not can_draft(sequence):
        return []
    scores = _remaining_scores(sequence)
    ranked, per_step = _candidates(sequence, scores)
    ranked = ranked[: (count + 1) * per_step + BRANCHES]
    # An infinite log-odds would give a NaN weight.
    log_odds = scores.log_odds[ranked].clip(-1e4, 1e4)
    keys = (np.minimum.accumulate(log_odds) / LOG_ODDS_SCALE - RANK_PENALTY * np.arange(len(ranked))).tolist()
    guesses = _likeliest(keys, per_step, len(sequence.masked), count)

    # A copy of the stream yields the numbers that the sequence will draw, without using them up.
    numbers = np.empty(0)
    if guesses and sequence.random is not None and sequence.sampler.temperature:
        most = max(each.skipped_draws for each in guesses.values()) + len(sequence.masked)
        numbers = copy.deepcopy(sequence.random).random(most)
    block, drafts = sequence.block, []
    for ranks, guess in guesses.items():
        tokens, commits = sequence.tokens.copy(), ranked[list(ranks)]
        tokens[block.sub_start + commits] = scores.token[commits]
        masked = np.flatnonzero(tokens[block.sub_start : block.sub_stop] == sequence.mask_id)
        drafts.append(State(sequence, tokens, masked, numbers[guess.skipped_draws :][: len(masked)]))
    return drafts


def can_draft(sequence: Sequence) -> bool:
    """A sub-block's first pass has no old scores to guess from, and its last mask leads to no state worth scoring."""
    return sequence.latest is not None and sequence.latest[0] == sequence.block.sub_start and len(sequence.masked) > 1


def _remaining_scores(sequence: Sequence) -> BlockScores:
    assert sequence.latest is not None
    _, scores, choice = sequence.latest
    token, values = scores.token.copy(), scores.values.copy()
    token[choice.picks], values[:, choice.picks] = NOT_MASKED, np.array(BLANK)[:, None]
    return BlockScores(token, values)


def _candidates(sequence: Sequence, scores: BlockScores) -> tuple[np.ndarray, int]:
    """The masks in the order in which they may be committed, and how many a step may commit."""
    ranked = scores.ranked(scores.masked())
    if sequence.policy.may_remask or sequence.policy.needs:
        # A user's policy must not see a step that is not real, and others need more than the old scores hold.
        # If the last two steps were of one size, the next may be too.
        sizes = [int(np.sum(sequence.order == sequence.commits - back)) for back in (1, 2)]
        return ranked, max(sizes[0], 1) if sequence.commits > 1 and sizes[0] == sizes[1] else 1
    picked = np.isin(ranked, sequence.fork().choose(scores).picks)
    return np.concatenate([ranked[picked], ranked[~picked]]), max(int(picked.sum()), 1)


def _likeliest(keys: list[float], per_step: int, masks: int, count: int) -> dict[frozenset[int], _Guess]:
    """A best-first search over sets of candidates, given as ranks. Each set is one step on from an earlier one."""
    chosen: dict[frozenset[int], _Guess] = {}
    frontier: dict[frozenset[int], _Guess] = {}
    ranks: frozenset[int] = frozenset()
    chance, skipped = 1.0, 0
    while len(chosen) < count:
        rest = [rank for rank in range(len(keys)) if rank not in ranks]
        sure, last = rest[: per_step - 1], rest[per_step - 1 :][:BRANCHES]
        weights = [math.exp(keys[rank] - keys[last[0]]) for rank in last]
        for rank, weight in zip(last, weights, strict=True):
            child = ranks.union(sure, [rank])
            if len(child) < masks and child not in chosen:
                by_other_paths = frontier[child].chance if child in frontier else 0
                frontier[child] = _Guess(by_other_paths + chance * SAME_TOKENS * weight / sum(weights), skipped)
        if not frontier:
            break
        ranks = max(frontier, key=frontier.__getitem__)
        chosen[ranks] = frontier.pop(ranks)
        chance, skipped = chosen[ranks].chance, chosen[ranks].skipped_draws + masks - len(ranks)
    return chosen
