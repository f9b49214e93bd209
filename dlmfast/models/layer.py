"""One layer of the transformer: attention, then an MLP or a mixture of experts."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn

from ..ops.attention import Attend
from ..ops.int8 import Quantized
from ..ops.interface import Backend
from .architecture import Architecture
from .experts import Experts
from .formats.base import frozen
from .forward_batch import ForwardBatch
from .weights import Weights


class Pass(NamedTuple):
    """What all layers of one forward pass share."""

    batch: ForwardBatch
    backend: Backend
    cos: torch.Tensor
    sin: torch.Tensor
    attend: Attend
    query_scales: torch.Tensor | None  # [T, 1, 1], for after RoPE


class Layer(nn.Module):
    def __init__(self, arch: Architecture, index: int, weights: Weights) -> None:
        super().__init__()
        self.eps, self.head_dim, self.is_last = arch.norm_eps, arch.head_dim, index == arch.layers - 1
        # For each linear layer here, the official ones that it joins.
        self.sources: dict[str, list[str]] = {}

        def linear(attribute: str, *roles: str) -> Any:
            self.sources[attribute] = [arch.name(role, index) for role in roles]
            return weights.linear(self.sources[attribute])

        def vector(role: str) -> torch.Tensor:
            return weights.vector(arch.name(role, index))

        self.attention_norm = frozen(vector("attention_norm"))
        self.query = None
        if arch.has("qkv"):
            self.qkv = linear("qkv", "qkv")
        elif not self.is_last:
            self.qkv = linear("qkv", "query", "key", "value")
        else:
            # The last layer needs keys and values of all tokens, but queries of few, so its queries stand apart.
            self.query, self.qkv = linear("query", "query"), linear("qkv", "key", "value")
        normed_heads = arch.has("query_norm")
        self.qk_norms = frozen(torch.stack([vector("query_norm"), vector("key_norm")])) if normed_heads else None
        self.out = linear("out", "out")
        self.mlp_norm = frozen(vector("mlp_norm"))
        # In a layer with experts, the MLP is the shared expert, which every token takes.
        mixture = arch.mixture_at(index)
        mlp = "shared_" if mixture else ""
        self.gate_up: Any = None
        self.down: Any = None
        if not mixture or mixture.shared_experts:
            self.gate_up, self.down = linear("gate_up", f"{mlp}gate", f"{mlp}up"), linear("down", f"{mlp}down")
        self.experts = Experts(arch, mixture, index, weights) if mixture else None

    def forward(
        self, x: torch.Tensor, update: torch.Tensor | None, cache: torch.Tensor, shared: Pass
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The residual stream is `x + update`, before and after: the next norm's kernel does the addition, in place.

        `cache` [2, KV heads, slots, head_dim] gets all tokens' keys and values. The last layer returns only the
        tokens whose logits are wanted.
        """
        batch, backend, cos, sin, attend, scales = shared
        packed = self.qkv(backend.add_norm(x, update, self.attention_norm, self.eps, self.qkv.takes_int8), backend)
        queries = backend.rope(packed, cos, sin, self.head_dim, cache, batch.slot_mapping, self.qk_norms, self.eps)
        if self.is_last:
            x = x[batch.logits_indices]
            if not len(x):
                return x, x
            queries, attend = self._wanted(x, queries, shared)
            scales = None if scales is None else scales[batch.logits_indices]
        if scales is not None:
            queries = queries.mul_(scales)
        return x, self._mlp(x, self.out(attend(queries, cache[0], cache[1]), backend), backend)

    def _wanted(self, x: torch.Tensor, queries: torch.Tensor, shared: Pass) -> tuple[torch.Tensor, Attend]:
        """The queries of the tokens whose logits are wanted, and their attention."""
        batch, backend, cos, sin, *_ = shared
        wanted = batch.logits_indices
        attend = backend.attention(batch.spans[1], batch.slot_table, batch.key_counts[wanted], batch.max_queries[1])
        if self.query is None:
            return queries[wanted], attend
        packed = self.query(backend.add_norm(x, None, self.attention_norm, self.eps, self.query.takes_int8), backend)
        return backend.rope(
            packed, cos[wanted], sin[wanted], self.head_dim, None, None, self.qk_norms, self.eps
        ), attend

    def _mlp(self, x: torch.Tensor, update: torch.Tensor, backend: Backend) -> torch.Tensor:
        if self.experts is None:
            return self._dense(backend.add_norm(x, update, self.mlp_norm, self.eps, self.gate_up.takes_int8), backend)
        # A router reads the floats, so the norm before one cannot quantise its result.
        normed: Any = backend.add_norm(x, update, self.mlp_norm, self.eps)
        inputs = self.experts.format.inputs(normed, backend)
        shared = torch.zeros_like(x) if self.down is None else self._dense(inputs, backend)
        return self.experts(normed, inputs, shared, backend)

    def _dense(self, x: torch.Tensor | Quantized, backend: Backend) -> torch.Tensor:
        return self.down(backend.swiglu(self.gate_up(x, backend), self.down.takes_int8), backend)
