"""The routed experts of one layer. dlmfast/backends/experts_reference.py defines the arithmetic."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator
from types import ModuleType

import torch
from torch import nn

from ..backends import experts_reference
from ..backends.int8_reference import ROTATION, Quantized
from .architecture import Architecture, Mixture
from .int8_linear import Int8Linear
from .linear import frozen
from .weights import Weights

Writer = Callable[[torch.Tensor], object]


def expert_ops(backend: str, dtype: torch.dtype) -> ModuleType:
    """The module whose `router_logits`, `route` and `mix` run the experts on this back end."""
    if backend == "triton" and dtype != torch.float64:
        return importlib.import_module("..kernels.experts", __package__)
    return experts_reference


class Experts(nn.Module):
    """The experts' weights are stacked, so that one kernel launch can reach them all."""

    def __init__(self, arch: Architecture, mixture: Mixture, layer: int, weights: Weights) -> None:
        super().__init__()
        self.mixture, self.dtype = mixture, weights.dtype
        count, size, hidden = mixture.experts, mixture.expert_size, arch.hidden_size

        def empty(*shape: int, dtype: torch.dtype = torch.float32) -> nn.Parameter:
            return frozen(torch.empty(shape, dtype=dtype, device=weights.device))

        def stack(outputs: int, inputs: int) -> tuple[nn.Parameter, nn.Parameter | None]:
            if weights.quantize:
                return empty(count, outputs, inputs + -inputs % ROTATION, dtype=torch.int8), empty(count, outputs)
            return empty(count, outputs, inputs, dtype=weights.dtype), None

        # Routing stays in fp32, since a small error there swaps a whole expert.
        self.router, self.router_bias = empty(count, hidden), empty(count)
        self.gate_up, self.gate_up_scale = stack(2 * size, hidden)
        self.down, self.down_scale = stack(hidden, size)
        for name, write in self.writers(arch, layer):
            write(weights.tensor(name))

    def forward(
        self, x: torch.Tensor, inputs: torch.Tensor | Quantized, shared: torch.Tensor, ops: ModuleType, backend: str
    ) -> torch.Tensor:
        """`shared` plus the chosen experts' outputs. `inputs` is `x`, quantised if the weights are."""
        mixture, kernels = self.mixture, expert_ops(backend, self.dtype)
        logits = kernels.router_logits(x, self.router)
        counts = mixture.expert_groups, mixture.groups_per_token, mixture.experts_per_token
        chosen, weights = kernels.route(logits, self.router_bias, *counts, mixture.scale)
        stacks = (self.gate_up, self.gate_up_scale), (self.down, self.down_scale)
        return kernels.mix(inputs, chosen, weights, *stacks, shared, ops)

    def writers(self, arch: Architecture, layer: int) -> Iterator[tuple[str, Writer]]:
        """Each official tensor's name, with the function that puts such a tensor in its place."""
        yield f"{arch.name('router', layer)}.weight", self.router.copy_
        yield f"{arch.name('router', layer)}.expert_bias", self.router_bias.copy_
        size = self.mixture.expert_size
        places = {
            "expert_gate": (self.gate_up, self.gate_up_scale, slice(0, size)),
            "expert_up": (self.gate_up, self.gate_up_scale, slice(size, None)),
            "expert_down": (self.down, self.down_scale, slice(None)),
        }
        for expert in range(self.mixture.experts):
            for role, (values, scales, rows) in places.items():
                write = functools.partial(self._write, values, scales, (expert, rows))
                yield f"{arch.name(role, layer, expert)}.weight", write

    def _write(
        self, values: torch.Tensor, scales: torch.Tensor | None, at: tuple[int, slice], weight: torch.Tensor
    ) -> None:
        if scales is None:
            values[at] = weight
        else:
            quantized = Int8Linear(weight.to(values.device), None, self.dtype)
            values[at], scales[at] = quantized.weight, quantized.scale

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Experts:
        # A cast changes the type of the outputs, and must not round the router or the scales.
        probe = fn(self.router.new_empty(0, dtype=self.dtype))
        self.dtype = probe.dtype
        for name, tensor in list(self.named_parameters()):
            setattr(self, name, frozen(fn(tensor.detach()) if name in ("gate_up", "down") else tensor.to(probe.device)))
        return self
