"""Dream's `diffusion_generate`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..backends.base import Backend
from ..engine.decoder import Decoder
from ..engine.prompts import Prompts, read_prompts
from ..engine.row import Row
from ..engine.sampling import Sampling, with_logits
from ..policies.rules import Rule
from ..policies.schedules import DreamSchedule, DreamSelector
from ..scoring.buffers import SamplerInput, SamplerOutput
from ..utils.checks import integer, one_of, real, unknown
from ._dream_hooks import Hooks, place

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
class _DreamSampling(Sampling):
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
    decoder = Decoder(
        model,
        prompts,
        mask_id=options["mask_token_id"],
        default_model_type="Dream",  # upstream shifts the logits of whatever model it is called on
        backend=options["backend"],
        seed=options["seed"],
        graphs=False if hooked else options["graphs"],
    )
    one_of("alg", options["alg"], ["origin", "maskgit_plus", "topk_margin", "entropy"])
    steps, eps = integer("steps", options["steps"], least=1), real("eps", options["eps"], most=1)
    alg_temp = real("alg_temp", options["alg_temp"] or 0, ends="[)")
    schedule = DreamSchedule(steps, eps, options["alg"], alg_temp, every_step=hooked)
    temperature = 0.0 if options["temperature"] is None else options["temperature"]
    sampling = _DreamSampling(temperature, options["top_p"], options["top_k"], alg=options["alg"])

    given = prompts.grid("inputs")
    new = _new_tokens(options, given.shape[1])
    grid = np.concatenate([given, np.full((len(given), new), decoder.mask_id)], axis=1)
    # Where each row's own tokens stand in the grid: its real prompt, then the answer.
    columns = [np.r_[real, given.shape[1] : grid.shape[1]] for real in prompts.real]
    rows = decoder.infill_rows([line[at] for line, at in zip(grid, columns, strict=True)], None)

    keep_history = options["return_dict_in_generate"] and options["output_history"]
    if hooked:
        history = Hooks(decoder, grid, columns, *hooks).run(rows, schedule, sampling, keep_history)
    else:
        decoder.run(rows, schedule, sampling)
        place(grid, columns, rows)
        history = _history(decoder, grid, columns, rows, steps) if keep_history else None
    sequences = torch.from_numpy(grid).to(decoder.info.device)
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


def _history(
    decoder: Decoder, grid: np.ndarray, columns: list[np.ndarray], rows: list[Row], steps: int
) -> list[torch.Tensor]:
    """The sequences after each step, rebuilt from when each position was filled."""
    filled_at = np.full(grid.shape, -1)
    for row in rows:
        assert isinstance(row.selector, DreamSelector)
        for step, picks in row.selector.commits:
            filled_at[row.index, columns[row.index][row.start + picks]] = step
    final, when = (torch.from_numpy(array).to(decoder.info.device) for array in (grid, filled_at))
    return [final.masked_fill(when > step, decoder.mask_id) for step in range(steps)]
