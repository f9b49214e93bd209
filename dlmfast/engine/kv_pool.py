"""The one owner of an engine's KV cache: its tensors, its free slots, and the prefixes that it knows.

A slot is one token's place in the cache. A sequence gets all its slots when it is admitted, so it never has to give
way later. The tensors grow on demand, since a program may need the device for other work; a server reserves them.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..models.forward_batch import PADDING_SLOT
from ..models.transformer import Transformer
from ..utils.memory import free_bytes, total_bytes
from .prefix_tree import NO_SLOTS, Grid, Node, PrefixTree

# Without `kv_cache_tokens`, the pool may take this share of the memory that is free. The rest is for a pass.
FREE_SHARE = 0.9
# A pool under this size is taken to fit, which spares a short decode the time of asking.
SMALL_BYTES = 1 << 24
# Without `kv_cache_tokens`, prefixes that no request uses make the pool grow to at most this share of all the
# device's memory, and this many slots.
PREFIX_SHARE, PREFIX_SLOTS = 0.1, 1 << 18

# A slot's state. A prompt enters the tree when it is admitted, so that its twins can share it at once; its slots are
# FILLED once a pass that computes them has been scheduled.
FREE, TAKEN, FILLED = 0, 1, 2


class RequestTooLarge(ValueError, torch.cuda.OutOfMemoryError):
    """A ValueError, like every refusal, that a handler for running out of memory also catches."""


@dataclass(eq=False)
class SlotTable:
    """The slots of one sequence, or of guidance's unconditional copy of it."""

    slots: np.ndarray  # int32, by position
    grid: Grid | None  # None where nothing can be shared
    node: Node  # the prefix that it holds in the tree; the slots after it are its own
    computed: int = 0  # with the exact cache, how many of the first positions have their final keys
    reused: int = 0  # how many of those another sequence computed


def slot_bytes(model: Transformer) -> int:
    arch = model.arch
    return 2 * arch.layers * arch.kv_heads * arch.head_dim * model.dtype.itemsize


class KVPool:
    def __init__(self, model: Transformer, max_tokens: int | None, size_step: int = 1) -> None:
        """The tensors' size is a multiple of `size_step`, where the limit allows."""
        self.model, self.max_tokens, self.size_step = model, max_tokens, size_step
        self.layers: list[torch.Tensor] = []  # each [2, KV heads, slots, head_dim]
        self.tree = PrefixTree()
        self.taken = 0  # the slots of running sequences and of known prefixes
        self._states = np.full(PADDING_SLOT + 1, TAKEN, np.uint8)
        self._highest = 0  # of the slots handed out for the next pass
        self._spare = NO_SLOTS

    @property
    def slot_bytes(self) -> int:
        return slot_bytes(self.model)

    @property
    def allocated(self) -> int:
        """The slots that the tensors have room for. If memory ran out as they grew, the last one is the smallest."""
        return self.layers[-1].shape[2] - 1 if len(self.layers) == self.model.arch.layers else 0

    @property
    def in_use(self) -> int:
        """The slots that running sequences hold."""
        return self.taken - self.tree.unused_slots

    @functools.cached_property
    def limit(self) -> int:
        free = FREE_SHARE * min(free_bytes(self.model.device), 2**60) if self.max_tokens is None else 0
        return self.max_tokens or self.allocated + int(free) // self.slot_bytes

    def check(self, length: int, copies: int) -> None:
        """Refuses a sequence that would not fit even alone."""
        if not self._holds(length * copies):
            # Memory may have been freed since. The limit never falls, or a waiting request might never fit.
            self.limit = max(self.__dict__.pop("limit"), self.limit)
        if self._holds(length * copies):
            return
        needed, limit = (f"{n:,} tokens ({n * self.slot_bytes / 1e6:,.1f} MB)" for n in (length * copies, self.limit))
        guided = f", twice its {length:,} because of cfg_scale" * (copies > 1)
        room = f"kv_cache_tokens allows {limit}" if self.max_tokens else f"{self.model.device} has room for {limit}"
        raise RequestTooLarge(
            f"the request needs a KV cache of {needed}{guided}, and {room}: shorten the prompt or lower gen_length"
        )

    def acquire(self, length: int, grid: Grid | None, prefixes: Sequence[np.ndarray]) -> list[SlotTable] | None:
        """A table of `length` slots for each prefix, or None if they do not fit now. `grid` lets them be shared."""
        tree = self.tree
        nodes = [tree.root if grid is None else tree.descend(tree.root, grid, prefix) for prefix in prefixes]
        if not self._holds(self.in_use + sum(length - node.stop for node in nodes)):
            for node in nodes:
                tree.release(node)
            return None
        tables = []
        for node, prefix in zip(nodes, prefixes, strict=True):
            if grid is not None:
                node = tree.descend(node, grid, prefix)  # into what the table before this one has added
            own = self._free_slots(length - node.stop)
            self._states[own], self.taken, self._spare = TAKEN, self.taken + len(own), NO_SLOTS
            slots = np.concatenate([*(each.slots for each in reversed(node.path())), own])
            tables.append(SlotTable(slots, grid, node if grid is None else tree.extend(node, grid, prefix, slots)))
        return tables

    def release(self, table: SlotTable, final: np.ndarray) -> None:
        """Frees a table's slots, but for those of the `final` tokens, which are computed, and become a known prefix."""
        tree, node, own = self.tree, table.node, np.ones(len(table.slots), bool)
        own[: node.stop] = False
        current = node.path()[-1] is tree.root
        if current and table.grid is not None and table.computed > node.stop:
            # The next turn of a chat begins with this answer.
            node = tree.descend(node, table.grid, final)
            if (self._states[node.slots] == FILLED).all():
                own[node.stop : len(final)], self._states[table.slots[node.stop : len(final)]] = False, FILLED
                node = tree.extend(node, table.grid, final, table.slots)
        self._free(table.slots[own])
        for unused in tree.release(node):
            if not unused.children:
                self._free(tree.cut(unused, unused.start + (self._filled(unused.slots) if current else 0)))

    def first_missing(self, table: SlotTable) -> int:
        """The first position whose final keys no pass has computed, or is about to."""
        if table.computed >= (shared := table.node.stop):
            return table.computed
        return table.computed + self._filled(table.slots[table.computed : shared])

    def mark(self, table: SlotTable, start: int, stop: int, filled: bool) -> None:
        """Notes that the next pass computes these positions, or that it has failed to."""
        if start < (stop := min(stop, table.node.stop)):
            slots = table.slots[start:stop]
            self._states[slots[self._states[slots] != FREE]] = FILLED if filled else TAKEN

    def spare(self, count: int) -> np.ndarray:
        """Up to `count` free slots, for keys that only the next pass reads. They stay free."""
        if len(self._spare) < count:
            room = count if self._holds(self.in_use + count) else self.limit - self.in_use
            self._spare = self._free_slots(max(room, 0))
        return self._spare[:count]

    def forget_prefixes(self) -> None:
        self._free(self.tree.forget())

    @property
    def must_grow(self) -> bool:
        return self._highest > self.allocated

    def grow(self, slots: int = 0) -> None:
        """Makes the tensors hold `slots`, and all that was handed out. By layers, so as not to hold two copies."""
        slots, self._highest, self._spare = max(slots, self._highest), 0, NO_SLOTS
        if self.allocated and slots > self.allocated:
            # In large steps, since each costs a copy and voids the CUDA graphs.
            slots = max(slots, self.allocated * 5 // 4, min(2 * self.allocated, self._prefix_room))
        slots += -(slots + 1) % self.size_step
        slots = slots if self._holds(slots) else self.limit
        arch, model = self.model.arch, self.model
        for index in range(arch.layers):
            old = self.layers[index] if index < len(self.layers) else None
            if old is None or old.shape[2] <= slots:
                new = buffer((2, arch.kv_heads, slots + 1, arch.head_dim), model.dtype, model.device)
                if old is not None:
                    new[:, :, : old.shape[2]] = old
                self.layers[index : index + 1] = [new]

    def adopt(self, layers: list[torch.Tensor]) -> None:
        """Takes over the tensors that an earlier engine has left with the model."""
        if layers and not self.layers and (self.max_tokens is None or layers[-1].shape[2] <= self.max_tokens + 1):
            self.layers = layers

    def clear(self) -> None:
        """Lets go of the tensors. No sequence may hold a slot."""
        self.forget_prefixes()
        self.layers, self._highest, self._spare = [], 0, NO_SLOTS
        self.__dict__.pop("limit", None)

    def _holds(self, slots: int) -> bool:
        if self.max_tokens is None and (slots <= self.allocated or slots * self.slot_bytes <= SMALL_BYTES):
            return True
        return slots <= self.limit

    @functools.cached_property
    def _prefix_room(self) -> int:
        share = PREFIX_SHARE * total_bytes(self.model.device) / self.slot_bytes
        return self.max_tokens or int(min(share, PREFIX_SLOTS))

    def _free_slots(self, count: int) -> np.ndarray:
        """The lowest ones, so that a table's slots tend to be neighbours, and the tensors stay small."""
        if self.tree.unused and self.taken + count > self.allocated:
            wanted = min(self.taken + count, self._prefix_room)
            room = max(self.allocated, wanted if self._holds(wanted) else self.limit)
            self._free(self.tree.evict(self.taken + count - room))
        span = PADDING_SLOT + 1 + self.taken + count
        if span > len(self._states):
            self._states = np.concatenate([self._states, np.full(span, FREE, np.uint8)])
        slots = np.flatnonzero(self._states[:span] == FREE)[:count].astype(np.int32)
        self._highest = max(self._highest, int(slots[-1]) if count else 0)
        return slots

    def _free(self, slots: np.ndarray) -> None:
        self._states[slots], self.taken = FREE, self.taken - len(slots)

    def _filled(self, slots: np.ndarray) -> int:
        """How many of the first slots are."""
        missing = self._states[slots] != FILLED
        return int(missing.argmax()) if missing.any() else len(slots)


def buffer(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    # A tensor made in a caller's inference mode could not be written by a later call outside it.
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=dtype, device=device)
