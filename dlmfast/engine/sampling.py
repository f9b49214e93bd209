"""From logits to tokens and scores."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..backends.base import Backend
from ..policies.rules import Rule
from ..scoring.buffers import Banned, SamplerInput, SamplerOutput
from ..utils.checks import integer, real


@dataclass(frozen=True)
class Sampling:
    """The filters choose the token; all scores come from the unfiltered logits. The drop-ins override `decide`."""

    temperature: float = 0.0
    top_p: float | None = None
    top_k: int | None = None
    banned: Banned = field(default_factory=Banned)

    def __post_init__(self) -> None:
        object.__setattr__(self, "temperature", real("temperature", self.temperature, ends="[)"))
        if self.top_p is not None:
            top_p = real("top_p", self.top_p, most=1, ends="(]")
            object.__setattr__(self, "top_p", None if top_p == 1 else top_p)
        if self.top_k is not None:
            object.__setattr__(self, "top_k", integer("top_k", self.top_k, least=1))

    @property
    def filters(self) -> bool:
        return self.top_p is not None or self.top_k is not None

    def decide(self, backend: Backend, job: SamplerInput, rule: Rule | None) -> SamplerOutput:
        """All rows of `job.logits` are views of one [M, V]."""
        if self.temperature and self.filters:
            logits = job.logits[0].to(torch.float32, copy=True)
            logits[:, job.mask_id].fill_(-math.inf)
            if (banned := job.banned.table(logits)) is not None:
                logits.masked_fill_(banned, -math.inf)
            drawn = backend.decide(with_logits(job, self.truncate(backend, logits))).token
            job = dataclasses.replace(job, uniform=None, given=drawn)
        return backend.decide(job, rule)

    def truncate(self, backend: Backend, logits: torch.Tensor) -> torch.Tensor:
        backend.truncate(logits, min(1 / (self.temperature or 1), 1e30), self.top_p, self.top_k)
        return logits


def with_logits(job: SamplerInput, logits: torch.Tensor) -> SamplerInput:
    return dataclasses.replace(job, logits=logits.expand(len(job.logits), -1, -1))


def guide(logits: torch.Tensor, cfg_scale: float) -> torch.Tensor:
    """Classifier-free guidance, on the conditional rows followed by the unconditional ones."""
    conditional, unconditional = logits.float().chunk(2)
    guided = unconditional + (cfg_scale + 1) * (conditional - unconditional)
    # A token that the model rules out in both would otherwise become -inf - -inf.
    return guided.masked_fill_(conditional == -math.inf, -math.inf)


def read_seeds(seed: Any, rows: int) -> list[int] | None:
    if seed is None:
        return None
    seed = seed.tolist() if isinstance(seed, torch.Tensor | np.ndarray) else seed
    if not isinstance(seed, list | tuple | range):
        first = integer("seed", seed, most=None)
        return list(range(first, first + rows))
    if len(seed) != rows:
        raise ValueError(f"seed must be one integer, or one for each of the {rows} rows, not {len(seed)}")
    return [integer("seed", each, most=None) for each in seed]


def generators(seeds: list[int] | None, rows: int) -> list[np.random.Generator]:
    """One stream for each row, so that its draws do not depend on its neighbours, nor on the back end."""
    return [np.random.default_rng(seed) for seed in seeds or torch.randint(2**62, (rows,), device="cpu").tolist()]
