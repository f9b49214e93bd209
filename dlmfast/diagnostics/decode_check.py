"""Checks whole decodes of small random models on this machine against the fp32 reference on its CPU."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from ..engine.api import decode
from ..engine.engine import Engine
from ..models.synthetic import dream_config, llada2_config, llada_config, random_model
from ..models.transformer import Transformer
from ..ops.cases import Mismatch
from ..sampling.policies.base import RowState
from ..sampling.scores import Scores

BLOCK = 16
# One whole-sequence pass, then passes on the cache.
STEPS = 3
# The mean error of an entropy, in nats. These are about three times what rounding causes.
TOLERANCES = {"bfloat16": 0.045, "int8": 0.11}


def check_tokens(backend: str, device: torch.device, graphs: bool) -> None:
    """In fp32, a ragged batch must give the tokens that each prompt gives alone on the reference."""
    prompts = [[3, 1, 4, 1, 5], [9, 2, 6]]
    models = [llada_config(64, 2, 2, 96, 208), dream_config(64, 2, 4, 2, 96, 208)]
    settings = [("factor:factor=4", None), ("dico:low=0.2", "dual"), ("topk:k=3", "prefix")]
    with_experts = llada2_config(64, 2, 2, 1, 96, 208, experts=8, expert_width=24), ("topk:k=4", "exact")
    for config, (policy, cache) in [*itertools.product(models, settings), with_experts]:
        options: dict[str, Any] = {"gen_length": 6, "block_length": 4, "policy": policy, "cache": cache}
        model = random_model(config)
        expected = [decode(model, prompt, backend="torch", **options).tokens[0].tolist() for prompt in prompts]
        actual = decode(model.to(device), prompts, backend=backend, graphs=graphs, **options).tokens.tolist()
        if actual != expected:
            raise Mismatch(
                f"{config['model_type']}, {policy}, cache={cache}: {actual}, but the reference has {expected}"
            )


def check_rounded(backend: str, device: torch.device, weights: str) -> list[float]:
    """The path that users run: bfloat16 or int8, heads of 128, a ragged batch, a cache and graphs.

    Rounding may change which position a policy prefers, so the decode repeats the reference's commits, and its
    entropies are compared. Returns each model's mean error.
    """
    generator = torch.Generator().manual_seed(0)
    prompts = [torch.randint(200, (length,), generator=generator).tolist() for length in (150, 7, 300)]
    errors = []
    models = [
        (llada_config(256, 2, 2, 384, 208), "dual"),
        (dream_config(256, 2, 2, 1, 384, 208), "dual"),
        (llada2_config(256, 2, 2, 1, 384, 208, experts=32, expert_width=64), "exact"),
    ]
    for config, cache in models:
        expected = [_Recorder() for _ in prompts]
        _first_steps(Engine(_with_fixed_routing(random_model(config)), cache=cache, backend="torch"), prompts, expected)
        actual = [_Recorder(each.commits) for each in expected]
        model = _with_fixed_routing(random_model(config, "cpu", torch.bfloat16, int8=weights == "int8")).to(device)
        _first_steps(Engine(model, cache=cache, backend=backend, graphs=True), prompts, actual)
        wanted, got = (torch.cat([entropy for row in rows for entropy in row.entropies]) for rows in (expected, actual))
        errors.append(float((got - wanted).abs().mean()))
        if not errors[-1] <= TOLERANCES[weights]:
            raise Mismatch(f"{config['model_type']} in {weights}: entropies are {errors[-1]:.3f} off fp32's on average")
    return errors


def _with_fixed_routing(model: Transformer) -> Transformer:
    """Rounding could swap one of a token's experts. With a bias this steep, every token takes the last ones."""
    for layer in model.layers:
        if layer.experts is not None:
            layer.experts.router_bias.copy_(2 * torch.arange(len(layer.experts.router_bias)))
    return model


class _Recorder:
    """A policy that keeps what it saw. It commits where the token is least likely to flip, or where it is told."""

    def __init__(self, commits: list[int] | None = None) -> None:
        self.commits: list[int] = commits or []
        self.entropies: list[torch.Tensor] = []

    def select(self, scores: Scores, state: RowState) -> list[int]:
        self.entropies.append(scores.entropy[scores.masked])
        if state.steps == len(self.commits):
            self.commits.append(int(scores.margin.argmax()))
        return [self.commits[state.steps]]


def _first_steps(engine: Engine, prompts: list[list[int]], policies: list[_Recorder]) -> None:
    for prompt, policy in zip(prompts, policies, strict=True):
        engine.add(prompt, gen_length=2 * BLOCK, block_length=BLOCK, policy=policy, stop_at_eos=False)
    while engine.busy:
        for _, result in engine.step():
            raise Mismatch(f"a request ended early: {result.error}")
        for request in list(engine.stepped):
            if request.steps == STEPS:
                engine.abort(request)
