"""One step's device work: forward, score, select."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from ..backends.base import Backend
from ..backends.ops import readable
from ..policies.rules import Rule
from ..scoring.buffers import SamplerInput, SamplerOutput
from ..utils.checks import token_id
from .forward import Forward, Query
from .graphs import Workspace, bucket, row_bucket
from .row import Row
from .sampling import Sampling, guide


@dataclass(frozen=True)
class Decision:
    """All that a step does after the forward pass. Part of a graph's key."""

    backend: Backend = field(compare=False)  # the forward pass's key names it
    rule: Rule | None
    sampling: Sampling
    mask_id: int
    cfg_scale: float


def step(
    forward: Callable[..., torch.Tensor],
    decision: Decision,
    source: torch.Tensor,
    uniform: torch.Tensor,
    *inputs: torch.Tensor,
) -> SamplerOutput:
    """The function that a CUDA graph captures. `source` [rows, block] holds each masked position's row of logits."""
    logits = readable(forward(*inputs)).to(source.device)
    # A bare callable shows its vocabulary only now, and the kernels index by these ids.
    token_id("mask_id", decision.mask_id, logits.shape[1])
    token_id("the banned id", max(decision.sampling.banned.ids, default=0), logits.shape[1])
    if decision.cfg_scale:
        logits = guide(logits, decision.cfg_scale)
    job = SamplerInput(
        logits.expand(len(source), -1, -1),
        decision.mask_id,
        source=source,
        banned=decision.sampling.banned,
        temperature=decision.sampling.temperature,
        uniform=uniform.view(torch.float64) if decision.sampling.temperature else None,
    )
    return decision.sampling.decide(decision.backend, job, decision.rule)


class Stepper:
    """Lays out a group of rows as the inputs of `step`, and launches it."""

    def __init__(self, forward: Forward, decision: Decision, space: Workspace) -> None:
        self.forward, self.decision, self.space = forward, decision, space

    def __call__(self, rows: list[Row]) -> SamplerOutput:
        masked = [row.masked() for row in rows]
        queries = [Query(row, row.tokens, row.block_start + at) for row, at in zip(rows, masked, strict=True)]
        if self.decision.cfg_scale:
            queries += [Query(q.row, np.where(q.row.given, q.row.mask_id, q.tokens), q.wanted, True) for q in queries]

        shape = len(rows), max(row.block_stop - row.block_start for row in rows)
        count = sum(map(len, masked))
        order = np.arange(count)
        if self.forward.fixed_shapes(queries):
            shape = row_bucket(shape[0]), bucket(shape[1])
            order = np.minimum(np.arange(shape[0] * shape[1]), count - 1)
        if self.decision.cfg_scale:
            order = np.concatenate([order, order + count])

        source = np.full(shape, -1, np.int64)
        uniform = np.zeros(shape if self.decision.sampling.temperature else 0, np.float64)
        first = 0
        for i, (row, at) in enumerate(zip(rows, masked, strict=True)):
            source[i, at] = np.arange(first, first + len(at))
            first += len(at)
            if uniform.size and row.random is not None:
                uniform[i, at] = row.random.random(len(at))

        plan = self.forward.plan(queries, order)
        key = None if plan.key is None else (plan.key, self.decision)
        function = functools.partial(step, plan.run, self.decision)
        return self.space.launch(function, [source, uniform.view(np.int64), *plan.inputs], key)
