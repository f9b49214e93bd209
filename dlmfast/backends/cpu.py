"""The `cpu` back end: the C++ in csrc/. Importing this fails where the extension was not built."""

from __future__ import annotations

import functools
import os
from types import ModuleType

import numpy as np
import torch  # before the extension, so that both use torch's OpenMP runtime

from .. import _native
from ..policies.base import BasePolicy, Choice, RowState
from ..policies.dico import Dico
from ..policies.rules import Rule
from ..scoring.buffers import SamplerInput, SamplerOutput
from ..scoring.scores import BlockScores
from ..utils.checks import one_of
from .token_classes import TokenClasses


def simd_target() -> str:
    """The fastest instruction set that this processor has, unless DLMFAST_SIMD names another."""
    return _checked_target(os.environ.get("DLMFAST_SIMD"))


@functools.cache
def _checked_target(name: str | None) -> str:
    targets = _native.simd_targets()
    one_of("DLMFAST_SIMD target for this processor", name or targets[0], targets)
    return name or targets[0]


class CpuBackend:
    name = "cpu"

    def __init__(self, simd: str | None = None) -> None:
        self.simd = simd or simd_target()

    def decide(self, inputs: SamplerInput, rule: Rule | None = None) -> SamplerOutput:
        output = SamplerOutput.empty(inputs.shape, inputs.logits.device)
        token, values, picked = output.read()
        _native.score(
            as_numpy(inputs.logits),
            inputs.sources().numpy(),
            inputs.mask_id,
            inputs.banned.ids,
            None if inputs.uniform is None else inputs.uniform.numpy(),
            None if inputs.uniform is None else inputs.scales().numpy(),
            None if inputs.given is None else inputs.given.numpy(),
            token,
            values,
            self.simd,
            torch.get_num_threads(),
        )
        if rule is not None:
            _native.select(rule.name, rule.limit, rule.sure, token, values, picked)
            inputs.write_back(output)
        return output

    def truncate(self, logits: torch.Tensor, filters: torch.Tensor) -> None:
        _native.truncate(logits.numpy(), filters.contiguous().numpy(), self.simd, torch.get_num_threads())

    def kl(self, p: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
        out = torch.empty(len(p), dtype=torch.float32, device="cpu")
        _native.kl(as_numpy(p), as_numpy(q), out.numpy(), self.simd, torch.get_num_threads())
        return out

    def score_classes(
        self, logits: torch.Tensor, rows: torch.Tensor, classes: TokenClasses, scale: float
    ) -> torch.Tensor:
        tables = classes.members, classes.first_member, classes.dominant, len(classes.token_class), classes.skipped
        packed = _native.score_classes(
            as_numpy(logits), rows.numpy(), *tables, scale, self.simd, torch.get_num_threads()
        )
        return torch.from_numpy(packed)

    def paths(self) -> ModuleType:
        return _native

    def dico(self, params: Dico) -> NativeDico:
        return NativeDico(params)


class NativeDico(BasePolicy):
    """DiCo in C++. A row's state is a `_native.Dico`, a value that `copy.deepcopy` copies."""

    name = "dico"

    def __init__(self, params: Dico) -> None:
        self.params = params

    def select(self, scores: BlockScores, state: RowState) -> Choice:
        if "dico" not in state.memory:
            state.memory["dico"] = _native.Dico(**vars(self.params))
        token, values = scores.token[None], scores.values[:, None]
        progress = state.gen_length, state.unmasked, state.steps
        picks, steps, phase, zones = state.memory["dico"].advance(token, values, *progress)
        return Choice(np.array(picks, np.int64), steps, phase, zones)


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    """The same memory. numpy has no bfloat16, so its bits travel as int16."""
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy()
    return (tensor.detach() if tensor.requires_grad else tensor).numpy()
