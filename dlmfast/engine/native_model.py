"""Forward passes of our own transformer, on a packed `ForwardBatch`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from ..models.forward_batch import Segment
from ..models.transformer import Transformer
from .graphs import CudaGraphRunner, EagerRunner
from .kv_cache import KVCache
from .sequence import Sequence


class Query(NamedTuple):
    """One row of tokens in a forward pass: a sequence's own, a draft's, or guidance's unconditional copy of either."""

    sequence: Sequence
    tokens: np.ndarray
    wanted: np.ndarray  # the positions whose tokens are to be predicted, ascending
    draft: bool
    unconditional: bool


class NativeModel:
    def __init__(self, model: Transformer, backend: str, cache: KVCache, graphs: bool) -> None:
        self.model, self.backend, self.cache, self.graphs = model, backend, cache, graphs
        self.runner: EagerRunner | None = None

    def __call__(self, queries: list[Query]) -> torch.Tensor:
        """[M, V]: the predictions for each query's wanted positions, end to end. Valid until the next call."""
        segments = [self._segment(query) for query in queries]
        slots = self.cache.first_unused_slot()
        for index, query in enumerate(queries):
            if query.draft and self.cache.stores:
                # A draft's own keys are needed in this pass alone, so they go after all that is in use.
                own = segments[index]
                assert own.slots is not None
                own.slots[own.start : own.start + len(own.tokens)] = slots + np.arange(len(own.tokens))
                slots += len(segments[index].tokens)
        if self.runner is None:
            self.runner = CudaGraphRunner.borrow(self.model) if self.graphs else EagerRunner()
        return self.runner.run(self.model, self.backend, segments, slots)

    def release(self) -> None:
        """Gives up the device's memory, once no sequence has anything in the cache."""
        if isinstance(self.runner, CudaGraphRunner):
            self.runner.give_back(self.model)
        self.runner = None

    def _segment(self, query: Query) -> Segment:
        sequence = query.sequence
        grid, keys, wanted = sequence.grid, sequence.block.visible, len(query.wanted)
        start, stop = self.cache.span(sequence)
        pairs = None
        if grid.decoding.block_causal and start < sequence.block.start:
            pairs = int(np.sum(grid.decoding.key_counts(np.arange(start, stop), keys, grid.block_length, grid.start)))
        sequence.work.add(stop - start, keys, wanted, wanted, pairs)
        slots = None
        if self.cache.stores:
            slots = self.cache.first_slot(sequence) + query.unconditional * grid.length + np.arange(keys)
        offsets = np.maximum(query.wanted - (start + grid.decoding.shift), 0).tolist()
        blocks = grid.block_length * grid.decoding.block_causal, grid.decoding.grid_origin(grid.start)
        return Segment(query.tokens[start:stop], start, keys, offsets, slots, *blocks)
