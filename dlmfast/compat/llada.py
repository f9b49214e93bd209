"""LLaDA's `generate`, exported as `dlmfast.generate`."""

from __future__ import annotations

import dataclasses
import functools
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..engine.api import run, submit
from ..engine.prompts import read_prompts
from ..ops.buffers import Banned, SamplerInput, SamplerOutput
from ..ops.interface import Backend
from ..ops.rules import Rule
from ..sampling.policies.base import Policy
from ..sampling.policies.schedules import LladaSchedule
from ..sampling.sampler import Sampler
from ..utils.checks import integer, token_id
from ._shared import LLADA_EOS_ID, LLADA_EOT_ID, describe_llada, is_random, with_answers


@dataclass(frozen=True)
class _UnrankedEnds(Sampler):
    """`confidence_eos_eot_inf`: the token is chosen as usual, then scored with the `unranked` ids at -inf."""

    unranked: Banned = field(default_factory=Banned)

    def decide(
        self, backend: Backend, inputs: SamplerInput, filters: torch.Tensor | None, rule: Rule | None
    ) -> SamplerOutput:
        token_id("eos_id or eot_id", max(self.unranked.ids), inputs.logits.shape[2])
        token = backend.decide(inputs).token
        return backend.decide(dataclasses.replace(inputs, banned=self.unranked, uniform=None, given=token), rule)


def _also_with_steps_third(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Until October 2025 upstream had no `attention_mask`, and `steps` came third. A mask is never an integer."""

    @functools.wraps(function)
    def either_form(*args: Any, **kwargs: Any) -> torch.Tensor:
        if len(args) > 2 and isinstance(args[2], numbers.Integral):
            args = (*args[:2], kwargs.pop("attention_mask", None), *args[2:])
        return function(*args, **kwargs)

    return either_form


@_also_with_steps_third
def generate(
    model: Any,
    prompt: Any,
    attention_mask: Any = None,
    steps: int = 128,
    gen_length: int = 128,
    block_length: int = 128,
    temperature: float = 0.0,
    cfg_scale: float = 0.0,
    remasking: str = "low_confidence",
    mask_id: int | None = None,
    logits_eos_inf: bool = False,
    confidence_eos_eot_inf: bool = False,
    *,
    policy: str | Policy | None = None,
    cache: str | None = None,
    eos_id: int | None = None,
    eot_id: int | None = None,
    seed: int | Sequence[int] | None = None,
    backend: str = "auto",
    graphs: bool | None = None,
) -> torch.Tensor:
    """LLaDA's sampler. Returns int64 [batch, prompt length + gen_length], the prompt included.

    `policy` takes the place of the schedule that `steps` sets; it and `cache` change the tokens. The three ids
    default to the model's, and to LLaDA's where the model does not tell them.
    """
    prompts = read_prompts("prompt", prompt, attention_mask)
    given = prompts.grid("prompt")
    info = describe_llada(model, prompts)
    steps, block_length = integer("steps", steps, least=1), integer("block_length", block_length, least=1)
    schedule = LladaSchedule(steps, is_random(remasking))
    if policy is not None and schedule.random_order:
        raise ValueError("policy and remasking='random' both choose the positions; pass one of them")

    def end(name: str, *candidates: int | None) -> int:
        return token_id(name, next(each for each in candidates if each is not None), info.vocab)

    eos = (eos_id, *info.eos_ids, LLADA_EOS_ID)
    banned = [end("eos_id", *eos)] if logits_eos_inf else []
    sampler: Callable[..., Sampler] = Sampler
    if confidence_eos_eot_inf:
        unranked = {*banned, end("eot_id", eot_id, info.eot_id, LLADA_EOT_ID)}
        # Upstream clears EOS in the noisy logits, which are the scored ones only at temperature 0.
        unranked |= set() if temperature else {end("eos_id", *eos)}
        sampler = functools.partial(_UnrankedEnds, unranked=Banned(tuple(sorted(unranked))))

    options = {
        "gen_length": gen_length,
        "block_length": block_length,
        "policy": schedule if policy is None else policy,
        "mask_id": mask_id,
        "stop_at_eos": False,
        "temperature": temperature,
        "cfg_scale": cfg_scale,
        "seed": seed,
        "banned_ids": banned,
        "cache": cache,
        "backend": backend,
        "graphs": graphs,
    }
    return with_answers(given, run(*submit(model, info, prompts.rows(), options, sampler=sampler)), info.device)
