"""YaRN (arXiv 2309.00071), which stretches rotary position embeddings (RoPE) over a longer context."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..utils.checks import integer, real

if TYPE_CHECKING:
    import torch

YARN_KEYS = {
    "factor",
    "original_max_position_embeddings",
    "beta_fast",
    "beta_slow",
    "mscale",
    "mscale_all_dim",
    "llama_4_scaling_beta",
}


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_length: int
    beta_fast: float  # a pair of channels that turns more often than this within the original length keeps its speed
    beta_slow: float  # one that turns less often is slowed by the whole factor
    query_beta: float  # queries grow with the logarithm of the position, as in Llama 4

    @classmethod
    def read(cls, settings: Mapping[str, Any]) -> Yarn:
        def number(key: str, default: float | None = None, ends: str = "()") -> float:
            value = settings.get(key)
            return real(f"the config's RoPE {key}", default if value is None else value, ends=ends)

        factor, scales = number("factor"), (settings.get("mscale"), settings.get("mscale_all_dim"))
        # Otherwise transformers scales cos and sin.
        if factor > 1 and (not scales[0] or scales[0] != scales[1]):
            raise ValueError(f"YaRN is implemented only where mscale equals mscale_all_dim; the config has {scales}")
        key = "original_max_position_embeddings"
        length = integer(f"the config's RoPE {key}", settings.get(key), least=1)
        betas = number("beta_fast", 32), number("beta_slow", 1), number("llama_4_scaling_beta", 0, "[)")
        return cls(factor, length, *betas)

    def stretch(self, frequencies: torch.Tensor, theta: float) -> torch.Tensor:
        size = 2 * len(frequencies)

        def pair_that_turns(times: float) -> float:
            return size * math.log(self.original_length / (2 * math.pi * times)) / (2 * math.log(theta))

        low = max(math.floor(pair_that_turns(self.beta_fast)), 0)
        high = min(math.ceil(pair_that_turns(self.beta_slow)), size - 1)
        pairs = frequencies.new_ones(len(frequencies)).cumsum(0) - 1
        slowed = ((pairs - low) / (high - low or 0.001)).clamp(0, 1)
        return frequencies * (1 - slowed + slowed / self.factor)

    def query_scales(self, positions: torch.Tensor) -> torch.Tensor:
        return 1 + self.query_beta * (positions // self.original_length).float().log1p()
