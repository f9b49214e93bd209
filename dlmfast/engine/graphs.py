"""Runs a step's device work: eagerly, or as a CUDA graph over fixed buffers that later calls use again."""

from __future__ import annotations

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..models.transformer import Transformer
from ..scoring.buffers import SamplerOutput

# A pass over more tokens is bound by arithmetic, not by launches. It runs eagerly at its exact size, which also
# spares it the padding and the attention mask that a bucket would bring.
GRAPH_TOKENS = 512
# A workspace that collects more than this starts afresh.
MAX_GRAPHS = 64

StepFunction = Callable[..., SamplerOutput]

_capture_lock = threading.Lock()  # torch allows one capture at a time in a process
_idle: weakref.WeakKeyDictionary[Transformer, Workspace] = weakref.WeakKeyDictionary()


def bucket(length: int) -> int:
    """Rounds up to a multiple of 8, and past 64 to one of four sizes per doubling, so by at most a quarter."""
    step = max(8, 1 << max(length - 1, 8).bit_length() - 3)
    return -(-length // step) * step


def row_bucket(rows: int) -> int:
    return 1 << (rows - 1).bit_length()


class Workspace:
    """The device memory of one call: the KV cache, and the graphs that point into it."""

    def __init__(self, device: torch.device, graphs: bool) -> None:
        self.device, self.graphs = device, graphs
        self.cache: torch.Tensor | None = None
        self.weights: Hashable = None
        self._forget_graphs()

    def cache_for(self, model: Transformer, slots: int) -> torch.Tensor:
        if self.cache is None or self.cache.shape[3] < slots:
            self._forget_graphs()
            self.cache = None  # freed first
            shape = (model.arch.layers, 2, model.arch.kv_heads, slots, model.arch.head_dim)
            self.cache = torch.empty(shape, dtype=model.dtype, device=self.device)
        return self.cache

    def launch(self, function: StepFunction, inputs: Sequence[np.ndarray], key: Hashable) -> SamplerOutput:
        """Calls `function` on the int64 `inputs`, which reach the device in one copy that the host does not wait for.

        With a key, the function of the first such call is captured and replayed. Read the output before the next call.
        """
        packed = _pack(inputs, self.device)
        shapes = tuple(array.shape for array in inputs)
        if key is None:
            return function(*_unpack(packed.to(self.device, non_blocking=True), shapes))
        if (key, shapes) not in self.captured:
            if len(self.captured) >= MAX_GRAPHS:
                self._forget_graphs()
            buffer = packed.to(self.device, copy=True, non_blocking=True)
            self.captured[key, shapes] = buffer, self._capture(function, _unpack(buffer, shapes))
        buffer, replay = self.captured[key, shapes]
        buffer.copy_(packed, non_blocking=True)
        return replay()

    def _forget_graphs(self) -> None:
        self.captured: dict[Hashable, tuple[torch.Tensor, Callable[[], SamplerOutput]]] = {}
        self.pool: Any = None

    def _capture(self, function: StepFunction, inputs: list[torch.Tensor]) -> Callable[[], SamplerOutput]:
        def uncaptured() -> SamplerOutput:
            return function(*inputs)

        if self.device.type != "cuda":
            return uncaptured  # the same function on the same buffers: how the tests check this path
        with _capture_lock, torch.cuda.device(self.device):
            # The graphs share one pool. That is safe in any order, since each result is read before the next replay.
            self.pool = self.pool or (torch.cuda.graph_pool_handle(), torch.cuda.Stream())
            try:
                return capture(uncaptured, *self.pool)
            except CaptureError as error:
                warnings.warn(f"a step runs eagerly, because its CUDA graph {error}", RuntimeWarning, stacklevel=2)
                self.pool = None  # torch frees a pool with its last graph, and the handle is then void
                return uncaptured


class CaptureError(Exception):
    pass


def capture(function: Callable[[], SamplerOutput], pool: Any, stream: torch.cuda.Stream) -> Replay:
    """Captures a step, and checks one replay against an eager run. A step run twice writes the same cache twice."""
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    # This context also restores the caller's stream when a failed capture leaves torch's own context early.
    with torch.cuda.stream(stream):
        _, expected, _ = function().read()  # also compiles the kernels and sets up cuBLAS, which a capture cannot
        try:
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                output = function()
        except torch.cuda.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise CaptureError(f"could not be captured: {error}") from error
    replay = Replay(graph, output, function)
    # Entropy, because unlike the token it does not jump when a library picks another order of summation.
    if not np.allclose(replay().read()[1][2], expected[2], atol=0.05, equal_nan=True):
        raise CaptureError("gave other scores than an eager run")
    return replay


@dataclass(frozen=True)
class Replay:
    graph: torch.cuda.CUDAGraph
    output: SamplerOutput
    function: Callable[[], SamplerOutput]  # kept, because the graph reads tensors that only this holds

    def __call__(self) -> SamplerOutput:
        with torch.cuda.device(self.output.buffer.device):
            self.graph.replay()
        return self.output


@contextlib.contextmanager
def workspace(model: Any, device: torch.device, graphs: bool) -> Iterator[Workspace]:
    """Lends the model's kept workspace, or a new one if another call holds it. After an error it is not kept."""
    if not graphs:
        yield Workspace(device, graphs=False)
        return
    # A graph holds addresses, so it is void once the model has been moved or cast.
    weights = (device, model.dtype, *(weight.data_ptr() for weight in model.parameters() if not weight.is_mkldnn))
    space = _idle.pop(model, None)
    if space is None or space.weights != weights:
        space = Workspace(device, graphs=True)
        space.weights = weights
    # Buffers made in a caller's inference mode could not be written by a later call outside it.
    with torch.inference_mode(False), torch.no_grad():
        yield space
    _idle[model] = space


def _pack(arrays: Sequence[np.ndarray], device: torch.device) -> torch.Tensor:
    # Each array starts on 16 bytes, or Triton would compile its kernels anew for each alignment.
    sizes = [array.size + array.size % 2 for array in arrays]
    packed = torch.empty(sum(sizes), dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    flat, offset = packed.numpy(), 0
    for array, size in zip(arrays, sizes, strict=True):
        flat[offset : offset + array.size] = array.ravel()
        offset += size
    return packed


def _unpack(packed: torch.Tensor, shapes: Sequence[tuple[int, ...]]) -> list[torch.Tensor]:
    views, offset = [], 0
    for shape in shapes:
        size = torch.Size(shape).numel()
        views.append(packed[offset : offset + size].view(shape))
        offset += size + size % 2
    return views
