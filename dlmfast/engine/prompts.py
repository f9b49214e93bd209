"""Reads the caller's ids and seeds, in any accepted form, into one of each for every row."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..utils.checks import integer


@dataclass(frozen=True)
class Prompts:
    given: list[np.ndarray]  # int64 copies, padding included
    real: list[slice]  # the part of each that is not padding
    single: bool  # given without a batch axis
    device: torch.device

    def __len__(self) -> int:
        return len(self.given)

    def rows(self) -> list[np.ndarray]:
        return [row[real] for row, real in zip(self.given, self.real, strict=True)]

    def grid(self, name: str) -> np.ndarray:
        """`given` as one array, for the functions that return the prompt with the answer."""
        if len({len(row) for row in self.given}) > 1:
            raise ValueError(f"the rows of {name} must be of one length; pad them and pass attention_mask")
        return np.stack(self.given)


def read_prompts(name: str, ids: Any, attention_mask: Any = None) -> Prompts:
    given, single = _as_rows(name, ids)
    for row in given:
        if row.size and row.dtype.kind not in "iu":
            raise ValueError(f"{name} must hold integer token ids, not {row.dtype}")
    real = [slice(0, len(row)) for row in given]
    if attention_mask is not None:
        masks, _ = _as_rows("attention_mask", attention_mask)
        if [len(mask) for mask in masks] != [len(row) for row in given]:
            raise ValueError(f"attention_mask must have the shape of {name}")
        real = [_real_part(mask, index) for index, mask in enumerate(masks)]
    first = ids[0] if isinstance(ids, list | tuple) and ids else ids
    device = first.device if isinstance(first, torch.Tensor) else torch.device("cpu")
    return Prompts([row.astype(np.int64) for row in given], real, single, device)


def check_ids(name: str, index: int | None, row: np.ndarray, vocab: int | None) -> None:
    outside = row[(row < 0) | (row >= (np.inf if vocab is None else vocab))]
    if len(outside):
        size = "" if vocab is None else f" of {vocab} tokens"
        name = name if index is None else f"row {index} of {name}"
        raise ValueError(f"{name} holds the id {outside[0]}, outside the vocabulary{size}")


def read_seeds(seed: Any, rows: int) -> list[Any]:
    """One seed for each row, from a list of them, or from the first row's."""
    if seed is None:
        return [None] * rows
    seed = seed.tolist() if isinstance(seed, torch.Tensor | np.ndarray) else seed
    if not isinstance(seed, list | tuple | range):
        first = integer("seed", seed, most=None)
        return list(range(first, first + rows))
    if len(seed) != rows:
        raise ValueError(f"seed must be one integer, or one for each of the {rows} rows, not {len(seed)}")
    return [integer("seed", each, most=None) for each in seed]


def _as_rows(name: str, value: Any) -> tuple[list[np.ndarray], bool]:
    if isinstance(value, list | tuple) and value and _array(name, value[0]).ndim:
        rows, single = [_array(name, row) for row in value], False
    else:
        array = _array(name, value)
        rows, single = (list(array), False) if array.ndim == 2 else ([array], True)
    if not rows:
        raise ValueError(f"{name} is an empty batch: it has no rows")
    if any(row.ndim != 1 for row in rows):
        raise ValueError(f"{name} must be ids of shape [length] or [batch, length], or a list of lists")
    return rows, single


def _array(name: str, value: Any) -> np.ndarray:
    if isinstance(value, str | bytes):
        raise ValueError(f"{name} must be token ids, not text; tokenize it first")
    if hasattr(value, "keys"):
        raise ValueError(f"{name} must be token ids, not a mapping; pass the tokenizer's ['input_ids']")
    if isinstance(value, torch.Tensor):
        return (value.float() if value.is_floating_point() else value).detach().cpu().numpy()
    try:
        return np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} must be a list of ids, or a list of such lists") from None


def _real_part(mask: np.ndarray, index: int) -> slice:
    if not np.isin(mask, (0, 1)).all():
        raise ValueError(f"row {index} of attention_mask holds values other than 0 and 1")
    ones = np.flatnonzero(mask)
    if not len(ones):
        return slice(len(mask), len(mask))
    if len(ones) != ones[-1] - ones[0] + 1:
        raise ValueError(f"row {index} of attention_mask has padding between its tokens; pad on the left or right side")
    return slice(int(ones[0]), int(ones[-1]) + 1)
