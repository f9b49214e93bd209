"""The weights under a model's adapter. Merging overwrites them in memory, so they are read from its files again."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from .layouts import LazyTensor


def _no_files() -> Mapping[str, LazyTensor]:
    raise ValueError("the model was not loaded from files")


@dataclass
class Origin:
    # Lists the checkpoint's tensors, or raises a ValueError that says why it cannot.
    checkpoint: Callable[[], Mapping[str, LazyTensor]] = _no_files
    tied_head: bool = False  # the checkpoint's head is its embedding, though an adapter may have parted them
    adapted: set[str] = field(default_factory=set)  # the weights that the last adapter changed
    replaced: set[str] = field(default_factory=set)  # those for which an update brought other base weights
