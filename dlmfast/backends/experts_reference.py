"""A mixture of experts in torch: what a CPU runs, and the reference for kernels/experts.py."""

from __future__ import annotations

from types import ModuleType

import torch

from .int8_reference import Quantized

# All experts' weights [experts, outputs, inputs], and, if those are int8, their scales [experts, outputs].
Stack = tuple[torch.Tensor, torch.Tensor | None]


def router_logits(x: torch.Tensor, router: torch.Tensor) -> torch.Tensor:
    """fp32 [T, experts]. In fp32 torch's last bit would depend on the other rows, and int8 rounding magnifies that."""
    return torch.nn.functional.linear(x.double(), router.double()).float()


def route(
    logits: torch.Tensor, bias: torch.Tensor, groups: int, groups_per_token: int, per_token: int, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's experts [T, per_token], best first, and their weights, from the router's fp32 `logits` [T, experts].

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


def mix(
    x: torch.Tensor | Quantized,
    chosen: torch.Tensor,
    weights: torch.Tensor,
    gate_up: Stack,
    down: Stack,
    shared: torch.Tensor,
    ops: ModuleType,
) -> torch.Tensor:
    """`shared` [T, hidden] plus the weighted outputs of each token's experts. An expert runs once, on its tokens."""
    order = chosen.flatten().argsort(stable=True)
    tokens = order // chosen.shape[1]
    experts, counts = (each.tolist() for each in chosen.flatten()[order].unique_consecutive(return_counts=True))

    def product(rows: torch.Tensor | Quantized, stack: Stack) -> torch.Tensor:
        values, scales = stack
        if scales is None:
            assert isinstance(rows, torch.Tensor)
            parts = zip(experts, rows.split(counts), strict=True)
            return torch.cat([ops.linear(part, values[expert], None) for expert, part in parts])
        pairs = zip(experts, zip(rows[0].split(counts), rows[1].split(counts), strict=True), strict=True)
        return torch.cat([ops.int8_linear(part, (values[e], scales[e]), None, shared.dtype) for e, part in pairs])

    grouped = x[tokens] if isinstance(x, torch.Tensor) else (x[0][tokens], x[1][tokens])
    outputs = product(ops.swiglu(product(grouped, gate_up), down[1] is not None), down)
    by_token = outputs[order.argsort()].unflatten(0, chosen.shape)
    return (by_token * weights[..., None]).sum(1).to(shared.dtype).add_(shared)
