"""The `triton` back end: the kernels in kernels/. Importing this fails where Triton is not installed."""

from __future__ import annotations

from types import ModuleType

import torch

from ..kernels.classes import score_classes
from ..kernels.decide import decide
from ..kernels.draw import draw
from ..kernels.kl import kl
from ..kernels.scan import scan
from ..kernels.truncate import truncate
from ..policies.base import BasePolicy
from ..policies.dico import Dico
from ..policies.rules import Rule
from ..scoring.buffers import SamplerInput, SamplerOutput
from . import host
from .token_classes import TokenClasses


class TritonBackend:
    name = "triton"

    def decide(self, inputs: SamplerInput, rule: Rule | None = None) -> SamplerOutput:
        output = SamplerOutput.empty(inputs.shape, inputs.logits.device)
        if output.token.numel():
            given = inputs.given if inputs.uniform is None else draw(inputs)
            decide(inputs, scan(inputs), given, rule, output)
        return output

    def truncate(self, logits: torch.Tensor, filters: torch.Tensor) -> None:
        truncate(logits, filters)

    def kl(self, p: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
        return kl(p, q)

    def score_classes(
        self, logits: torch.Tensor, rows: torch.Tensor, classes: TokenClasses, scale: float
    ) -> torch.Tensor:
        tables = classes.on(logits.device)
        return score_classes(logits, rows, tables.members, tables.first_member, classes.largest_size, scale)

    def paths(self) -> ModuleType:
        return host().paths()

    def dico(self, params: Dico) -> BasePolicy:
        # The loop reads the block's scores back once a step in any case, so the state machine runs on the host.
        return host().dico(params)
