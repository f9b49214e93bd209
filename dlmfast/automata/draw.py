"""Draws each position's token from the class that its path chose, with the back end's own sampler."""

from __future__ import annotations

import math

import numpy as np
import torch

from ..ops.buffers import SamplerInput
from ..ops.interface import Backend
from ..ops.token_classes import TokenClasses


def draw_in_classes(
    backend: Backend,
    logits: torch.Tensor,
    rows: torch.Tensor,
    classes: TokenClasses,
    chosen: np.ndarray,
    scale: float,
    uniform: np.ndarray,
) -> torch.Tensor:
    """For each of the `rows` of logits [M, V], a token of its `chosen` class, by its `uniform` number."""
    device = logits.device
    numbers = torch.from_numpy(uniform).to(device)
    token = torch.empty(len(rows), dtype=torch.int64, device=device)

    if len(dominant := np.flatnonzero(chosen == classes.dominant)):
        # To copy out a class that holds most tokens would cost ten times the draw, so the others are banned instead.
        at = torch.from_numpy(dominant).to(device)
        inputs = SamplerInput(
            logits[None, :, : len(classes.token_class)],
            source=rows[at][None],
            banned=classes.outside_dominant,
            scale=scale,
            uniform=numbers[at][None],
        )
        token[at] = backend.decide(inputs).token[0]

    if len(others := np.flatnonzero(chosen != classes.dominant)):
        at, members = torch.from_numpy(others).to(device), classes.on(device).members
        spans = [slice(*classes.first_member[which : which + 2]) for which in chosen[others]]
        gathered = logits.new_full((len(spans), max(span.stop - span.start for span in spans)), -math.inf)
        for line, row, span in zip(gathered, rows[at].tolist(), spans, strict=True):
            torch.index_select(logits[row], 0, members[span], out=line[: span.stop - span.start])
        index = backend.decide(SamplerInput(gathered[None], scale=scale, uniform=numbers[at][None])).token
        token[at] = members[index[0] + index.new_tensor([span.start for span in spans])].long()
    return token
