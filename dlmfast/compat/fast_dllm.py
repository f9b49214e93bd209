"""Fast-dLLM's three samplers for LLaDA. Each returns `(ids, nfe)`: prompt and answer, and the model calls made."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..engine.decoder import Decoder
from ..engine.prompts import read_prompts
from ..engine.sampling import Sampling
from ..policies.schedules import LladaSchedule
from ..utils.checks import integer, real
from ._shared import LLADA_MASK_ID, is_random, with_answers

__all__ = ["generate", "generate_with_dual_cache", "generate_with_prefix_cache"]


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
        seed: int | Sequence[int] | None = None,
        backend: str = "auto",
        graphs: bool | None = None,
    ) -> tuple[torch.Tensor, int]:
        prompts = read_prompts("prompt", prompt)
        given = prompts.grid("prompt")
        decoder = Decoder(
            model,
            prompts,
            mask_id=mask_id,
            default_mask_id=LLADA_MASK_ID,
            backend=backend,
            cache=cache,
            seed=seed,
            graphs=graphs,
        )
        rows = decoder.answer_rows(gen_length, block_length)
        schedule = LladaSchedule(
            integer("steps", steps, least=1),
            rows[0].block_length,
            is_random(remasking),
            None if threshold is None else real("threshold", threshold),
            None if factor is None else real("factor", factor),
        )
        # In lockstep, as upstream, so that `nfe` is both upstream's figure and the calls really made.
        nfe = decoder.run(rows, schedule, Sampling(temperature), lockstep=True)
        return with_answers(decoder, given, rows), nfe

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
