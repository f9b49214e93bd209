"""A constraint's one read of the logits: for each class of tokens, its best logit and token, and the others' sum."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from .buffers import Banned, SamplerInput, SamplerOutput


class ClassTables(NamedTuple):
    token_class: torch.Tensor
    members: torch.Tensor
    first_member: torch.Tensor


class TokenClasses:
    """Disjoint classes of token ids. Class c is `members[first_member[c] : first_member[c + 1]]`, ascending."""

    def __init__(self, token_class: np.ndarray) -> None:
        """`token_class` is int32, with -1 for a token in no class. It may be shorter than the vocabulary."""
        self.token_class = token_class
        order = np.argsort(token_class, kind="stable").astype(np.int32)
        self.members = order[token_class[order] >= 0]
        sizes = np.bincount(token_class[self.members], minlength=1)
        self.count, self.largest_size = len(sizes), int(sizes.max())
        self.first_member = np.append(0, np.cumsum(sizes)).astype(np.int32)
        # A class that holds most tokens, such as the inside of a JSON string, is read in place, skipping the others.
        self.dominant = int(sizes.argmax()) if 2 * self.largest_size > len(token_class) else -1
        self.skipped = np.flatnonzero((token_class != self.dominant) & (self.dominant >= 0)).astype(np.int32)
        self.nbytes = self.members.nbytes + self.skipped.nbytes
        self._tables: dict[torch.device, ClassTables] = {}

    @functools.cached_property
    def outside_dominant(self) -> Banned:
        return Banned(tuple(self.skipped.tolist()))

    @property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, int, int, np.ndarray]:
        """As the C++ takes them."""
        return self.members, self.first_member, self.dominant, len(self.token_class), self.skipped

    def on(self, device: torch.device) -> ClassTables:
        if device not in self._tables:
            arrays = (self.token_class, self.members, self.first_member)
            self._tables[device] = ClassTables(*(torch.from_numpy(array).to(device) for array in arrays))
        return self._tables[device]


class ClassScores(NamedTuple):
    """The result of `Backend.score_classes` on the host. Each field is [rows, classes]."""

    best: np.ndarray  # the class's highest logit; -inf if it is empty
    rest: np.ndarray  # log of the sum of exp(scale * (logit - best)) over its other tokens
    token: np.ndarray  # the lowest id with that logit; -1 where `best` is -inf

    @classmethod
    def read(cls, packed: torch.Tensor) -> ClassScores:
        """From fp32 [3, rows, classes], whose last plane holds the bits of int32 ids, so that one copy brings all."""
        best, rest, token = packed.cpu().numpy()
        return cls(best.astype(np.float64), rest, token.view(np.int32))

    def log_sums(self, scale: float = 1.0) -> np.ndarray:
        """Log of each class's sum of exp(scale * logit)."""
        return self.best * scale + np.log1p(np.exp(self.rest))


def score_classes(logits: torch.Tensor, rows: torch.Tensor, classes: TokenClasses, scale: float) -> torch.Tensor:
    """The definition of `Backend.score_classes`, in float64."""
    tables = classes.on(logits.device)
    members = tables.members.long()
    packed = torch.empty((3, len(rows), classes.count), dtype=torch.float32, device=logits.device)
    size = max(1, (1 << 20) // max(len(members), 1))  # rows at a time, so that the temporaries stay small
    for start in range(0, len(rows), size):
        values = logits[rows[start : start + size, None], members].double()
        index = tables.token_class[members].long().expand_as(values)

        def per_class(terms: torch.Tensor, how: str, empty: float, index: torch.Tensor = index) -> torch.Tensor:
            return terms.new_full((len(terms), classes.count), empty).scatter_reduce_(1, index, terms, how)

        best = per_class(values, "amax", -math.inf)
        token = per_class(torch.where(values == best.gather(1, index), members, 2**31 - 1), "amin", 2**31 - 1)
        others = torch.where(members == token.gather(1, index), -math.inf, values)
        # Measured from their own largest, the others cannot underflow.
        peak = per_class(others, "amax", -math.inf).clamp(min=-1e300)
        mass = per_class(((others - peak.gather(1, index)) * scale).exp(), "sum", 0)
        rest = torch.where(mass > 0, (peak - best) * scale + mass.log(), -math.inf)
        token = token.masked_fill(best == -math.inf, -1).int().view(torch.float32)
        packed[:, start : start + size] = torch.stack([best.float(), rest.float(), token])
    return packed


def draw_in_classes(
    decide: Callable[[SamplerInput], SamplerOutput],
    logits: torch.Tensor,
    rows: torch.Tensor,
    classes: TokenClasses,
    chosen: np.ndarray,
    scale: float,
    uniform: np.ndarray,
) -> torch.Tensor:
    """The definition of `Backend.draw_in_classes`, through the back end's own sampler."""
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
        token[at] = decide(inputs).token[0]

    if len(others := np.flatnonzero(chosen != classes.dominant)):
        at, members = torch.from_numpy(others).to(device), classes.on(device).members
        spans = [slice(*classes.first_member[which : which + 2]) for which in chosen[others]]
        gathered = logits.new_full((len(spans), max(span.stop - span.start for span in spans)), -math.inf)
        for line, row, span in zip(gathered, rows[at].tolist(), spans, strict=True):
            torch.index_select(logits[row], 0, members[span], out=line[: span.stop - span.start])
        index = decide(SamplerInput(gathered[None], scale=scale, uniform=numbers[at][None])).token
        token[at] = members[index[0] + index.new_tensor([span.start for span in spans])].long()
    return token
