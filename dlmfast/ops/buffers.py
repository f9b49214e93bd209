"""What a back end reads to score a step, and the buffer that it writes."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch

# The `token` of a position that has none. csrc/score.h has the same values.
NOT_MASKED = -1
BAD_LOGITS = -2
BAD_LOGITS_CAUSE = "hold NaN or +inf, or are -inf for every token that may be committed"

# Confidence, margin, entropy and log-odds of a position that is not masked: it fails every test and ranks last.
BLANK = (-math.inf, -math.inf, math.inf, -math.inf)


class DicoMachine(Protocol):
    def advance(
        self, token: np.ndarray, values: np.ndarray, gen_length: int, unmasked: int, steps: int
    ) -> tuple[np.ndarray, int, str, list[tuple[int, int]]]:
        """Steps until one commits. Returns its positions, the number of steps, and its phase and zones."""

    def __deepcopy__(self, memo: dict[int, Any]) -> DicoMachine: ...


def readable(logits: torch.Tensor) -> torch.Tensor:
    """The logits in a form that the kernels read; a copy only for other float types or a strided vocabulary."""
    if not isinstance(logits, torch.Tensor) or not logits.is_floating_point():
        raise ValueError(f"logits must be a floating-point tensor, not {getattr(logits, 'dtype', type(logits))}")
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"logits must be [..., V] with a vocabulary V of at least 1, not {list(logits.shape)}")
    logits = logits.detach()
    if logits.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        logits = logits.float()
    return logits if logits.stride(-1) == 1 else logits.contiguous()


@dataclass(frozen=True)
class Banned:
    """Token ids whose logits are read as -inf."""

    ids: tuple[int, ...] = ()
    # Built once for each vocabulary size and device, since every step reads them.
    _tables: dict[tuple[int, torch.device], torch.Tensor] = field(default_factory=dict, compare=False, repr=False)

    def table(self, logits: torch.Tensor) -> torch.Tensor | None:
        """A flag for each token of these logits, or None if nothing is banned."""
        key = (logits.shape[-1], logits.device)
        if self.ids and key not in self._tables:
            flags = torch.zeros(key[0], dtype=torch.bool, device="cpu")
            flags[list(self.ids)] = True
            self._tables[key] = flags.to(logits.device)
        return self._tables.get(key)


def logit_scale(temperature: float) -> float:
    """1 / temperature, clamped so that in fp32 neither 0 * inf nor inf * 0 can arise. Greedy decoding has 0."""
    return min(max(1 / temperature, 1e-30), 1e30) if temperature else 0.0


def filter_row(scale: float, top_p: float | None, top_k: int | None) -> tuple[float, float, float]:
    """One row of the `filters` that `truncate` takes. No rounding can make a sum exceed a top-p of 2."""
    return scale, 2.0 if top_p is None else top_p, top_k or 2**30


@dataclass(frozen=True)
class SamplerInput:
    """Positions to score, as [rows, block]. The caller ensures that all tensors share a device, and ids are in range.

    Only masked positions are scored. A position is masked if its `source` is not negative. Without `source`, it is
    masked if `tokens` holds the mask id there. Without either, all positions are.
    """

    logits: torch.Tensor  # [rows, positions, V]; fp32, fp16 or bf16; contiguous along V
    mask_id: int = -1  # stays in the softmax, but is never the token; -1 for none
    tokens: torch.Tensor | None = None  # a rule's picks are written here
    source: torch.Tensor | None = None  # int64, contiguous: which of its row's logits each position reads
    banned: Banned = field(default_factory=Banned)
    # `logit_scale` of the temperature: one for all, or contiguous fp32 [rows]. A row at 0 takes its best token.
    scale: float | torch.Tensor = 1.0
    uniform: torch.Tensor | None = None  # float64 in [0, 1), contiguous: draw the token, from softmax(scale * logits)
    given: torch.Tensor | None = None  # int64, contiguous: score this token instead of choosing one, unless it is -1

    @property
    def shape(self) -> tuple[int, int]:
        shape = (self.logits if self.source is None else self.source).shape
        return shape[0], shape[1]

    def scales(self) -> torch.Tensor:
        if isinstance(self.scale, torch.Tensor):
            return self.scale
        return torch.full(self.shape[:1], self.scale, dtype=torch.float32, device=self.logits.device)

    def sources(self) -> torch.Tensor:
        """`source` if it was given. Otherwise each masked position reads its own logits."""
        if self.source is not None:
            return self.source
        own = torch.arange(self.shape[1], device=self.logits.device).expand(self.shape)
        return own if self.tokens is None else torch.where(self.tokens == self.mask_id, own, -1)

    def write_back(self, output: SamplerOutput) -> None:
        if self.tokens is not None:
            self.tokens.copy_(torch.where(output.picked, output.token, self.tokens))


class SamplerOutput:
    """The outcome of one decision on [rows, block] positions, in one buffer, so that one copy brings it to the host."""

    def __init__(self, shape: tuple[int, int], buffer: torch.Tensor) -> None:
        count = shape[0] * shape[1]
        self.shape = shape
        self.buffer = buffer
        self.token = buffer[: 8 * count].view(torch.int64).view(shape)
        self.values = buffer[8 * count : 24 * count].view(torch.float32).view(4, *shape)
        self.picked = buffer[24 * count :].view(torch.bool).view(shape)  # written only where a rule was applied

    @classmethod
    def empty(cls, shape: tuple[int, int], device: torch.device) -> SamplerOutput:
        return cls(shape, torch.empty(25 * shape[0] * shape[1], dtype=torch.uint8, device=device))

    def read(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`token`, `values` and `picked` on the host. This waits for the device."""
        host = self if self.buffer.is_cpu else SamplerOutput(self.shape, self.buffer.cpu())
        return host.token.numpy(), host.values.numpy(), host.picked.numpy()
