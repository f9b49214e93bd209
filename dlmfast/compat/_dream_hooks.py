"""Dream's two hooks. They see the caller's padded layout and every position's logits, and may rewrite anything."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..engine.decoder import Decoder
from ..engine.forward import Forward, Plan, Query
from ..engine.prompts import check_ids
from ..engine.row import Row
from ..engine.sampling import Sampling
from ..policies.schedules import DreamSchedule

Hook = Callable[[int | None, torch.Tensor, torch.Tensor | None], torch.Tensor]


def place(grid: np.ndarray, columns: list[np.ndarray], rows: list[Row]) -> None:
    for row in rows:
        grid[row.index, columns[row.index]] = row.tokens


class _HookedRow(Row):
    """One block that spans the whole row and lasts all steps, since a hook may mask any position at any time."""

    def __init__(self, row: Row, steps: int) -> None:
        self.last_step = steps
        super().__init__(row.index, row.tokens, (0, len(row.tokens)), len(row.tokens), row.mask_id)

    def _move_on(self) -> None:
        self.block_stop, self.done = self.stop, self.steps == self.last_step


class Hooks:
    """A `Forward` round another that calls the logits hook, and an `on_step` that calls the tokens hook."""

    cached = False

    def __init__(
        self,
        decoder: Decoder,
        grid: np.ndarray,
        columns: list[np.ndarray],
        on_logits: Hook | None,
        on_tokens: Hook | None,
    ) -> None:
        self.decoder, self.grid, self.columns = decoder, grid, columns
        self.on_logits, self.on_tokens = on_logits, on_tokens
        self.step: int | None = None
        self.logits: torch.Tensor | None = None

    def run(
        self, rows: list[Row], schedule: DreamSchedule, sampling: Sampling, keep_history: bool
    ) -> list[torch.Tensor] | None:
        """Decodes into the grid, and returns the history."""
        self.rows: list[Row] = [_HookedRow(row, schedule.steps) for row in rows]
        history = []

        def wrap(inner: Forward) -> Forward:
            self.inner = inner
            return self

        def after_step(_: list[Row]) -> None:
            self._call_tokens_hook()
            if keep_history:
                history.append(self._x())

        self._call_tokens_hook()
        self.decoder.run(self.rows, schedule, sampling, on_step=after_step, wrap=wrap)
        return history if keep_history else None

    def fixed_shapes(self, queries: Sequence[Query]) -> bool:
        return False

    def plan(self, queries: Sequence[Query], order: np.ndarray) -> Plan:
        self.step = queries[0].row.steps
        whole = [dataclasses.replace(query, wanted=np.arange(len(query.tokens))) for query in queries]
        inner = self.inner.plan(whole, np.arange(sum(len(query.tokens) for query in whole)))
        run = functools.partial(self._hooked_logits, inner.run, self._cells(whole), self._cells(queries)[order])
        return Plan(run, inner.inputs)

    def _cells(self, queries: Sequence[Query]) -> torch.Tensor:
        """The wanted positions, as indices into the flattened grid."""
        width = self.grid.shape[1]
        return torch.from_numpy(
            np.concatenate([q.row.index * width + self.columns[q.row.index][q.wanted] for q in queries])
        )

    def _hooked_logits(
        self, run: Callable[..., torch.Tensor], real: torch.Tensor, wanted: torch.Tensor, *inputs: torch.Tensor
    ) -> torch.Tensor:
        computed = run(*inputs)
        logits = computed.new_zeros((*self.grid.shape, computed.shape[1]))
        logits.flatten(0, 1)[real] = computed
        del computed
        if self.on_logits is not None:
            logits = _checked("generation_logits_hook_func", self.on_logits(self.step, self._x(), logits), logits.shape)
        self.logits = logits
        return logits.flatten(0, 1)[wanted]

    def _call_tokens_hook(self) -> None:
        place(self.grid, self.columns, self.rows)
        if self.on_tokens is not None:
            x = _checked(
                "generation_tokens_hook_func", self.on_tokens(self.step, self._x(), self.logits), self.grid.shape
            )
            self.grid[:] = x.cpu().numpy()
            for row in self.rows:
                row.tokens[:] = self.grid[row.index, self.columns[row.index]]
            check_ids("the tokens hook's result", [row.tokens for row in self.rows], self.decoder.info.vocab)
        self.logits = None

    def _x(self) -> torch.Tensor:
        return torch.tensor(self.grid, device=self.decoder.info.device)


def _checked(hook: str, result: Any, shape: Sequence[int]) -> torch.Tensor:
    if not isinstance(result, torch.Tensor) or tuple(result.shape) != tuple(shape):
        got = list(result.shape) if isinstance(result, torch.Tensor) else repr(result)
        raise ValueError(f"{hook} must return a tensor of shape {list(shape)}, not {got}")
    return result
