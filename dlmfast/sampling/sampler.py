"""From logits to tokens and scores."""

from __future__ import annotations

import dataclasses
import functools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..ops.buffers import Banned, SamplerInput, SamplerOutput, filter_row, logit_scale
from ..ops.interface import Backend
from ..ops.rules import Rule
from ..options import DecodeParams, LogitBias


@dataclass(frozen=True)
class Sampler:
    """One request's settings. The filters choose the token; all scores come from the unfiltered logits.

    A field that has the name of a request's option gets its value. The drop-ins override `decide`, to score as
    upstream does.
    """

    temperature: float = 0.0
    top_p: float | None = None
    top_k: int | None = None
    banned: Banned = field(default_factory=Banned)
    mask_id: int = -1
    cfg_scale: float = 0.0
    logit_bias: LogitBias | None = None

    @staticmethod
    def options_from(params: DecodeParams) -> dict[str, Any]:
        names = [each.name for each in dataclasses.fields(Sampler)]
        return {name: getattr(params, name) for name in names if hasattr(params, name)}

    @property
    def filters(self) -> bool:
        return self.top_p not in (None, 1) or self.top_k is not None

    @functools.cached_property
    def filter_row(self) -> tuple[float, ...]:
        """Its numbers for `truncate`. A pass stacks them, one for each row of logits."""
        return filter_row(self.scale or 1.0, None if self.top_p == 1 else self.top_p, self.top_k)

    @functools.cached_property
    def bias(self) -> tuple[np.ndarray, np.ndarray]:
        """The ids that `logit_bias` names, and what it adds to their logits."""
        given: dict[str, float] = self.logit_bias or {}
        return np.array(list(map(int, given)), np.int64), np.array(list(given.values()), np.float32)

    def log_probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        """fp32 [n, V], of the distribution that the scores describe."""
        banned = self.banned.table(logits)
        return (logits.float() if banned is None else logits.float().masked_fill(banned, -math.inf)).log_softmax(-1)

    @functools.cached_property
    def scale(self) -> float:
        return logit_scale(self.temperature)

    @functools.cached_property
    def group(self) -> tuple[object, ...]:
        """Rows for which this is equal are scored by the same launches, each with its own numbers."""
        if type(self) is not Sampler:  # a subclass may read any field
            return type(self), *(getattr(self, each.name) for each in dataclasses.fields(self))
        return self.mask_id, self.banned, self.logit_bias, bool(self.cfg_scale), bool(self.temperature) and self.filters

    def at_step(self, step: int) -> Sampler:
        """The sampler of a request that has taken this many steps, for a subclass that changes as it goes."""
        return self

    def truncate(self, backend: Backend, logits: torch.Tensor, filters: torch.Tensor) -> None:
        """Sets to -inf, in place, the tokens that each row's filters drop. `filters` is float64."""
        backend.truncate(logits, filters)

    def decide(
        self, backend: Backend, inputs: SamplerInput, filters: torch.Tensor | None, rule: Rule | None
    ) -> SamplerOutput:
        """Scores a group. All rows of `inputs.logits` are views of one [M, V], and `filters` is `truncate`'s for it."""
        if filters is not None and self.temperature:
            logits = inputs.logits[0].to(torch.float32, copy=True)
            logits[:, inputs.mask_id].fill_(-math.inf)
            if (banned := inputs.banned.table(logits)) is not None:
                logits.masked_fill_(banned, -math.inf)
            self.truncate(backend, logits, filters)
            inputs = dataclasses.replace(inputs, uniform=None, given=backend.decide(with_logits(inputs, logits)).token)
        return backend.decide(inputs, rule)


def with_logits(inputs: SamplerInput, logits: torch.Tensor) -> SamplerInput:
    return dataclasses.replace(inputs, logits=logits.expand(len(inputs.logits), -1, -1))


def guide(logits: torch.Tensor, weights: torch.Tensor | float) -> torch.Tensor:
    """Classifier-free guidance, on the conditional rows followed by the unconditional ones.

    `weights` is `cfg_scale + 1`: one for all, or fp32 [M, 1] for the conditional rows.
    """
    conditional, unconditional = logits.float().chunk(2)
    guided = unconditional + weights * (conditional - unconditional)
    # A token that the model rules out in both would otherwise become -inf - -inf.
    return guided.masked_fill_(conditional == -math.inf, -math.inf)


def new_generator(seed: int | None) -> np.random.Generator:
    """Each request has a stream of its own, so that its draws depend neither on its neighbours nor on the back end."""
    return np.random.default_rng(int(torch.randint(2**62, (), device="cpu")) if seed is None else seed)


def spawn_seed(seed: int, *path: int) -> int:
    """A seed whose stream is independent of that of any other `seed` or `path`, however near they are."""
    return int(np.random.SeedSequence(seed, spawn_key=path).generate_state(1, np.uint64)[0])
