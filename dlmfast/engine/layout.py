"""Turns rows into the rectangular tensors that callers see."""

from __future__ import annotations

import time

import numpy as np
import torch

from .decoder import Decoder
from .result import Result, Step
from .row import Row


class Layout:
    """The answer alone, or with `whole`, each row as it was given, padding included."""

    def __init__(self, decoder: Decoder, whole: bool) -> None:
        self.decoder, self.prompts, self.whole = decoder, decoder.prompts, whole
        self.width = max(map(len, self.prompts.given))

    def result(self, rows: list[Row], started: float) -> Result:
        arrays = [grid[0] if self.whole and self.prompts.single else grid for grid in self._grids(rows)]
        arrays += [np.array([row.steps for row in rows]), np.array([row.forwards for row in rows])]
        tokens, order, confidence, steps, forwards = (torch.from_numpy(each).to(self.prompts.device) for each in arrays)
        seconds = time.perf_counter() - started
        return Result(tokens, order, confidence, steps, forwards, seconds, self.decoder.backend.name)

    def step(self, rows: list[Row]) -> Step:
        tokens, order, confidence = self._grids(rows)
        phases, zones = [], []
        for i, row in enumerate(rows):
            start, block, choice = row.latest
            waiting = np.flatnonzero(row.tokens[start : start + len(block.token)] == row.mask_id)
            start += self.prompts.real[row.index].start if self.whole else -row.start
            confidence[i, start + waiting] = block.confidence[waiting]
            phases.append(choice.phase)
            zones.append([(start + first, start + last) for first, last in choice.zones])
        committed = order == np.array([[row.forwards - 1] for row in rows])
        grids = (torch.from_numpy(tokens), torch.from_numpy(committed), torch.from_numpy(confidence))
        return Step([row.index for row in rows], *grids, [row.done for row in rows], phases, zones)

    def _grids(self, rows: list[Row]) -> list[np.ndarray]:
        """Tokens, order and confidence, each [len(rows), length]."""
        if not self.whole:
            fields = ("tokens", "order", "confidence")
            return [np.stack([getattr(row, field)[row.start :] for row in rows]) for field in fields]
        tokens = np.full((len(rows), self.width), self.decoder.info.pad_id or 0, np.int64)
        order, confidence = np.full_like(tokens, -1), np.zeros(tokens.shape, np.float32)
        for i, row in enumerate(rows):
            given, real = self.prompts.given[row.index], self.prompts.real[row.index]
            tokens[i, : len(given)] = given
            tokens[i, real], order[i, real], confidence[i, real] = row.tokens, row.order, row.confidence
        return [tokens, order, confidence]
