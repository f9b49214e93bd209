"""From logits to tokens and scores."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field

import numpy as np
import torch

from ..backends.base import Backend
from ..policies.rules import Rule
from ..scoring.buffers import Banned, SamplerInput, SamplerOutput


@dataclass(frozen=True)
class Sampler:
    """The filters choose the token; all scores come from the unfiltered logits. The drop-ins override `decide`.

    The requests of a pass whose samplers are equal are scored together.
    """

    temperature: float = 0.0
    top_p: float | None = None
    top_k: int | None = None
    banned: Banned = field(default_factory=Banned)
    mask_id: int = -1
    cfg_scale: float = 0.0

    @property
    def filters(self) -> bool:
        return self.top_p is not None or self.top_k is not None

    def at_step(self, step: int) -> Sampler:
        """The sampler of a request that has taken this many steps, for a subclass that changes as it goes."""
        return self

    def decide(self, backend: Backend, inputs: SamplerInput, rule: Rule | None) -> SamplerOutput:
        """All rows of `inputs.logits` are views of one [M, V]."""
        if self.temperature and self.filters:
            logits = inputs.logits[0].to(torch.float32, copy=True)
            logits[:, inputs.mask_id].fill_(-math.inf)
            if (banned := inputs.banned.table(logits)) is not None:
                logits.masked_fill_(banned, -math.inf)
            drawn = backend.decide(with_logits(inputs, self.truncate(backend, logits))).token
            inputs = dataclasses.replace(inputs, uniform=None, given=drawn)
        return backend.decide(inputs, rule)

    def truncate(self, backend: Backend, logits: torch.Tensor) -> torch.Tensor:
        backend.truncate(logits, min(1 / (self.temperature or 1), 1e30), self.top_p, self.top_k)
        return logits


def with_logits(inputs: SamplerInput, logits: torch.Tensor) -> SamplerInput:
    return dataclasses.replace(inputs, logits=logits.expand(len(inputs.logits), -1, -1))


def guide(logits: torch.Tensor, cfg_scale: float) -> torch.Tensor:
    """Classifier-free guidance, on the conditional rows followed by the unconditional ones."""
    conditional, unconditional = logits.float().chunk(2)
    guided = unconditional + (cfg_scale + 1) * (conditional - unconditional)
    # A token that the model rules out in both would otherwise become -inf - -inf.
    return guided.masked_fill_(conditional == -math.inf, -math.inf)


def new_generator(seed: int | None) -> np.random.Generator:
    """Each request has a stream of its own, so that its draws depend neither on its neighbours nor on the back end."""
    return np.random.default_rng(int(torch.randint(2**62, (), device="cpu")) if seed is None else seed)


def spawn_seed(seed: int, *path: int) -> int:
    """A seed whose stream is independent of that of any other `seed` or `path`, however near they are."""
    return int(np.random.SeedSequence(seed, spawn_key=path).generate_state(1, np.uint64)[0])
