"""What the runner is given for one pass, and what it gives back. Neither knows of requests or sequences."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
import torch

from ..models.forward_batch import Segment
from ..ops.buffers import BAD_LOGITS
from ..ops.rules import Rule
from ..sampling.sampler import Sampler
from ..sampling.scores import BlockScores


class Row(NamedTuple):
    """One sub-block to score: a sequence's own, or a draft of what it may be a few steps later."""

    segments: list[Segment]  # its tokens, and under guidance their unconditional copy
    width: int
    masked: list[int]  # the positions to score, counted from its start: its masks, unless the policy edits
    uniform: np.ndarray  # the numbers that draw their tokens; empty at temperature 0
    sampler: Sampler
    rule: Rule | None  # the policy, if the kernels may apply it


class Group(NamedTuple):
    """The rows that are scored by the same launches, as arrays. They have M rows of logits, and are up to W wide."""

    sampler: Sampler  # the first row's
    rule: Rule | None
    widths: list[int]
    bounds: list[int]  # where each row's logits begin, and at the end M
    # "source" int64 [rows, W]: each mask's row of the logits, and -1 elsewhere. If any row draws, "scale" fp32 [rows]
    # and "uniform" float64 [rows, W]. With filters, "filters" float64 [M, ...]. With guidance, "weights" [M, 1].
    # With a logit bias, the ids "biased" and their "bias".
    arrays: dict[str, np.ndarray]


class Batch(NamedTuple):
    segments: list[Segment]  # group by group, each with its unconditional copies last; then the chunks of prompts
    groups: list[Group]
    places: list[tuple[int, int]]  # for each of the rows that were given, its group and its index there


def build_batch(rows: list[Row], chunks: list[Segment]) -> Batch:
    """`chunks` only fill the cache."""
    keys = [row.sampler.group for row in rows]
    members: list[list[Row]] = []
    places = [(0, index) for index in range(len(rows))]
    if rows and keys.count(keys[0]) == len(keys):
        members = [rows]
    else:
        distinct: list[object] = []  # a list, since hashing would read every banned id
        for index, key in enumerate(keys):
            if key not in distinct:
                distinct.append(key)
                members.append([])
            group = distinct.index(key)
            places[index] = group, len(members[group])
            members[group].append(rows[index])
    segments = [row.segments[copy] for own in members for copy in range(len(own[0].segments)) for row in own]
    return Batch(segments + chunks, [_group(own) for own in members], places)


def _group(rows: list[Row]) -> Group:
    segments, widths, masked, uniforms, samplers, rules = zip(*rows, strict=True)
    logits, masks, width = [len(each[0].logit_offsets) for each in segments], list(map(len, masked)), max(widths)
    bounds, total = list(itertools.accumulate(logits, initial=0)), sum(masks)
    column = np.fromiter(itertools.chain.from_iterable(masked), np.int64, total)
    line, rank = np.arange(len(rows)).repeat(masks), np.arange(total)
    if total < bounds[-1]:
        # A row with more logits than masks has them at every position of its sub-block.
        own = np.where(np.greater(logits, masks)[line], column, rank - (np.cumsum(masks) - masks)[line])
        rank = np.array(bounds)[line] + own
    source = np.full((len(rows), width), -1, np.int64)
    source[line, column] = rank

    arrays, first = {"source": source}, samplers[0]
    if any(map(len, uniforms)):
        arrays["scale"] = scale = np.array([each.scale for each in samplers], np.float32)
        arrays["uniform"] = np.zeros(source.shape)
        arrays["uniform"][(source >= 0) & (scale > 0)[:, None]] = np.concatenate(uniforms)
    if first.filters:
        arrays["filters"] = np.array([each.filter_row for each in samplers], np.float64).repeat(logits, 0)
    if first.logit_bias:
        arrays["biased"], arrays["bias"] = first.bias
    if first.cfg_scale:
        with np.errstate(over="ignore"):  # an infinite weight gives bad logits, which fail that request alone
            arrays["weights"] = np.array([[each.cfg_scale + 1] for each in samplers], np.float32).repeat(logits, 0)
    # The kernels apply one rule to all rows. Where the rules differ, each is applied on the host.
    rule = rules[0] if rules.count(rules[0]) == len(rules) else None
    return Group(first, rule, list(widths), bounds, arrays)


# A position of the sub-block, and the token, confidence and log-odds that it gets.
Commit = tuple[int, int, float, float]


class ScoreRows:
    """The scores of a group's rows. Most steps never look at them, so a row's are cut out on demand."""

    def __init__(self, token: np.ndarray, values: np.ndarray, widths: list[int]) -> None:
        self._token, self._values, self._widths = token, values, widths

    def __getitem__(self, index: int) -> BlockScores:
        width = self._widths[index]
        return BlockScores(self._token[index, :width], self._values[:, index, :width])


class GroupScores:
    """A group's share of a pass, on the host. Positions count from the start of a row's sub-block."""

    def __init__(
        self, group: Group, logits: torch.Tensor, token: np.ndarray, values: np.ndarray, picked: np.ndarray
    ) -> None:
        self._group, self._logits = group, logits
        self.all_sound = token.min() != BAD_LOGITS
        self.scores = ScoreRows(token, values, group.widths)
        self.commits: list[list[Commit]] | None = None  # each row's, if the kernels have applied the policy
        if group.rule is not None:
            self.commits = [[] for _ in group.widths]
            cells = line, column = picked.nonzero()
            commits = zip(column.tolist(), token[cells].tolist(), *values[::3, line, column].tolist(), strict=True)
            for row, commit in zip(line.tolist(), commits, strict=True):
                self.commits[row].append(commit)

    def logits(self, index: int) -> torch.Tensor:
        """On the device, and valid until the next pass."""
        return self._logits[self._group.bounds[index] : self._group.bounds[index + 1]]

    def logits_at(self, index: int, positions: list[int]) -> torch.Tensor:
        """[len(positions), V], for positions that were scored."""
        return self._logits[self._group.arrays["source"][index, positions].tolist()]

    def source(self, index: int) -> np.ndarray:
        """Each mask's row of `logits(index)`."""
        return self._group.arrays["source"][index, : self._group.widths[index]] - self._group.bounds[index]


# One row's scores: those of its group, and its index there.
Scored = tuple[GroupScores, int]
