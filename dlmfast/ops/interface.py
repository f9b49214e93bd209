"""The one interface to the kernels. Its own methods are the `torch` back end, which defines each operation."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from . import int8 as int8_reference
from . import paths, rules, scores
from .attention import Attend, TorchAttention
from .buffers import BLANK, NOT_MASKED, DicoMachine, SamplerInput, SamplerOutput
from .int8 import Matrix, Quantized
from .paths import Counter, Graph
from .rules import Rule
from .token_classes import ClassScores, TokenClasses, draw_in_classes, score_classes

# Logits widened at a time, so that the float64 temporaries stay small. A GPU needs larger pieces to stay busy.
PIECE = {"cpu": 1 << 16, "cuda": 1 << 22}
# Weights quantised at a time, so that the temporaries stay small.
WEIGHT_PIECE = 1 << 22
# Logits sorted at a time. Sorting needs about 30 bytes for each.
SORT_PIECE = 1 << 22


class Backend:
    """A subclass overrides the operations that it has kernels for, and cases.py compares each with the one here."""

    name = "torch"

    @property
    def host(self) -> Backend:
        """The back end for the operations on numpy arrays."""
        return self

    def for_layers(self, device: torch.device, dtype: torch.dtype) -> Backend:
        """The back end for a model's layers. No kernel takes float64."""
        return Backend() if dtype == torch.float64 else self

    # From logits to tokens.

    def decide(self, inputs: SamplerInput, rule: Rule | None = None) -> SamplerOutput:
        """Scores the inputs. With a rule it also picks positions, and writes their tokens to `inputs.tokens`."""
        device = inputs.logits.device
        output = SamplerOutput.empty(inputs.shape, device)
        output.token.fill_(NOT_MASKED)
        for plane, blank in zip(output.values, BLANK, strict=True):
            plane.fill_(blank)
        source = inputs.sources()
        masked = (source >= 0).nonzero()
        for piece in masked.split(max(1, PIECE[device.type] // inputs.logits.shape[-1])):
            at = piece.unbind(1)
            output.token[at], output.values[:, at[0], at[1]] = scores.score(
                inputs.logits[at[0], source[at]], inputs, at
            )

        if rule is not None:
            token, values, _ = output.read()
            picked = torch.zeros(inputs.shape, dtype=torch.bool, device="cpu")
            for row, flags in enumerate(picked.numpy()):
                flags[rules.select(rule, values[:, row], np.flatnonzero(token[row] >= 0))] = True
            output.picked.copy_(picked)
            inputs.write_back(output)
        return output

    def truncate(self, logits: torch.Tensor, filters: torch.Tensor) -> None:
        """Sets to -inf, in place, what top-p and top-k drop from fp32 [M, V]. A NaN stays, for `decide` to report.

        `filters` is float64 [M, 3]: each row's scale, top-p and top-k, as `filter_row` gives them.
        Top-p weighs the whole of softmax(scale * logits), and keeps the token that crosses p. Ties with the k-th stay.
        """
        vocab = logits.shape[1]
        rows = max(1, SORT_PIECE // vocab)
        for piece, own in zip(logits.split(rows), filters.split(rows), strict=True):
            scale, top_p, top_k = own[:, :1].float(), own[:, 1:2].float(), own[:, 2:].clamp(max=vocab).long()
            top = piece.topk(int(top_k.max())).values
            total = ((piece - top[:, :1]) * scale).exp_().sum(-1, keepdim=True)
            running = ((top - top[:, :1]) * scale).exp_().cumsum(-1, dtype=torch.float64)
            count = torch.where(top_p > 1, vocab, (running <= top_p * total).sum(-1, keepdim=True)) + 1
            last = top.gather(-1, count.minimum(top_k) - 1)
            # Of the tokens that tie with the last one kept, the lowest ids fill the places that top-p has left.
            places = torch.where(count > top_k, vocab, count - (top > last).sum(-1, keepdim=True))
            tied = piece == last
            piece.masked_fill_((piece < last) | (tied & (tied.cumsum(-1, dtype=torch.int32) > places)), -math.inf)

    def kl(self, p: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
        """KL(softmax(p) || softmax(q)) in nats, as fp32 [n], from contiguous logits [n, V] of one dtype.

        It is +inf where q rules out a token that p allows, and NaN for a row with NaN or +inf, or with only -inf.
        """
        rows = max(1, PIECE[p.device.type] // p.shape[1])
        return torch.cat([scores.kl(*pieces) for pieces in zip(p.split(rows), q.split(rows), strict=True)])

    def score_classes(
        self, logits: torch.Tensor, rows: torch.Tensor, classes: TokenClasses, scale: float
    ) -> torch.Tensor:
        """Reads the `rows` of logits [M, V] once, for a constraint. `ClassScores.read` unpacks the result."""
        return score_classes(logits, rows, classes, scale)

    def score_classes_twice(
        self, logits: torch.Tensor, rows: torch.Tensor, classes: TokenClasses, scale: float
    ) -> tuple[ClassScores, ClassScores]:
        """At a scale of 1, and at this one."""
        plain, scaled = (ClassScores.read(self.score_classes(logits, rows, classes, each)) for each in (1.0, scale))
        return plain, scaled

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
        """For each of the `rows`, a token of its `chosen` class, by its `uniform` number. `scores` are at `scale`."""
        return draw_in_classes(self.decide, logits, rows, classes, chosen, scale, uniform)

    # A transformer's layer. Activations are [T, width], for the T tokens of a pass. With `int8`, an operation returns
    # its result quantised for the product that follows; the kernels do that without writing the floats.

    def linear(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return torch.nn.functional.linear(x, weight, bias)

    def quantize(self, x: torch.Tensor) -> Quantized:
        return int8_reference.quantize(x)

    def quantize_into(self, weight: torch.Tensor, out: Quantized) -> None:
        """`quantize` for a whole weight, which may be on another device. `out` must be contiguous."""
        height = max(1, WEIGHT_PIECE // weight.shape[1])
        for piece, values, scales in zip(*(each.split(height) for each in (weight, *out)), strict=True):
            values[:], scales[:] = self.quantize(piece.to(values.device))

    def int8_linear(
        self, x: Quantized, weight: Quantized, bias: torch.Tensor | None, dtype: torch.dtype
    ) -> torch.Tensor:
        return int8_reference.int8_linear(x, weight, bias, dtype)

    def attention(
        self, spans: torch.Tensor, slot_table: torch.Tensor, key_counts: torch.Tensor, max_queries: int
    ) -> Attend:
        """Plans a pass's attention, from the `ForwardBatch` fields of these names. Each layer calls the result."""
        return TorchAttention(spans, slot_table, key_counts)

    def add_norm(
        self, residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float, int8: bool = False
    ) -> torch.Tensor | Quantized:
        """Adds `update` to `residual` in place, and returns the sum's RMSNorm. `residual` must be contiguous."""
        if update is not None:
            residual += update
        normed = _rms_norm(residual, weight, eps)
        return self.quantize(normed) if int8 else normed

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
        """Rotates queries and keys, writes keys and values to `cache`, and returns the queries [T, heads, head_dim].

        `packed` holds each token's query heads, then key heads, then value heads; the queries may be absent, or, with
        no `cache`, the rest. `cache` is [2, KV heads, slots, head_dim]. `cos` and `sin` are [T, r / 2], where only a
        head's first r channels turn; their dtype is the arithmetic's. `norms` [2, head_dim] are the weights of an
        RMSNorm that each query head and each key head gets first.
        """
        heads, half = packed.unflatten(1, (-1, head_dim)), cos.shape[1]
        kv_heads = 0 if cache is None else cache.shape[1]
        query_heads = heads.shape[1] - 2 * kv_heads
        x = heads[:, : query_heads + kv_heads]
        if norms is not None:
            x = _rms_norm(x, torch.cat([norms[0].expand(query_heads, -1), norms[1].expand(kv_heads, -1)]), eps)
        low, high, rest = x.to(cos.dtype).split([half, half, head_dim - 2 * half], dim=-1)
        cos, sin = cos[:, None], sin[:, None]
        rotated = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1).to(packed.dtype)
        if cache is not None:
            cache[0, :, slot_mapping] = rotated[:, query_heads:].transpose(0, 1)
            cache[1, :, slot_mapping] = heads[:, query_heads + kv_heads :].transpose(0, 1)
        return rotated[:, :query_heads]

    def swiglu(self, packed: torch.Tensor, int8: bool = False) -> torch.Tensor | Quantized:
        """silu(gate) * up, for `packed` = [gate, up]."""
        gate, up = packed.chunk(2, dim=-1)
        gated = torch.nn.functional.silu(gate).mul_(up)
        return self.quantize(gated) if int8 else gated

    # A mixture of experts.

    def router_logits(self, x: torch.Tensor, router: torch.Tensor) -> torch.Tensor:
        """fp32 [T, experts]."""
        # In fp32 torch's last bit would depend on the other rows, and int8 rounding magnifies that.
        return torch.nn.functional.linear(x.double(), router.double()).float()

    def route(
        self, logits: torch.Tensor, bias: torch.Tensor, groups: int, groups_per_token: int, per_token: int, scale: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's experts [T, per_token], best first, and their weights, from the router's fp32 `logits`.

        Experts are ranked by score plus `bias`, and only within the token's best groups. The weights ignore the bias.
        """
        scores = logits.double().sigmoid().float()  # float64 for the reason in router_logits
        # The sigmoid would hide an infinity, and the ranking a NaN in the bias. topk takes NaN first, so it spreads.
        scores = scores.where((logits + bias).isfinite(), torch.nan)
        ranks = (scores + bias).unflatten(1, (groups, -1))
        best_groups = ranks.topk(2).values.sum(2).topk(groups_per_token).indices
        dropped = torch.ones(ranks.shape[:2], dtype=torch.bool, device=ranks.device).scatter_(1, best_groups, False)
        chosen = ranks.masked_fill(dropped[..., None], -torch.inf).flatten(1).topk(per_token).indices
        weights = scores.gather(1, chosen)
        if per_token > 1:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return chosen, weights * scale

    def softmax_route(self, logits: torch.Tensor, per_token: int, normalize: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """As `route`: the likeliest experts, with their probabilities, which `normalize` makes sum to 1."""
        # A logit that is not finite makes its token's weights NaN, so that the fault reaches the model's logits.
        logits = logits.where(logits.isfinite(), torch.nan)
        chosen = logits.sort(descending=True, stable=True).indices[:, :per_token]
        weights = logits.double().softmax(1).gather(1, chosen)  # float64 for the reason in router_logits
        return chosen, (weights / weights.sum(1, keepdim=True) if normalize else weights).float()

    def mix(
        self,
        x: torch.Tensor | Quantized,
        chosen: torch.Tensor,
        weights: torch.Tensor,
        gate_up: Matrix,
        down: Matrix,
        shared: torch.Tensor,
    ) -> torch.Tensor:
        """`shared` [T, hidden] plus the weighted outputs of each token's experts. Each expert runs once."""
        order = chosen.flatten().argsort(stable=True)
        tokens = order // chosen.shape[1]
        experts, counts = (each.tolist() for each in chosen.flatten()[order].unique_consecutive(return_counts=True))

        def product(rows: torch.Tensor | Quantized, stack: Matrix) -> torch.Tensor:
            values, scales = stack
            if scales is None:
                assert isinstance(rows, torch.Tensor)
                parts = zip(experts, rows.split(counts), strict=True)
                return torch.cat([self.linear(part, values[expert], None) for expert, part in parts])
            pairs = zip(experts, map(Quantized, rows[0].split(counts), rows[1].split(counts)), strict=True)
            outputs = [self.int8_linear(part, Quantized(values[e], scales[e]), None, shared.dtype) for e, part in pairs]
            return torch.cat(outputs)

        grouped = x[tokens] if isinstance(x, torch.Tensor) else Quantized(x[0][tokens], x[1][tokens])
        outputs = product(self.swiglu(product(grouped, gate_up), down[1] is not None), down)
        by_token = outputs[order.argsort()].unflatten(0, chosen.shape)
        return (by_token * weights[..., None]).sum(1).to(shared.dtype).add_(shared)

    # On the host: a constraint's paths, which paths.py describes, and DiCo.

    def walk(self, graph: Graph, classes: np.ndarray) -> int:
        return paths.walk(graph, classes)

    def walk_counting(self, graph: Graph, counter: Counter, classes: np.ndarray) -> tuple[int, int]:
        return paths.walk_counting(graph, counter, classes)

    def best_counting_path(
        self,
        graph: Graph,
        counter: Counter,
        start: int,
        count: int,
        allowance: np.ndarray,
        weights: np.ndarray,
        width: int,
    ) -> np.ndarray | None:
        return paths.best_counting_path(graph, counter, start, count, allowance, weights, width)

    def best_path(self, graph: Graph, start: int, finishing: np.ndarray, weights: np.ndarray) -> np.ndarray | None:
        return paths.best_path(graph, start, finishing, weights)

    def draw_path(
        self, graph: Graph, start: int, finishing: np.ndarray, weights: np.ndarray, uniform: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray] | None:
        return paths.draw_path(graph, start, finishing, weights, uniform)

    def class_odds(
        self, graph: Graph, start: int, finishing: np.ndarray, weights: np.ndarray, path: np.ndarray
    ) -> np.ndarray:
        return paths.class_odds(graph, start, finishing, weights, path)

    def dico(self, parameters: Mapping[str, Any]) -> DicoMachine | None:
        """One row's state in a compiled DiCo, if there is one. The policy itself is the definition."""
        return None


def _rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    # The official models cast back before they apply the weight.
    return (wide * wide.square().mean(-1, keepdim=True).add_(eps).rsqrt_()).to(x.dtype).mul_(weight)
