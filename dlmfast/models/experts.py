"""The routed experts of one layer. `Backend.route` and `Backend.mix` define the arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import torch
from torch import nn

from ..ops.int8 import Matrix, Quantized
from ..ops.interface import Backend
from .architecture import Architecture, Mixture
from .formats.base import frozen, part
from .weights import Weights

Writer = Callable[[torch.Tensor], object]


class Experts(nn.Module):
    """The experts' weights are stacked, so that one kernel launch can reach them all."""

    def __init__(self, arch: Architecture, mixture: Mixture, layer: int, weights: Weights) -> None:
        super().__init__()
        if not weights.format.holds_experts:
            raise ValueError(f"quantize={weights.quantize!r} is not implemented for a mixture of experts")
        self.mixture, self.dtype, self.format = mixture, weights.dtype, weights.format
        count, size, hidden = mixture.experts, mixture.expert_size, arch.hidden_size

        def stack(outputs: int, inputs: int) -> tuple[nn.Parameter, nn.Parameter | None]:
            values, scales = self.format.allocate((count, outputs, inputs), weights.dtype, weights.device)
            return frozen(values), None if scales is None else frozen(scales)

        # Routing stays in fp32, since a small error there swaps a whole expert.
        self.router = frozen(torch.empty((count, hidden), dtype=torch.float32, device=weights.device))
        self.router_bias = None if mixture.softmax else frozen(self.router.new_empty(count))
        self.gate_up, self.gate_up_scale = stack(2 * size, hidden)
        self.down, self.down_scale = stack(hidden, size)
        for name, write in self.writers(arch, layer):
            write(weights.tensor(name))

    def forward(
        self, x: torch.Tensor, inputs: torch.Tensor | Quantized, shared: torch.Tensor, backend: Backend
    ) -> torch.Tensor:
        """`shared` plus the chosen experts' outputs. `inputs` is `x` in the form that the format multiplies."""
        mixture, logits = self.mixture, backend.router_logits(x, self.router)
        if self.router_bias is None:
            chosen, weights = backend.softmax_route(logits, mixture.experts_per_token, mixture.normalize)
        else:
            counts = mixture.expert_groups, mixture.groups_per_token, mixture.experts_per_token
            chosen, weights = backend.route(logits, self.router_bias, *counts, mixture.scale)
        return backend.mix(inputs, chosen, weights, *self._stacks(), shared)

    def writers(self, arch: Architecture, layer: int) -> Iterator[tuple[str, Writer]]:
        """Each official tensor's name, with the function that puts such a tensor in its place."""
        yield f"{arch.name('router', layer)}.weight", self.router.copy_
        if self.router_bias is not None:
            yield f"{arch.name('router', layer)}.expert_bias", self.router_bias.copy_
        size, (gate_up, down) = self.mixture.expert_size, self._stacks()
        places = {"gate": (gate_up, slice(size)), "up": (gate_up, slice(size, None)), "down": (down, slice(None))}
        for expert in range(self.mixture.experts):
            for role, (stack, rows) in places.items():
                write = functools.partial(self.format.write, part(stack, (expert, rows)))
                yield f"{arch.name(f'expert_{role}', layer, expert)}.weight", write

    def _stacks(self) -> tuple[Matrix, Matrix]:
        return (self.gate_up, self.gate_up_scale), (self.down, self.down_scale)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Experts:
        # A cast changes the type of the outputs, and must not round the router or the scales.
        probe = fn(self.router.new_empty(0, dtype=self.dtype))
        self.dtype = probe.dtype
        for name, tensor in list(self.named_parameters()):
            setattr(self, name, frozen(fn(tensor.detach()) if name in ("gate_up", "down") else tensor.to(probe.device)))
        return self
