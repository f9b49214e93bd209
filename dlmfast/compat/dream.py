"""Dream's `diffusion_generate`."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..backends.base import Backend
from ..engine.api import run, submit
from ..engine.processor import resolve_mask_id
from ..engine.prompts import Prompts, read_prompts
from ..engine.sampler import Sampler, with_logits
from ..models.info import ModelInfo, describe
from ..policies.rules import Rule
from ..policies.schedules import DreamSchedule
from ..scoring.buffers import SamplerInput, SamplerOutput
from ..utils.checks import integer, one_of, real, unknown
from ._dream_hooks import Hooks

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
    "return_dict_in_generate": False,
    "output_history": False,
}
_CALL: dict[str, Any] = {
    "attention_mask": None,
    "generation_logits_hook_func": None,
    "generation_tokens_hook_func": None,
    "seed": None,
    "backend": "auto",
    "graphs": None,
}
_DEFAULT_NEW_TOKENS = 20


@dataclass
class _Output:
    sequences: torch.Tensor
    history: list[torch.Tensor] | None

    def __getitem__(self, key: str | int) -> Any:
        # Upstream returns a transformers ModelOutput, which is indexed by name or by place.
        return getattr(self, key) if isinstance(key, str) else (self.sequences, self.history)[key]


@dataclass(frozen=True)
class _DreamSampler(Sampler):
    """Scores the tempered, filtered logits, and leaves in `confidence` what `alg` ranks on."""

    alg: str = "origin"

    def decide(self, backend: Backend, job: SamplerInput, rule: Rule | None) -> SamplerOutput:
        dtype = job.logits.dtype
        if self.filters or self.temperature not in (0, 1):
            job = dataclasses.replace(with_logits(job, self._filtered(backend, job)), temperature=1.0)
        output = backend.decide(job)
        confidence, _, entropy, _ = output.values
        key = -entropy if self.alg == "entropy" else confidence
        if self.alg == "topk_margin":
            greedy = output if job.uniform is None else backend.decide(dataclasses.replace(job, uniform=None))
            key = -greedy.values[0] * torch.expm1(-greedy.values[1])  # p1 - p2
        # Dream's published accuracy is reported to depend on the ties that this rounding makes.
        confidence.copy_(key.to(dtype))
        return output

    def _filtered(self, backend: Backend, job: SamplerInput) -> torch.Tensor:
        logits = job.logits[0].to(torch.float32, copy=True)
        # The mask token counts in the filters, as upstream, but the best other token survives them whatever it does.
        mask_logit = logits[:, job.mask_id].clone()
        logits[:, job.mask_id].fill_(-math.inf)
        best, token = logits.max(-1, keepdim=True)
        logits[:, job.mask_id] = mask_logit
        if self.filters:
            self.truncate(backend, logits).scatter_(-1, token, best)
        # Shifted first, so that a tiny temperature cannot overflow. Only the mask's logit can then be positive.
        logits.sub_(best).mul_(job.inverse_temperature)
        logits[:, job.mask_id] = torch.where(mask_logit < math.inf, logits[:, job.mask_id].clamp(max=1e30), mask_logit)
        return logits


def diffusion_generate(model: Any, inputs: Any = None, generation_config: Any = None, **kwargs: Any) -> Any:
    """Dream's sampler. Returns int64 [batch, length]; with `return_dict_in_generate`, `.sequences` and `.history`.

    Keywords are upstream's, plus `seed`, `backend` and `graphs`; any other is refused. As upstream really behaves,
    and unlike its README, `temperature` defaults to 1.0 and `top_k` to 50. Masks in the prompt are filled too.
    """
    options = _options(generation_config, kwargs)
    if inputs is None:
        raise ValueError("diffusion_generate needs the prompt's ids as `inputs`")
    prompts = _repeated(read_prompts("inputs", inputs, options["attention_mask"]), options["num_return_sequences"])
    hooks = options["generation_logits_hook_func"], options["generation_tokens_hook_func"]
    hooked = any(hook is not None for hook in hooks)
    # Upstream shifts the logits of whatever model it is called on.
    info = describe(model, prompts.device, default_model_type="Dream")
    mask_id = resolve_mask_id(info, options["mask_token_id"])
    one_of("alg", options["alg"], ["origin", "maskgit_plus", "topk_margin", "entropy"])
    steps, eps = integer("steps", options["steps"], least=1), real("eps", options["eps"], most=1)
    alg_temp = real("alg_temp", options["alg_temp"] or 0, ends="[)")
    sampler = functools.partial(_DreamSampler, alg=options["alg"])
    keywords = {name: options[name] for name in ("top_p", "top_k", "seed", "backend", "graphs")}
    keywords["temperature"] = 0.0 if options["temperature"] is None else options["temperature"]
    keywords["policy"] = DreamSchedule(steps, eps, options["alg"], alg_temp, every_step=hooked)
    keywords["mask_id"] = mask_id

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
        filled_at = _fill(model, info, grid, own, keywords, sampler)
        final, when = (torch.from_numpy(array).to(info.device) for array in (grid, filled_at))
        history = [final.masked_fill(when > step, mask_id) for step in range(steps)] if keep_history else None
    sequences = torch.from_numpy(grid).to(info.device)
    return _Output(sequences, history) if options["return_dict_in_generate"] else sequences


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


def _fill(
    model: Any, info: ModelInfo, grid: np.ndarray, own: np.ndarray, keywords: dict[str, Any], sampler: Any
) -> np.ndarray:
    """Fills the grid's masks. Returns the step that filled each cell, or -1, from which the history is rebuilt."""
    rows = [line[cells] for line, cells in zip(grid, own, strict=True)]
    engine, requests = submit(model, info, rows, keywords, infill=True, sampler=sampler)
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
