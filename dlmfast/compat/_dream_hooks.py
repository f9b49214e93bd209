"""Dream's two hooks. They see the caller's padded layout and every position's logits, and may rewrite anything."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..engine.engine import Engine
from ..engine.prompts import check_ids, read_seeds
from ..engine.wrapped_model import WrappedModel
from ..models.forward_batch import Segment
from ..models.info import ModelInfo, describe, unwrap
from ..models.transformer import Transformer
from ..options import DecodeParams, EngineConfig, split
from ..sampling.policies.base import BasePolicy
from ..sampling.policies.schedules import DreamThresholdSchedule
from ..sampling.sampler import new_generator

Hook = Callable[[int | None, torch.Tensor, torch.Tensor | None], torch.Tensor]


class Hooks:
    """A hook may mask any position at any time, so each step is a new request for each row, on that step's logits."""

    def __init__(
        self,
        model: Any,
        info: ModelInfo,
        grid: np.ndarray,
        own: np.ndarray,
        on_logits: Hook | None,
        on_tokens: Hook | None,
    ) -> None:
        """`own` marks the cells of `grid` that are not padding."""
        self.model = WrappedModel(unwrap(model) if isinstance(unwrap(model), Transformer) else model, info)
        self.info, self.grid, self.own = info, grid, own
        self.on_logits, self.on_tokens = on_logits, on_tokens

    @torch.no_grad()
    def run(self, keywords: dict[str, Any], sampler: Any, keep_history: bool) -> list[torch.Tensor] | None:
        """Decodes into the grid, and returns the history."""
        options, config = split(keywords, DecodeParams, EngineConfig)
        seeds = read_seeds(options.pop("seed"), len(self.grid))
        params, backend = DecodeParams(**options), EngineConfig(**config).backend
        self._check_ids("the prompt")
        self.info.check_length(int(self.own.sum(1).max()))
        draws = params.temperature or "random" in params.policy.needs
        streams = [new_generator(seed) if draws else None for seed in seeds]
        history = []
        self._call_tokens_hook(None, None)
        schedules, last_step = self._schedules(options.pop("policy"), params.mask_id)
        for step in range(last_step):
            if step >= params.policy.steps and not (self.grid[self.own] == params.mask_id).any():
                break
            logits = self._logits(step)
            # The engine is shown padding as a token that is no mask, so that it leaves it alone.
            rows = np.where(self.own, self.grid, int(params.mask_id == 0))
            masks = rows == params.mask_id
            engine = self._engine(logits, masks.any(1), backend)
            requests = [
                engine.add_infill(row, policy=schedule, sampler=sampler, random=stream, first_step=step, **options)
                for row, schedule, stream in zip(rows, schedules, streams, strict=True)
            ]
            for _, result in engine.step():
                if result.error is not None:
                    raise result.error
            self.grid[masks] = torch.cat([engine.abort(request).tokens for request in requests]).numpy()[masks]
            self._call_tokens_hook(step, logits)
            if keep_history:
                history.append(self._x())
        return history if keep_history else None

    def _schedules(self, schedule: Any, mask_id: int | None) -> tuple[list[BasePolicy], int]:
        """Each row's schedule, and the most steps that the rows can need."""
        if not isinstance(schedule, DreamThresholdSchedule):
            return [schedule] * len(self.grid), schedule.steps
        # A request of one step cannot remember how many masks its row began with.
        counts = ((self.grid == mask_id) & self.own).sum(1).tolist()
        return [dataclasses.replace(schedule, masks=count) for count in counts], schedule.steps + max(counts)

    def _engine(self, logits: torch.Tensor, running: np.ndarray, backend: str) -> Engine:
        def model(ids: torch.Tensor) -> torch.Tensor:
            return logits if running.all() else logits[torch.from_numpy(running)]

        return Engine(model, len(logits), backend=backend, info=describe(model, logits.device))

    def _logits(self, step: int) -> torch.Tensor:
        """[batch, length, V], shifted, with zeros at the padding."""
        rows = [line[cells] for line, cells in zip(self.grid, self.own, strict=True)]
        computed = self.model(
            [Segment(row, 0, len(row), range(len(row)), logit_shift=-self.info.shift) for row in rows]
        )
        logits = computed.new_zeros((*self.grid.shape, computed.shape[1]))
        logits[torch.from_numpy(self.own)] = computed
        del computed
        if self.on_logits is None:
            return logits
        return _checked("generation_logits_hook_func", self.on_logits(step, self._x(), logits), logits.shape)

    def _call_tokens_hook(self, step: int | None, logits: torch.Tensor | None) -> None:
        if self.on_tokens is not None:
            x = _checked("generation_tokens_hook_func", self.on_tokens(step, self._x(), logits), self.grid.shape)
            self.grid[:] = x.cpu().numpy()
            self._check_ids("the tokens hook's result")

    def _check_ids(self, name: str) -> None:
        for index, (line, cells) in enumerate(zip(self.grid, self.own, strict=True)):
            check_ids(name, index, line[cells], self.info.vocab)

    def _x(self) -> torch.Tensor:
        return torch.tensor(self.grid, device=self.info.device)


def _checked(hook: str, result: Any, shape: Sequence[int]) -> torch.Tensor:
    if not isinstance(result, torch.Tensor) or tuple(result.shape) != tuple(shape):
        got = list(result.shape) if isinstance(result, torch.Tensor) else repr(result)
        raise ValueError(f"{hook} must return a tensor of shape {list(shape)}, not {got}")
    return result
