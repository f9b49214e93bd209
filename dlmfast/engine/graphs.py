"""Runs the transformer as CUDA graphs, over fixed buffers that later calls use again.

Only the forward pass is captured. The host launches the scoring kernels while the device is still busy with it, so
they cost no time of their own, and one graph serves every policy and every sampling setting.
"""

from __future__ import annotations

import bisect
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from ..models.forward_batch import ForwardBatch, Segment, pack, to_host_buffer, views
from ..models.transformer import Transformer
from ..ops.interface import Backend
from .kv_pool import buffer

# The token counts that a pass is padded to. Up to 128 tokens a pass is bound by reading the weights, so padding is
# nearly free. Past the last size it is bound by arithmetic, not by launches, and runs eagerly at its exact size.
# 160 and 288 hold four and eight of Dream's cached passes, which are one token longer than their block.
GRAPH_SIZES = (32, 64, 128, 160, 192, 256, 288, 384, 512)
# The entries of the slot table that graphs read. A pass that attends to more keys is bound by reading them.
GRAPH_KEYS = 1 << 20
# Graphs are void once the KV cache has moved, so under graphs it grows in steps of this many slots.
CACHE_STEP = 2048

_capture_lock = threading.Lock()  # torch allows one capture at a time in a process
_idle: weakref.WeakKeyDictionary[Transformer, CudaGraphs] = weakref.WeakKeyDictionary()
_stream_owners: weakref.WeakValueDictionary[int, CudaGraphs] = weakref.WeakValueDictionary()


class Captured(NamedTuple):
    batch: ForwardBatch
    replay: Callable[[], None] | None  # None on a CPU, and where the capture failed: the same buffers run eagerly


class CudaGraphs:
    """Stay with their model between calls, and are lent to one engine at a time.

    They never hold the model, which could then not be freed.
    """

    def __init__(self, model: Transformer) -> None:
        self.weights = addresses(model)
        # All graphs read their batch here and write their logits here, which spares each buffers of its own.
        self.inputs = buffer((4 * GRAPH_KEYS + 128 * GRAPH_SIZES[-1],), torch.uint8, model.device)
        self.logits = buffer((GRAPH_SIZES[-1], model.arch.vocab), model.dtype, model.device)
        self.kv_cache: list[torch.Tensor] = []  # the one that the graphs read
        self.stream: torch.cuda.Stream | None = None
        self.forget()

    @staticmethod
    def borrow(model: Transformer) -> CudaGraphs | None:
        graphs = _idle.pop(model, None)
        # A graph holds addresses, so it is void once the model has been moved or cast.
        return graphs if graphs is not None and graphs.weights == addresses(model) else None

    def give_back(self, model: Transformer) -> None:
        _idle[model] = self

    @staticmethod
    def can_hold(segments: list[Segment]) -> bool:
        tokens, wanted, keys = _totals(segments)
        # A capture is checked by its logits, so a pass of nothing but chunks of prompts runs eagerly.
        return wanted > 0 and max(tokens, wanted) <= GRAPH_SIZES[-1] and keys <= GRAPH_KEYS

    def run(
        self, model: Transformer, backend: Backend, segments: list[Segment], kv_cache: list[torch.Tensor] | None
    ) -> torch.Tensor:
        """The segments' logits, valid until the next call. The caller must `forget` before `kv_cache` grows."""
        if kv_cache is not None and kv_cache is not self.kv_cache:
            if self.kv_cache:
                self.forget()
            self.kv_cache = kv_cache
        tokens, wanted, _ = _totals(segments)
        sizes = graph_sizes(tokens, wanted, len(segments))
        arrays = pack(segments, sizes)
        inputs, key = to_host_buffer(arrays, model.device), (backend.name, kv_cache is None, sizes)
        self.inputs[: len(inputs)].copy_(inputs, non_blocking=True)
        if key not in self.captured:
            tensors = views(self.inputs, [*arrays[:-1], np.empty(GRAPH_KEYS, np.int32)])
            batch = ForwardBatch._make([*tensors, sizes[:2], kv_cache])
            replay = self._capture(lambda: self._forward(model, backend, batch), self.logits[:wanted])
            self.captured[key] = Captured(batch, replay)
        captured = self.captured[key]
        if captured.replay is None:
            self._forward(model, backend, captured.batch)
        else:
            with torch.cuda.device(model.device):
                captured.replay()
        return self.logits[:wanted]

    def forget(self) -> None:
        # Destroying a graph frees the cuBLAS workspace that all graphs of its stream use (pytorch#193402). So the
        # graphs of a stream are only ever dropped together, and a rejected one is kept until then.
        self.captured: dict[Hashable, Captured] = {}
        self.rejected: list[Any] = []
        self.pool: Any = None
        self.kv_cache = []

    def _forward(self, model: Transformer, backend: Backend, batch: ForwardBatch) -> None:
        self.logits[: len(batch.logits_indices)] = model.logits(batch, backend)

    def _capture(self, forward: Callable[[], None], logits: torch.Tensor) -> Callable[[], None] | None:
        """Captures a pass, and checks one replay against an eager run. Each run writes the same keys and values."""
        if not can_capture(logits.device):
            return None
        with _capture_lock, torch.cuda.device(logits.device):
            self.stream = self.stream or self._unshared_stream()
            # The graphs share one pool. That is safe in any order, since none keeps anything there between replays.
            self.pool = self.pool or torch.cuda.graph_pool_handle()
            graph = torch.cuda.CUDAGraph()
            self.rejected.append(graph)
            try:
                replay = capture(forward, self.pool, self.stream, graph)
                expected = logits.clone()
                logits.fill_(torch.nan)
                replay()
                # Loose, because a library may pick another order of summation under capture.
                if not torch.allclose(logits, expected, rtol=0.02, atol=0.25, equal_nan=True):
                    raise CaptureError("gave other logits than an eager run")
            except CaptureError as error:
                warnings.warn(f"a step runs eagerly, because its CUDA graph {error}", RuntimeWarning, stacklevel=2)
                self.pool = None  # a failed capture may leave its pool unusable
                return None
            self.rejected.pop()
            return replay

    def _unshared_stream(self) -> torch.cuda.Stream:
        """torch hands out 32 streams in turn, and another engine's graphs may be dropped while ours live."""
        streams = (torch.cuda.Stream() for _ in range(32))
        stream = next((each for each in streams if each.cuda_stream not in _stream_owners), torch.cuda.Stream())
        _stream_owners[stream.cuda_stream] = self
        return stream


class CaptureError(Exception):
    pass


def capture(function: Callable[[], object], pool: Any, stream: torch.cuda.Stream, graph: Any = None) -> Callable:
    """Runs `function` once, captures it, and returns what replays it. The caller keeps the tensors that it reads."""
    graph = graph or torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    # This context also restores the caller's stream when a failed capture leaves torch's own context early.
    with torch.cuda.stream(stream):
        function()  # compiles the kernels and sets up cuBLAS, which a capture cannot
        stream.synchronize()
        try:
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                function()
        except torch.cuda.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise CaptureError(f"could not be captured: {error}") from error
    return graph.replay


def graph_sizes(tokens: int, logits: int, segments: int) -> tuple[int, int, int]:
    """The sizes that a pass is padded to. Few are distinct, since an unused segment or logit row costs little."""
    tokens = GRAPH_SIZES[bisect.bisect_left(GRAPH_SIZES, max(tokens, logits))]
    usual = tokens // 32  # segments, in blocks of the usual length
    segments = usual if segments <= usual else _round_up(segments, 8 * usual)
    return tokens, min(tokens, 128) if logits <= 128 else tokens, segments


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def addresses(model: Transformer) -> Hashable:
    tensors = [*model.parameters(), *model.buffers()]
    return model.device, model.dtype, *(tensor.data_ptr() for tensor in tensors if not tensor.is_mkldnn)


def _totals(segments: list[Segment]) -> tuple[int, int, int]:
    tokens, _, keys, offsets, *_ = zip(*segments, strict=True)
    return sum(map(len, tokens)), sum(map(len, offsets)), sum(keys)


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step
