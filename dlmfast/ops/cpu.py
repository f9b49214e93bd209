"""The `cpu` back end: the C++ in csrc/. Importing this fails where the extension was not built."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch  # before the extension, so that both use torch's OpenMP runtime

from .. import _native
from ..utils import onednn
from ..utils.checks import one_of
from .attention import Attend
from .buffers import DicoMachine, SamplerInput, SamplerOutput
from .int8 import ROTATION, Quantized
from .interface import Backend
from .rules import Rule
from .token_classes import ClassScores, TokenClasses


@functools.cache
def _checked_target(name: str | None) -> str:
    targets = _native.simd_targets()
    one_of("DLMFAST_SIMD target for this processor", name or targets[0], targets)
    return name or targets[0]


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, simd: str | None = None) -> None:
        """`simd` is by default the fastest instruction set that this processor has, unless DLMFAST_SIMD names one."""
        self.simd = simd or _checked_target(os.environ.get("DLMFAST_SIMD"))

    def for_layers(self, device: torch.device, dtype: torch.dtype) -> Backend:
        # A model on a device that has no kernels, such as Apple's, has only its logits scored here.
        return super().for_layers(device, dtype) if device.type == "cpu" else Backend()

    def decide(self, inputs: SamplerInput, rule: Rule | None = None) -> SamplerOutput:
        output = SamplerOutput.empty(inputs.shape, inputs.logits.device)
        token, values, picked = output.read()
        what = inputs.logits, inputs.sources(), inputs.mask_id, inputs.banned.ids
        scales = None if inputs.uniform is None else inputs.scales()
        self._call(_native.score, *what, inputs.uniform, scales, inputs.given, token, values)
        if rule is not None:
            _native.select(rule.name, rule.limit, rule.sure, token, values, picked)
            inputs.write_back(output)
        return output

    def truncate(self, logits: torch.Tensor, filters: torch.Tensor) -> None:
        self._call(_native.truncate, logits, filters.contiguous())

    def kl(self, p: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
        out = torch.empty(len(p), dtype=torch.float32, device="cpu")
        self._call(_native.kl, p, q, out)
        return out

    def score_classes(
        self, logits: torch.Tensor, rows: torch.Tensor, classes: TokenClasses, scale: float
    ) -> torch.Tensor:
        return torch.from_numpy(self._call(_native.score_classes, logits, rows, classes.arrays, scale, False))

    def score_classes_twice(
        self, logits: torch.Tensor, rows: torch.Tensor, classes: TokenClasses, scale: float
    ) -> tuple[ClassScores, ClassScores]:
        planes = self._call(_native.score_classes, logits, rows, classes.arrays, scale, True)
        scaled = ClassScores.read(torch.from_numpy(planes[:3]))
        return scaled._replace(rest=planes[3]), scaled

    def draw_in_classes(
        self,
        logits: torch.Tensor,
        rows: torch.Tensor,
        classes: TokenClasses,
        scale: float,
        scores: ClassScores,
        chosen: np.ndarray,
        uniform: np.ndarray,
    ) -> torch.Tensor:
        best, rest, best_token = (field[np.arange(len(chosen)), chosen] for field in scores)
        point = uniform * (1 + np.exp(rest.astype(np.float64)))
        token = self._call(_native.draw_in_classes, logits, rows, classes.arrays, scale, chosen, best, point)
        return torch.from_numpy(np.where(token < 0, best_token, token)).long()

    def linear(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if onednn.is_emulated(weight.dtype):
            out = x.new_empty((x.shape[0], weight.shape[0]))
            self._call(_native.matmul, x.contiguous(), None, weight.contiguous(), None, bias, out)
            return out
        # F.linear is as fast on up to three rows, and takes up to twice as long on 4 to 32.
        if x.shape[0] > 3 and weight.numel() >= onednn.MIN_WEIGHTS and onednn.is_faster(weight.dtype):
            return onednn.linear(x, weight, bias)
        return super().linear(x, weight, bias)

    def quantize(self, x: torch.Tensor) -> Quantized:
        return self._rowwise(_native.quantize, x.shape[1], True, x.contiguous())

    def quantize_into(self, weight: torch.Tensor, out: Quantized) -> None:
        self._call(_native.quantize, weight.cpu().contiguous(), *out)

    def int8_linear(
        self, x: Quantized, weight: Quantized, bias: torch.Tensor | None, dtype: torch.dtype
    ) -> torch.Tensor:
        out = x[0].new_empty((x[0].shape[0], weight[0].shape[0]), dtype=dtype)
        self._call(_native.matmul, x[0].contiguous(), x[1], *weight, bias, out)
        return out

    def attention(
        self, spans: torch.Tensor, slot_table: torch.Tensor, key_counts: torch.Tensor, max_queries: int
    ) -> Attend:
        plan = spans.numpy(), slot_table.numpy(), key_counts.numpy()

        def attend(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
            tokens, heads, head_dim = queries.shape
            out = queries.new_empty((tokens, heads * head_dim))
            self._call(_native.attention, queries.contiguous(), keys, values, *plan, out)
            return out

        return attend

    def add_norm(
        self, residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float, int8: bool = False
    ) -> torch.Tensor | Quantized:
        update = None if update is None else update.contiguous()
        return self._rowwise(_native.add_norm, residual.shape[1], int8, residual, update, weight.contiguous(), eps)

    def rope(
        self,
        packed: torch.Tensor,
        cos: torch.Tensor,
        sin: torch.Tensor,
        head_dim: int,
        cache: torch.Tensor | None = None,
        slot_mapping: torch.Tensor | None = None,
        norms: torch.Tensor | None = None,
        eps: float = 0.0,
    ) -> torch.Tensor:
        kv_heads = 0 if cache is None else cache.shape[1]
        queries = packed.new_empty((packed.shape[0], packed.shape[1] // head_dim - 2 * kv_heads, head_dim))
        self._call(_native.rope, packed.contiguous(), cos, sin, norms, eps, queries, cache, slot_mapping)
        return queries

    def swiglu(self, packed: torch.Tensor, int8: bool = False) -> torch.Tensor | Quantized:
        return self._rowwise(_native.swiglu, packed.shape[1] // 2, int8, packed.contiguous())

    walk = staticmethod(_native.walk)
    walk_counting = staticmethod(_native.walk_counting)
    best_counting_path = staticmethod(_native.best_counting_path)
    best_path = staticmethod(_native.best_path)
    draw_path = staticmethod(_native.draw_path)
    class_odds = staticmethod(_native.class_odds)

    def dico(self, parameters: Mapping[str, Any]) -> DicoMachine:
        return _native.Dico(**parameters)

    def _rowwise(self, kernel: Callable[..., None], width: int, int8: bool, x: torch.Tensor, *arguments: Any) -> Any:
        """Runs a kernel that writes `width` values for each row of `x`, as floats or quantised."""
        tokens = x.shape[0]
        if not int8:
            out = x.new_empty((tokens, width))
            self._call(kernel, x, *arguments, out, None)
            return out
        values = x.new_empty((tokens, width + -width % ROTATION), dtype=torch.int8)
        quantized = Quantized(values, x.new_empty(tokens, dtype=torch.float32))
        self._call(kernel, x, *arguments, *quantized)
        return quantized

    def _call(self, kernel: Callable[..., Any], *arguments: Any) -> Any:
        arrays = [as_numpy(each) if isinstance(each, torch.Tensor) else each for each in arguments]
        return kernel(*arrays, self.simd, torch.get_num_threads())


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    """The same memory. numpy has no bfloat16, so its bits travel as int16."""
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy()
    return (tensor.detach() if tensor.requires_grad else tensor).numpy()
