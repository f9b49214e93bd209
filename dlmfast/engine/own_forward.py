"""Forward passes of our own transformer: which tokens go in, which rows come out, and the KV caches.

Rows are padded on the right, so a token's position is its column and is the same as when its row runs alone.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch

from ..models.forward_batch import ForwardBatch, Segment, pack
from ..models.transformer import Transformer
from .forward import Plan, Query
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
        self.capacity = bucket(longest) if self.graphs else longest
        if self.cached:
            self.cache = space.cache_for(model, 1 + slots * self.capacity)

    def fixed_shapes(self, queries: Sequence[Query]) -> bool:
        return self.graphs and len(queries) * max(b - a for a, b in map(self._span, queries)) <= GRAPH_TOKENS

    def plan(self, queries: Sequence[Query], order: np.ndarray) -> Plan:
        if self.cached and not self._reuses(queries[0]):
            self._assign(queries)
        segments = []
        for query in queries:
            a, b = self._span(query)
            query.row.work.add(b - a, len(query.tokens), len(query.wanted), len(query.wanted))
            slot = 1 + self.capacity * self.slots[query.row, query.unconditional] if self.cached else None
            offsets = np.maximum(query.wanted - self.shift, 0) - a
            segments.append(Segment(query.tokens[a:b], a, len(query.tokens), offsets, slot))
        width, reads = max(len(each.tokens) for each in segments), max(len(query.wanted) for query in queries)
        sizes = None
        if self.fixed_shapes(queries):
            rows, width = row_bucket(len(queries)), bucket(width)
            reads = bucket(max(query.row.block_stop - query.row.block_start for query in queries))
            sizes = (rows * width, rows * reads, rows)
        run = functools.partial(_run, self.model, self.cache, self.backend, (width, reads))
        return Plan(run, [order, *pack(segments, sizes)], sizes and (self.backend, self.cached))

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


def _run(model: Transformer, cache: Any, backend: str, max_queries: Any, order: torch.Tensor, *inputs: Any) -> Any:
    return model.logits(ForwardBatch._make([*inputs, max_queries, cache]), backend)[order]
