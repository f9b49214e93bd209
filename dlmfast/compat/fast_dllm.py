"""Fast-dLLM's three samplers for LLaDA. Each returns `(ids, nfe)`: prompt and answer, and upstream's pass count."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..engine.api import run, submit
from ..engine.prompts import read_prompts
from ..engine.result import Result
from ..sampling.policies.schedules import LladaSchedule
from ..utils.checks import integer, real
from ._shared import describe_llada, is_random, with_answers

__all__ = ["generate", "generate_with_dual_cache", "generate_with_prefix_cache"]


def _upstream_passes(results: list[Result], block_length: int) -> int:
    """Upstream's `nfe`. There a batch leaves a block together, so each block takes the passes of its slowest row."""
    blocks = torch.cat([result.order for result in results]).split(block_length, dim=1)
    return sum(int((block.amax(1) - block.amin(1)).max()) + 1 for block in blocks)


def _sampler(name: str, cache: str | None, summary: str) -> Callable[..., tuple[torch.Tensor, int]]:
    def sampler(
        model: Any,
        prompt: Any,
        steps: int = 128,
        gen_length: int = 128,
        block_length: int = 128,
        temperature: float = 0.0,
        remasking: str = "low_confidence",
        mask_id: int | None = None,
        threshold: float | None = None,
        factor: float | None = None,
        *,
        attention_mask: Any = None,
        seed: int | Sequence[int] | None = None,
        backend: str = "auto",
        graphs: bool | None = None,
    ) -> tuple[torch.Tensor, int]:
        prompts = read_prompts("prompt", prompt, attention_mask)
        given = prompts.grid("prompt")
        info = describe_llada(model, prompts)
        block_length = integer("block_length", block_length, least=1)
        schedule = LladaSchedule(
            integer("steps", steps, least=1),
            is_random(remasking),
            None if threshold is None else real("threshold", threshold),
            None if factor is None else real("factor", factor),
        )
        options = {
            "gen_length": gen_length,
            "block_length": block_length,
            "policy": schedule,
            "mask_id": mask_id,
            "stop_at_eos": False,
            "temperature": temperature,
            "seed": seed,
            "cache": cache,
            "backend": backend,
            "graphs": graphs,
        }
        results = run(*submit(model, info, prompts.rows(), options))
        return with_answers(given, results, info.device), _upstream_passes(results, block_length)

    sampler.__name__ = sampler.__qualname__ = name
    sampler.__doc__ = f"{summary} Returns (int64 [batch, prompt length + gen_length], forward passes)."
    return sampler


generate = _sampler("generate", None, "Every step is a full forward pass.")
generate_with_prefix_cache = _sampler(
    "generate_with_prefix_cache", "prefix", "Within a block, the keys and values before it are frozen."
)
generate_with_dual_cache = _sampler(
    "generate_with_dual_cache", "dual", "Within a block, the keys and values on both sides of it are frozen."
)
