"""One forward pass and its scoring: `launch` starts them, and `collect` waits for the device."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from ..models.forward_batch import Segment, forward_batch, pack, to_device
from ..models.info import ModelInfo, unwrap
from ..models.official import SharedWeights
from ..models.transformer import Transformer
from ..ops import backends
from ..ops.buffers import SamplerInput, SamplerOutput, readable
from ..options import EngineConfig
from ..sampling.sampler import guide
from ..utils.allocator import keep_freed_memory
from ..utils.checks import token_id
from ..utils.memory import total_bytes
from .batch import Batch, Group, GroupScores, Scored
from .graphs import CACHE_STEP, CudaGraphs, addresses
from .kv_pool import KVPool
from .wrapped_model import WrappedModel

# An idle engine keeps a KV cache of up to this share of the device's memory, for its prefixes or its graphs.
KEPT_SHARE = 0.25


class Pending(NamedTuple):
    """A pass that the device may still be working on."""

    batch: Batch
    logits: list[torch.Tensor]  # for each group
    outputs: list[SamplerOutput]

    def collect(self) -> list[Scored]:
        """The scores of each row. All groups' reach the host in one copy."""
        outputs = self.outputs
        if len(outputs) > 1:
            parts = torch.cat([each.buffer for each in outputs]).cpu().split([len(each.buffer) for each in outputs])
            # Cloned, because a part may not start on the 8 bytes that its tokens need.
            outputs = [SamplerOutput(each.shape, part.clone()) for each, part in zip(outputs, parts, strict=True)]
        each_group = zip(self.batch.groups, self.logits, outputs, strict=True)
        scores = [GroupScores(group, logits, *output.read()) for group, logits, output in each_group]
        return [(scores[group], index) for group, index in self.batch.places]


class Runner:
    def __init__(self, model: Any, info: ModelInfo, config: EngineConfig, cached: bool) -> None:
        # Logits from a device that has no kernels, such as Apple's, are scored on the CPU.
        self.device = info.device if info.device.type == "cuda" else torch.device("cpu")
        self.backend = backends.resolve(config.backend, self.device)
        inner = unwrap(model)
        self._owns_weights = native = isinstance(inner, Transformer)
        capturable = native and self.backend.name == "triton" and self.device.type == "cuda"
        if config.graphs and not (capturable or (native and info.device.type == "cpu")):
            raise ValueError("graphs=True needs a diffusion model from load or convert, and the triton back end")
        self._uses_graphs = capturable if config.graphs is None else config.graphs
        self._graphs: CudaGraphs | None = None
        self.model: Transformer | WrappedModel
        self.pool: KVPool | None = None
        if native or cached or info.decoding.block_causal:
            self.model = inner if native else _share_weights(inner)
            if cached:
                self.pool = KVPool(self.model, config.kv_cache_tokens, CACHE_STEP if self._uses_graphs else 1)
        else:
            self.model = WrappedModel(model, info)
        self._reserved = False  # whether the KV cache stays, whatever its size
        self._resting: tuple[Hashable, Hashable] | None = None  # the weights that the known prefixes belong to
        if info.device.type == "cpu":
            keep_freed_memory()

    def launch(self, batch: Batch) -> Pending:
        pending, first = Pending(batch, [], []), 0
        if not batch.groups:
            if batch.segments:
                self._forward(batch.segments)
            return pending
        logits = readable(self._forward(batch.segments)).to(self.device)
        tensors = iter(to_device([array for group in batch.groups for array in group.arrays.values()], self.device))
        for group in batch.groups:
            count = group.bounds[-1] * (2 if group.sampler.cfg_scale else 1)
            own = logits if count == len(logits) else logits[first : first + count]
            own, output = self._score(group, own, {name: next(tensors) for name in group.arrays})
            pending.logits.append(own)
            pending.outputs.append(output)
            first += count
        return pending

    def reserve(self) -> None:
        self._reserved = True
        if self.pool is not None and self.pool.allocated < self.pool.limit:
            if self._graphs is not None:
                self._graphs.forget()
            self.pool.grow(self.pool.limit)

    def wake(self) -> None:
        """Takes up what an idle engine has kept, as far as it is still good for the model's weights."""
        if not isinstance(self.model, Transformer):
            return
        if self.pool is not None and self._resting is not None:
            (places, versions), self._resting = self._resting, None
            if places != addresses(self.model):
                self._graphs = None
                self.pool.clear()
            elif versions != _versions(self.model):
                self.pool.forget_prefixes()
        if self._uses_graphs and self._graphs is None:
            self._graphs = CudaGraphs.borrow(self.model)
            if self._graphs is not None and self.pool is not None:
                self.pool.adopt(self._graphs.kv_cache)

    def rest(self) -> None:
        """Called when no request is left. Gives up the device's memory, unless it holds prefixes worth keeping."""
        pool = self.pool
        if pool is not None and not self._owns_weights:
            pool.forget_prefixes()  # its owner may train the object, or switch its adapters, with no sign of it
        if pool is not None and (self._reserved or (pool.taken and (pool.max_tokens or _is_small(pool.layers)))):
            self._resting = self._resting or (addresses(pool.model), _versions(pool.model))
        else:
            self.release()

    def release(self) -> None:
        """Frees the KV cache. Graphs stay with the model for the next engine, together with a small cache."""
        if self._graphs is not None and _is_small(self._graphs.kv_cache):
            self._graphs.give_back(self.model)  # type: ignore[arg-type]
        self._graphs = self._resting = None
        if self.pool is not None:
            self.pool.clear()

    def _forward(self, segments: list[Segment]) -> torch.Tensor:
        """[M, V]: the logits that the segments want, end to end. Valid until the next call."""
        model, pool = self.model, self.pool
        if isinstance(model, WrappedModel):
            return model(segments)
        if pool is not None and pool.must_grow:
            if self._graphs is not None:
                self._graphs.forget()
            pool.grow()
        kv_cache = None if pool is None else pool.layers
        if self._uses_graphs and CudaGraphs.can_hold(segments):
            self._graphs = self._graphs or CudaGraphs(model)
            return self._graphs.run(model, self.backend, segments, kv_cache)
        return model.logits(forward_batch(pack(segments), model.device, kv_cache), self.backend)

    def _score(
        self, group: Group, logits: torch.Tensor, tensors: dict[str, torch.Tensor]
    ) -> tuple[torch.Tensor, SamplerOutput]:
        sampler = group.sampler
        # A bare callable shows its vocabulary only now, and the kernels index by these ids.
        token_id("mask_id", sampler.mask_id, logits.shape[1])
        if sampler.banned.ids:
            token_id("the banned id", sampler.banned.ids[-1], logits.shape[1])
        if "weights" in tensors:
            logits = guide(logits, tensors["weights"])
        if "bias" in tensors:
            token_id("a key of logit_bias", int(sampler.bias[0][-1]), logits.shape[1])
            logits = logits.to(torch.float32, copy=True)
            logits[:, tensors["biased"]] += tensors["bias"]
        inputs = SamplerInput(
            logits.expand(len(group.widths), -1, -1),
            sampler.mask_id,
            source=tensors["source"],
            banned=sampler.banned,
            scale=tensors.get("scale", 1.0),
            uniform=tensors.get("uniform"),
        )
        return logits, sampler.decide(self.backend, inputs, tensors.get("filters"), group.rule)


def _is_small(layers: list[torch.Tensor]) -> bool:
    return not layers or sum(each.nbytes for each in layers) <= KEPT_SHARE * total_bytes(layers[0].device)


def _versions(model: Transformer) -> Hashable:
    """Changes when a weight is written in place. Tensors that were made in inference mode do not count writes."""
    versions = []
    for tensor in model.parameters():
        with contextlib.suppress(RuntimeError):
            versions.append(tensor._version)
    return tuple(versions)


def _share_weights(model: Any) -> Transformer:
    """An official object's own cache API differs by class, or is missing, so our forward pass runs on its modules."""
    try:
        weights = SharedWeights(model)
    except ValueError as error:
        raise ValueError(f"this model cannot have a cache or block-causal attention: {error}") from None
    return Transformer(weights.config, weights)
