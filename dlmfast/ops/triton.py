"""The `triton` back end: the kernels in kernels/. Importing this fails where Triton is not installed."""

from __future__ import annotations

import torch

from ..kernels import attention, decide, draw, experts, kl, layer, matmul, rope, scan, truncate
from ..kernels.classes import score_classes
from . import cases
from .backends import host
from .buffers import SamplerInput, SamplerOutput
from .int8 import Quantized
from .interface import Backend
from .rules import Rule
from .token_classes import TokenClasses

# The GPUs on which the int8 kernels have passed their check, or are taking it.
_int8_checked: set[torch.device] = set()


class TritonBackend(Backend):
    name = "triton"

    @property
    def host(self) -> Backend:
        # The engine reads the block's scores back once a step in any case, so policies with state run on the host.
        return host()

    def decide(self, inputs: SamplerInput, rule: Rule | None = None) -> SamplerOutput:
        output = SamplerOutput.empty(inputs.shape, inputs.logits.device)
        if output.token.numel():
            given = inputs.given if inputs.uniform is None else draw.draw(inputs)
            decide.decide(inputs, scan.scan(inputs), given, rule, output)
        return output

    def score_classes(
        self, logits: torch.Tensor, rows: torch.Tensor, classes: TokenClasses, scale: float
    ) -> torch.Tensor:
        tables = classes.on(logits.device)
        return score_classes(logits, rows, tables.members, tables.first_member, classes.largest_size, scale)

    def int8_linear(
        self, x: Quantized, weight: Quantized, bias: torch.Tensor | None, dtype: torch.dtype
    ) -> torch.Tensor:
        if x[0].is_cuda and x[0].device not in _int8_checked:
            self._check_int8(x[0].device)
        return matmul.int8_linear(x, weight, bias, dtype)

    truncate = staticmethod(truncate.truncate)
    kl = staticmethod(kl.kl)
    quantize = staticmethod(layer.quantize)
    attention = staticmethod(attention.Attention)
    add_norm = staticmethod(layer.add_norm)
    rope = staticmethod(rope.rope)
    swiglu = staticmethod(layer.swiglu)
    router_logits = staticmethod(experts.router_logits)
    route = staticmethod(experts.route)
    softmax_route = staticmethod(experts.softmax_route)
    mix = staticmethod(experts.mix)

    def _check_int8(self, device: torch.device) -> None:
        """Apart from the other kernels' check, so that a float model does not wait for these to compile."""
        _int8_checked.add(device)
        try:
            cases.check(self, device, torch.bfloat16, cases.INT8)
        except BaseException as error:
            _int8_checked.discard(device)
            if isinstance(error, cases.Mismatch):
                message = f"the int8 kernels failed their check on {device} ({error}); run `dlmfast doctor`"
                raise ValueError(message) from None
            raise
