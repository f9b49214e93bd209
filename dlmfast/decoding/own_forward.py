"""Forward passes of our own transformer: which tokens go in, which rows come out, and the KV caches.

Rows are padded on the right, so a token's position is its column and is the same as when its row runs alone.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch

from ..models.transformer import Transformer, Window
from .forward import Plan, Query, padded
from .graphs import GRAPH_TOKENS, Workspace, bucket, row_bucket
from .row import Row

CACHES = (None, "prefix", "dual")


class OwnForward:
    def __init__(
        self, model: Transformer, backend: str, mode: str | None, space: Workspace, slots: int, longest: int
    ) -> None:
        # Weak, because a kept workspace keeps the functions that we plan, and must not keep the model alive.
        self.model = cast(Transformer, weakref.proxy(model))
        self.backend, self.mode, self.graphs = backend, mode, space.graphs
        self.shift = int(model.arch.family == "dream")
        self.cached = mode is not None
        self.slots: dict[tuple[Row, bool], int] = {}
        self.cache = None
        if self.cached:
            # One more column, the last: a window's padding writes there, and nothing attends to it.
            self.cache = space.cache_for(model, slots, (bucket(longest) if self.graphs else longest) + 1)

    def fixed_shapes(self, queries: Sequence[Query]) -> bool:
        return self.graphs and len(queries) * max(b - a for a, b in map(self._span, queries)) <= GRAPH_TOKENS

    def plan(self, queries: Sequence[Query], order: np.ndarray) -> Plan:
        reuse, fixed = self._reuses(queries[0]), self.fixed_shapes(queries)
        slots = self._arrange(queries) if reuse else self._assign(queries) if self.cached else []
        # A pass on the cache takes its rows in slot order, so that attention reads the cache where it lies.
        lines = slots if reuse else list(range(len(queries)))
        batch = [queries[i] for i in np.argsort(lines)]
        spans = [self._span(query) for query in batch]
        for query, (a, b) in zip(batch, spans, strict=True):
            query.row.work.add(b - a, len(query.tokens), len(query.wanted), len(query.wanted))

        rows, width = len(batch), max(b - a for a, b in spans)
        keys, reads = max(len(query.tokens) for query in batch), max(len(query.wanted) for query in batch)
        if fixed:
            rows, width, keys = row_bucket(rows), bucket(width), bucket(keys)
            rows = rows if self.cache is None else min(rows, self.cache.shape[2])
        if fixed or self.model.device.type == "cuda":
            # On a GPU, attention may build a plan for each new shape, so the number of queries stays put there.
            reads = bucket(max(query.row.block_stop - query.row.block_start for query in batch))
        if not reuse:
            # Spare rows repeat the last one, so what they write to its slot is what it writes itself.
            spare = rows - len(batch)
            batch, spans, slots = batch + batch[-1:] * spare, spans + spans[-1:] * spare, slots + slots[-1:] * spare

        ids = padded([query.tokens[a:b] for query, (a, b) in zip(batch, spans, strict=True)], (rows, width), 0)
        if reuse and self.cache is not None:
            positions = padded([np.arange(a, b) for a, b in spans], (rows, width), self.cache.shape[4] - 1)
        else:
            positions = np.tile(np.arange(width), (rows, 1))
        lengths = padded([np.array([len(query.tokens) for query in batch])], (1, rows), keys)[0]
        sources = [np.maximum(query.wanted - self.shift, 0) - a for query, (a, _) in zip(batch, spans, strict=True)]
        read = padded(sources, (rows, reads), 0) + width * np.arange(rows)[:, None]
        keep = np.concatenate([line * reads + np.arange(len(q.wanted)) for line, q in zip(lines, queries, strict=True)])

        settings = (self.backend, keys, bool((lengths < keys).any()), reuse)
        inputs = [ids, positions, lengths, read, keep[order], np.array([] if reuse else slots, np.int64)]
        return Plan(functools.partial(_run, self.model, self.cache, *settings), inputs, settings if fixed else None)

    def _reuses(self, query: Query) -> bool:
        return self.cached and not query.row.opens_block

    def _span(self, query: Query) -> tuple[int, int]:
        """The tokens that this pass computes. Dream's begin one early: that row predicts the block's first token."""
        if not self._reuses(query):
            return 0, len(query.tokens)
        end = query.row.block_stop if self.mode == "dual" else len(query.tokens)
        return max(query.row.block_start - self.shift, 0), end

    def _assign(self, queries: Sequence[Query]) -> list[int]:
        """Gives each query a slot to fill. A slot's content is dead once its row has left the block."""
        self.slots = {owner: slot for owner, slot in self.slots.items() if not (owner[0].done or owner[0].opens_block)}
        free = sorted(set(range(len(self.slots) + len(queries))) - set(self.slots.values()))[: len(queries)]
        self.slots.update(zip([(query.row, query.unconditional) for query in queries], free, strict=True))
        return free

    def _arrange(self, queries: Sequence[Query]) -> list[int]:
        """Moves the queries, which are all that hold a live slot, to the first slots; the gaps then cost nothing."""
        assert self.cache is not None
        owners = [(query.row, query.unconditional) for query in queries]
        self.slots = {owner: self.slots[owner] for owner in owners}
        gaps = sorted(set(range(len(owners))) - set(self.slots.values()))
        for owner, slot in self.slots.items():
            if slot >= len(owners):
                self.slots[owner] = gaps.pop()
                self.cache[:, :, self.slots[owner]] = self.cache[:, :, slot]
        return list(self.slots.values())


def _run(
    model: Transformer,
    cache: torch.Tensor | None,
    backend: str,
    keys: int,
    has_padding: bool,
    reuse: bool,
    *inputs: torch.Tensor,
) -> torch.Tensor:
    ids, positions, lengths, read, keep, fill = inputs
    visible = torch.arange(keys, device=ids.device) < lengths[:, None] if has_padding else None
    window = Window(ids, positions, visible, read, keep, cache, fill if len(fill) else None, keys if reuse else 0)
    return model.logits(window, backend)
