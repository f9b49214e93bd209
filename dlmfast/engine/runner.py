"""One forward pass: sequences in, scores out."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from .. import backends
from ..backends.ops import readable
from ..models.forward_batch import to_device
from ..models.info import ModelInfo, unwrap
from ..models.official import SharedWeights
from ..models.transformer import Transformer
from ..options import EngineConfig
from ..scoring.buffers import SamplerInput, SamplerOutput
from ..scoring.scores import BlockScores
from ..utils.allocator import keep_freed_memory
from ..utils.checks import token_id
from .kv_cache import make_cache
from .native_model import NativeModel, Query
from .sampler import Sampler, guide
from .sequence import Sequence, SequenceOutput
from .wrapped_model import WrappedModel


class State(NamedTuple):
    """Tokens to score: a sequence's own, or a draft of what they may be a few steps later."""

    sequence: Sequence
    tokens: np.ndarray
    masked: np.ndarray  # the masks of the sequence's sub-block, counted from its start
    uniform: np.ndarray  # the numbers that draw their tokens; empty at temperature 0


class _Scored(NamedTuple):
    """The states that share a sampler, after the kernels have been launched on them."""

    logits: torch.Tensor
    source: np.ndarray  # [states, block]: each masked position's row of `logits`
    output: SamplerOutput
    applied_rule: bool


class ModelRunner:
    def __init__(self, model: Any, info: ModelInfo, config: EngineConfig) -> None:
        # Logits from a device that has no kernels, such as Apple's, are scored on the CPU.
        self.device = info.device if info.device.type == "cuda" else torch.device("cpu")
        self.backend = backends.resolve(config.backend, self.device)
        self.cache = make_cache(config.cache, info.decoding)
        inner = unwrap(model)
        native = isinstance(inner, Transformer)
        capturable = native and self.backend.name == "triton" and self.device.type == "cuda"
        if config.graphs and not (capturable or (native and info.device.type == "cpu")):
            raise ValueError("graphs=True needs a diffusion model from load or convert, and the triton back end")
        self.model: NativeModel | WrappedModel
        if native or self.cache.stores or info.decoding.block_causal:
            graphs = capturable if config.graphs is None else config.graphs
            self.model = NativeModel(inner if native else _share_weights(inner), self.backend.name, self.cache, graphs)
        else:
            self.model = WrappedModel(model, info)
        if info.device.type == "cpu":
            keep_freed_memory()

    def run(self, states: list[State]) -> list[SequenceOutput]:
        """Scores the states with one forward pass, and one copy from the device to the host."""
        samplers, groups = _by_sampler(states)
        wanted = [self._wanted(state) for state in states]
        queries = []
        for sampler, group in zip(samplers, groups, strict=True):
            for unconditional in (False, True) if sampler.cfg_scale else (False,):
                queries += [_query(states[i], wanted[i], unconditional) for i in group]
        logits = readable(self.model(queries)).to(self.device)

        scored, first = [], 0
        for sampler, group in zip(samplers, groups, strict=True):
            count = sum(len(wanted[i]) for i in group) * (2 if sampler.cfg_scale else 1)
            own = logits if count == len(logits) else logits[first : first + count]
            scored.append(self._score(sampler, [states[i] for i in group], [wanted[i] for i in group], own))
            first += count

        outputs: list[Any] = [None] * len(states)
        for group, each, (token, values, picked) in zip(groups, scored, _read(scored), strict=True):
            first = 0
            for row, i in enumerate(group):
                sequence, count = states[i].sequence, len(wanted[i])
                length = sequence.block.sub_stop - sequence.block.sub_start
                reads_logits = sequence.policy.logits_blocks or sequence.constrain is not None
                outputs[i] = SequenceOutput(
                    BlockScores(token[row, :length], values[:, row, :length]),
                    picked[row, :length] if each.applied_rule else None,
                    each.logits[first : first + count] if reads_logits else None,
                    each.source[row, :length] - first,
                )
                first += count
        return outputs

    def free(self, sequence: Sequence, idle: bool) -> None:
        self.cache.free(sequence)
        if idle and isinstance(self.model, NativeModel):
            self.model.release()

    def out_of_memory(self, sequences: list[Sequence]) -> str:
        """What was too large, and what to do about it."""
        longest = max(each.grid.length for each in sequences)
        block = max(each.block.stop - each.block.start for each in sequences)
        sizes = f"{len(sequences)} rows of up to {longest} tokens, in blocks of {block}"
        remedies = ["batch_size (or pass fewer prompts)"] * (len(sequences) > 1) + ["gen_length", "block_length"]
        advice = f"lower {' or '.join(remedies)}"
        if isinstance(self.model, NativeModel) and self.cache.stores:
            arch, dtype = self.model.model.arch, self.model.model.dtype
            values = 2 * arch.layers * arch.kv_heads * arch.head_dim * self.cache.first_unused_slot()
            sizes += f", with a KV cache of {values * dtype.itemsize / 1e6:,.0f} MB"
            advice += ", or pass cache='none'"
        return f"out of memory on {self.device} while decoding {sizes}: {advice}"

    def _wanted(self, state: State) -> np.ndarray:
        """The positions that get logits: the masked ones, unless the policy reads those of whole blocks."""
        sequence = state.sequence
        block, grid, blocks = sequence.block, sequence.grid, sequence.policy.logits_blocks
        if not blocks:
            return block.sub_start + state.masked
        sees_more = self.cache.computes_later_blocks and not grid.decoding.block_causal
        more = (blocks - 1) * grid.sub_block_length if sees_more else 0
        return np.arange(block.sub_start, min(block.sub_stop + more, grid.stop))

    def _score(self, sampler: Sampler, states: list[State], wanted: list[np.ndarray], logits: torch.Tensor) -> _Scored:
        # A bare callable shows its vocabulary only now, and the kernels index by these ids.
        token_id("mask_id", sampler.mask_id, logits.shape[1])
        if sampler.banned.ids:
            token_id("the banned id", sampler.banned.ids[-1], logits.shape[1])
        if sampler.cfg_scale:
            logits = guide(logits, sampler.cfg_scale)

        shape = len(states), max(each.sequence.block.sub_stop - each.sequence.block.sub_start for each in states)
        source, uniform = np.full(shape, -1, np.int64), np.zeros(shape if sampler.temperature else 0)
        first = 0
        for row, (state, positions) in enumerate(zip(states, wanted, strict=True)):
            whole_block = state.sequence.policy.logits_blocks
            source[row, state.masked] = first + (state.masked if whole_block else np.arange(len(positions)))
            first += len(positions)
            if sampler.temperature:
                uniform[row, state.masked] = state.uniform
        tensors = to_device([source, uniform.view(np.int64)] if sampler.temperature else [source], self.device)
        inputs = SamplerInput(
            logits.expand(len(states), -1, -1),
            sampler.mask_id,
            source=tensors[0],
            banned=sampler.banned,
            temperature=sampler.temperature,
            uniform=tensors[1].view(torch.float64) if sampler.temperature else None,
        )
        # The kernels apply one rule to all rows. Where the rules differ, each is applied on the host.
        rule = states[0].sequence.device_rule
        rule = rule if all(state.sequence.device_rule == rule for state in states[1:]) else None
        return _Scored(logits, source, sampler.decide(self.backend, inputs, rule), rule is not None)


def _by_sampler(states: list[State]) -> tuple[list[Sampler], list[list[int]]]:
    """The distinct samplers, and the indices of the states that use each. Hashing would read every banned id."""
    samplers: list[Sampler] = []
    groups: list[list[int]] = []
    for index, state in enumerate(states):
        sampler = state.sequence.sampler
        if sampler in samplers:
            groups[samplers.index(sampler)].append(index)
        else:
            samplers.append(sampler)
            groups.append([index])
    return samplers, groups


def _query(state: State, wanted: np.ndarray, unconditional: bool) -> Query:
    sequence = state.sequence
    tokens = np.where(sequence.given, sequence.mask_id, state.tokens) if unconditional else state.tokens
    return Query(sequence, tokens, wanted, state.tokens is not sequence.tokens, unconditional)


def _read(scored: list[_Scored]) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Brings all groups' outputs to the host in one copy. This is where a step waits for the device."""
    outputs = [each.output for each in scored]
    if len(outputs) > 1:
        parts = torch.cat([each.buffer for each in outputs]).cpu().split([len(each.buffer) for each in outputs])
        # Cloned, because a part may not start on the 8 bytes that its tokens need.
        outputs = [SamplerOutput(each.shape, part.clone()) for each, part in zip(outputs, parts, strict=True)]
    return [each.read() for each in outputs]


def _share_weights(model: Any) -> Transformer:
    """An official object's own cache API differs by class, or is missing, so our forward pass runs on its modules."""
    try:
        weights = SharedWeights(model)
    except ValueError as error:
        raise ValueError(f"this model cannot have a cache or block-causal attention: {error}") from None
    return Transformer(weights.config, weights)
