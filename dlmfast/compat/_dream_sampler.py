"""How Dream turns logits into tokens, and into the confidences that it ranks on."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import torch

from ..ops.buffers import SamplerInput, SamplerOutput
from ..ops.interface import Backend
from ..ops.rules import Rule
from ..sampling.policies.schedules import dream_times
from ..sampling.sampler import Sampler, with_logits
from ..utils.checks import token_id


@dataclass(frozen=True)
class EosPenalty:
    """Dream-Coder's: adds `weight * log(1 - t + eps)` to the padding token's logit, as the time `t` falls from 1."""

    weight: float
    pad_id: int
    steps: int
    eps: float

    def at_step(self, step: int) -> float:
        time = torch.from_numpy(dream_times(self.steps, self.eps))[step]
        return float(self.weight * torch.log(1 - time + self.eps))


@dataclass(frozen=True)
class DreamSampler(Sampler):
    """Scores the tempered, filtered logits, and leaves in `confidence` what `alg` ranks on."""

    alg: str = "origin"
    eos_penalty: EosPenalty | None = None
    step: int = 0

    def at_step(self, step: int) -> Sampler:
        return self if self.eos_penalty is None else dataclasses.replace(self, step=step)

    def decide(
        self, backend: Backend, inputs: SamplerInput, filters: torch.Tensor | None, rule: Rule | None
    ) -> SamplerOutput:
        dtype = inputs.logits.dtype
        if self.filters or self.temperature not in (0, 1) or self.eos_penalty is not None:
            inputs = dataclasses.replace(with_logits(inputs, self._filtered(backend, inputs, filters)), scale=1.0)
        output = backend.decide(inputs)
        confidence, _, entropy, _ = output.values
        key = -entropy if self.alg == "entropy" else confidence
        if self.alg == "topk_margin":
            greedy = output if inputs.uniform is None else backend.decide(dataclasses.replace(inputs, uniform=None))
            key = -greedy.values[0] * torch.expm1(-greedy.values[1])  # p1 - p2
        # Dream's published accuracy is reported to depend on the ties that this rounding makes.
        confidence.copy_(key.to(dtype))
        return output

    def _filtered(self, backend: Backend, inputs: SamplerInput, filters: torch.Tensor | None) -> torch.Tensor:
        logits = inputs.logits[0].to(torch.float32, copy=True)
        if self.eos_penalty is not None:
            pad_id = token_id("pad_token_id", self.eos_penalty.pad_id, logits.shape[1])
            # Added in the logits' own dtype, as upstream does.
            logits[:, pad_id] = inputs.logits[0, :, pad_id] + self.eos_penalty.at_step(self.step)
        # The mask token counts in the filters, as upstream, but the best other token survives them whatever it does.
        mask_logit = logits[:, inputs.mask_id].clone()
        logits[:, inputs.mask_id].fill_(-math.inf)
        best, token = logits.max(-1, keepdim=True)
        logits[:, inputs.mask_id] = mask_logit
        if filters is not None:
            self.truncate(backend, logits, filters)
            logits.scatter_(-1, token, best)
        # Shifted first, so that a tiny temperature cannot overflow. Only the mask's logit can then be positive.
        logits.sub_(best).mul_(self.scale or 1.0)
        logits[:, inputs.mask_id] = torch.where(
            mask_logit < math.inf, logits[:, inputs.mask_id].clamp(max=1e30), mask_logit
        )
        return logits
