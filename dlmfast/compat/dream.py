"""Dream's `diffusion_generate`, with the keywords that Dream-Coder and Fast-dLLM add to it."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..engine.api import run, submit
from ..engine.engine import Engine
from ..engine.processor import resolve_mask_id
from ..engine.prompts import Prompts, read_prompts
from ..engine.request import Request
from ..models.info import ModelInfo, describe
from ..sampling.policies.base import BasePolicy
from ..sampling.policies.schedules import DreamBlockSchedule, DreamSchedule, DreamThresholdSchedule
from ..utils.checks import integer, one_of, real, token_id, unknown
from ._dream_hooks import Hooks
from ._dream_sampler import DreamSampler, EosPenalty

__all__ = ["diffusion_generate"]

# Upstream's real defaults. Its README and generation_config.json say temperature 0 and no top-k, but it rebuilds
# its settings from the model's config, and so gets these two from transformers.
_SETTINGS: dict[str, Any] = {
    "max_new_tokens": None,
    "max_length": None,
    "steps": 512,
    "eps": 1e-3,
    "alg": "origin",
    "alg_temp": None,
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 50,
    "num_return_sequences": 1,
    "mask_token_id": None,
    "pad_token_id": None,  # the token that `eos_penalty` lowers
    "bos_token_id": None,  # upstream takes these two, and its sampler never reads them
    "eos_token_id": None,
    "eos_penalty": 0.0,
    "return_dict_in_generate": False,
    "output_history": False,
}
_CALL: dict[str, Any] = {
    "attention_mask": None,
    "generation_logits_hook_func": None,
    "generation_tokens_hook_func": None,
    "threshold": None,
    "block_length": None,
    "dual_cache": False,
    "seed": None,
    "backend": "auto",
    "graphs": None,
}
_ALGS = ("origin", "maskgit_plus", "topk_margin", "entropy", "confidence_threshold")
_DEFAULT_NEW_TOKENS = 20
# Fast-dLLM's defaults.
_DEFAULT_THRESHOLD = 0.9
_DEFAULT_BLOCK_LENGTH = 32


@dataclass
class _Output:
    sequences: torch.Tensor
    history: list[torch.Tensor] | None

    def __getitem__(self, key: str | int) -> Any:
        # Upstream returns a transformers ModelOutput, which is indexed by name or by place.
        return getattr(self, key) if isinstance(key, str) else (self.sequences, self.history)[key]


def diffusion_generate(model: Any, inputs: Any = None, generation_config: Any = None, **kwargs: Any) -> Any:
    """Dream's sampler. Returns int64 [batch, length]; with `return_dict_in_generate`, `.sequences` and `.history`.

    Keywords are upstream's, plus `seed`, `backend` and `graphs`; any other is refused. As upstream really behaves,
    and unlike its README, `temperature` defaults to 1.0 and `top_k` to 50. Masks in the prompt are filled too.
    Passing `block_length`, or `dual_cache=True`, chooses Fast-dLLM's cached sampler, which leaves the prompt alone.
    """
    options = _options(generation_config, kwargs)
    if inputs is None:
        raise ValueError("diffusion_generate needs the prompt's ids as `inputs`")
    prompts = _repeated(read_prompts("inputs", inputs, options["attention_mask"]), options["num_return_sequences"])
    # Upstream shifts the logits of whatever model it is called on.
    info = describe(model, prompts.device, default_model_type="Dream")
    mask_id = resolve_mask_id(info, options["mask_token_id"])
    hooks = options["generation_logits_hook_func"], options["generation_tokens_hook_func"]
    hooked = any(hook is not None for hook in hooks)
    cached = "block_length" in kwargs or bool(options["dual_cache"])
    schedule, sampler = _schedule_and_sampler(options, info, cached, hooked)
    keywords = {name: options[name] for name in ("top_p", "top_k", "seed", "backend", "graphs")}
    keywords["temperature"] = 0.0 if options["temperature"] is None else options["temperature"]
    keywords |= {"policy": schedule, "mask_id": mask_id}

    given = prompts.grid("inputs")
    new = _new_tokens(options, given.shape[1])
    grid = np.concatenate([given, np.full((len(given), new), mask_id)], axis=1)
    # Which cells of the grid hold each row's own tokens: its real prompt, and the answer.
    own = np.zeros(grid.shape, bool)
    for line, part in zip(own, prompts.real, strict=True):
        line[part] = line[given.shape[1] :] = True

    keep_history = options["return_dict_in_generate"] and options["output_history"]
    if hooked:
        history = Hooks(model, info, grid, own, *hooks).run(keywords, sampler, keep_history)
    else:
        if cached and new:
            keywords |= _block_keywords(kwargs.get("block_length", _DEFAULT_BLOCK_LENGTH), options["dual_cache"], new)
            own[:, : given.shape[1]] = False
            submitted = submit(model, info, prompts.rows(), keywords, sampler=sampler)
        else:
            rows = [line[cells] for line, cells in zip(grid, own, strict=True)]
            submitted = submit(model, info, rows, keywords, infill=True, sampler=sampler)
        filled_at = _fill(grid, own, *submitted)
        steps = max(int(filled_at.max(initial=-1)) + 1, 0 if cached else options["steps"])
        final, when = (torch.from_numpy(array).to(info.device) for array in (grid, filled_at))
        history = [final.masked_fill(when > step, mask_id) for step in range(steps)] if keep_history else None
    sequences = torch.from_numpy(grid).to(info.device)
    return _Output(sequences, history) if options["return_dict_in_generate"] else sequences


def _schedule_and_sampler(
    options: dict[str, Any], info: ModelInfo, cached: bool, hooked: bool
) -> tuple[BasePolicy, Callable[..., DreamSampler]]:
    alg = options["alg"]
    one_of("alg", alg, _ALGS)
    steps, eps = integer("steps", options["steps"], least=1), real("eps", options["eps"], most=1)
    alg_temp = real("alg_temp", options["alg_temp"] or 0, ends="[)")
    threshold = None
    if alg == "confidence_threshold":
        threshold = _DEFAULT_THRESHOLD if options["threshold"] is None else real("threshold", options["threshold"])
    penalty = _eos_penalty(options, info, steps, eps)
    if penalty is not None and (cached or threshold is not None):
        raise ValueError("eos_penalty follows Dream's own schedule; drop it, or Fast-dLLM's blocks and threshold")
    if cached and hooked:
        raise ValueError("Fast-dLLM's cached sampler calls no hooks; drop them, or block_length and dual_cache")

    schedule: BasePolicy
    if cached:
        # Without a threshold this sampler ranks on entropy, whatever `alg` says.
        schedule, alg = DreamBlockSchedule(steps, eps, alg_temp, threshold), "entropy" if threshold is None else alg
    elif threshold is not None:
        schedule = DreamThresholdSchedule(steps, threshold)
    else:
        schedule = DreamSchedule(steps, eps, alg, alg_temp, every_step=hooked or penalty is not None)
    return schedule, functools.partial(DreamSampler, alg=alg, eos_penalty=penalty)


def _eos_penalty(options: dict[str, Any], info: ModelInfo, steps: int, eps: float) -> EosPenalty | None:
    weight = real("eos_penalty", options["eos_penalty"] or 0, least=-math.inf, ends="()")
    if not weight:
        return None
    pad_id = info.pad_id if options["pad_token_id"] is None else options["pad_token_id"]
    if pad_id is None:
        raise ValueError("eos_penalty lowers the padding token, which the model does not tell; pass pad_token_id")
    return EosPenalty(weight, token_id("pad_token_id", pad_id, info.vocab), steps, eps)


def _block_keywords(block_length: int | None, dual_cache: bool, new_tokens: int) -> dict[str, Any]:
    return {
        "gen_length": new_tokens,
        "block_length": new_tokens if block_length is None else block_length,
        "cache": "dual" if dual_cache else "prefix",
        "stop_at_eos": False,
    }


def _options(generation_config: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    options = {**_SETTINGS, **_CALL}
    for name in kwargs:
        if name not in options:
            raise unknown("diffusion_generate keyword", name, ["inputs", *options])
    if generation_config is not None:
        stored = generation_config if isinstance(generation_config, Mapping) else vars(generation_config)
        options |= {name: stored[name] for name in _SETTINGS if name in stored}
        # A generation config always holds this `max_length`, and upstream then reads it as 20 new tokens.
        if options["max_length"] == _DEFAULT_NEW_TOKENS:
            options["max_length"] = None
    return options | kwargs


def _repeated(prompts: Prompts, copies: int) -> Prompts:
    times = range(integer("num_return_sequences", copies, least=1))
    given, real = [row for row in prompts.given for _ in times], [part for part in prompts.real for _ in times]
    return dataclasses.replace(prompts, given=given, real=real)


def _new_tokens(options: dict[str, Any], prompt_length: int) -> int:
    if options["max_new_tokens"] is not None:
        return integer("max_new_tokens", options["max_new_tokens"])
    if options["max_length"] is not None:
        return integer("max_length, which counts the prompt,", options["max_length"], prompt_length + 1) - prompt_length
    return _DEFAULT_NEW_TOKENS


def _fill(grid: np.ndarray, own: np.ndarray, engine: Engine, requests: list[Request]) -> np.ndarray:
    """Writes each request's result to its row's `own` cells. Returns the step that filled each cell, or -1."""
    step_of_commit: list[list[int]] = [[] for _ in requests]

    def note_steps() -> None:
        for request in engine.stepped:
            step_of_commit[request.id].append(request.steps - 1)

    filled_at = np.full(grid.shape, -1)
    for index, result in enumerate(run(engine, requests, note_steps)):
        grid[index, own[index]] = result.tokens[0].numpy()
        # An order of -1 reads the last entry.
        filled_at[index, own[index]] = np.array([*step_of_commit[index], -1])[result.order[0].numpy()]
    return filled_at
