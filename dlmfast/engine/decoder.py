"""Checks what all entry points have in common, and puts together the parts that the loop runs on."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .. import backends
from ..models.info import describe, unwrap
from ..models.official import SharedWeights
from ..models.transformer import Transformer
from ..policies.base import Policy
from ..policies.custom import CustomSelector
from ..policies.dico import Dico
from ..policies.rules import Rule
from ..policies.schedules import Schedule
from ..utils.checks import integer, one_of, real, token_id
from . import loop
from .foreign_forward import ForeignForward
from .forward import Forward
from .graphs import Workspace, workspace
from .own_forward import CACHES, OwnForward
from .prompts import Prompts, check_ids
from .row import Row
from .sampling import Sampling, generators, read_seeds
from .step import Decision, Stepper


class Decoder:
    """One call's settings. Building it checks them, so that a mistake costs no forward pass."""

    def __init__(
        self,
        model: Any,
        prompts: Prompts,
        *,
        mask_id: int | None,
        backend: str,
        cache: str | None = None,
        cfg_scale: float = 0.0,
        seed: Any = None,
        batch_size: int | None = None,
        graphs: bool | None = None,
        default_mask_id: int | None = None,
        default_model_type: str | None = None,
    ) -> None:
        self.prompts = prompts
        info = describe(model, prompts.device)
        self.info = info = dataclasses.replace(info, model_type=info.model_type or default_model_type)
        check_ids("the prompt", prompts.rows(), info.vocab)
        mask_id = next((each for each in (mask_id, info.mask_id, default_mask_id) if each is not None), None)
        if mask_id is None:
            raise ValueError("the model does not tell its mask token; pass mask_id (a tokenizer's mask_token_id)")
        self.mask_id = token_id("mask_id", mask_id, info.vocab)
        self.cfg_scale = real("cfg_scale", cfg_scale, ends="[)")
        self.seeds = read_seeds(seed, len(prompts))
        self.batch_size = (
            len(prompts) if batch_size is None else min(integer("batch_size", batch_size, 1), len(prompts))
        )
        # Logits from a device that has no kernels, such as Apple's, are decided on the CPU.
        self.device = info.device if info.device.type == "cuda" else torch.device("cpu")
        self.backend = backends.resolve(backend, self.device)

        one_of("cache", cache, CACHES)
        self.cache, self.model = cache, model
        own = isinstance(model, Transformer)
        if cache is not None and not own:
            self.model = _borrow(model, cache)
        capturable = own and self.backend.name == "triton" and self.device.type == "cuda"
        one_of("graphs", graphs, (None, True, False))
        if graphs and not (capturable or (own and info.device.type == "cpu")):
            raise ValueError("graphs=True needs a LLaDA or Dream model from load or convert, and the triton back end")
        self.graphs = capturable if graphs is None else graphs

    def answer_rows(self, gen_length: int, block_length: int, end_ids: Sequence[int] = ()) -> list[Row]:
        """Each prompt, followed by `gen_length` masks."""
        gen_length, block_length = integer("gen_length", gen_length, 1), integer("block_length", block_length, 1)
        prompts = self.prompts.rows()
        self.info.check_length(max(map(len, prompts)) + gen_length)
        masks = np.full(gen_length, self.mask_id)
        return [
            Row(i, np.concatenate([ids, masks]), (len(ids), len(ids) + gen_length), block_length, self.mask_id, end_ids)
            for i, ids in enumerate(prompts)
        ]

    def infill_rows(self, sequences: list[np.ndarray], block_length: int | None) -> list[Row]:
        """Copies of the sequences, whose answers run from the first mask to the last."""
        block_length = None if block_length is None else integer("block_length", block_length, 1)
        self.info.check_length(max(map(len, sequences)))
        rows = []
        for index, ids in enumerate(sequences):
            masks = np.flatnonzero(ids == self.mask_id)
            answer = (int(masks[0]), int(masks[-1]) + 1) if len(masks) else (0, 0)
            rows.append(Row(index, ids.copy(), answer, block_length or len(ids), self.mask_id))
        return rows

    def run(
        self,
        rows: list[Row],
        policy: Rule | Dico | Schedule | Policy,
        sampling: Sampling,
        *,
        on_step: Callable[[list[Row]], object] | None = None,
        lockstep: bool = False,
        wrap: Callable[[Forward], Forward] | None = None,
    ) -> int:
        """Decodes the rows in place, and returns the number of forward passes."""
        # A call that draws nothing leaves torch's generator alone.
        if sampling.temperature or (isinstance(policy, Schedule) and policy.random):
            for row, generator in zip(rows, generators(self.seeds, len(rows)), strict=True):
                row.random = generator
        for row in rows:
            if isinstance(policy, Dico):
                row.selector = self.backend.dico(policy)
            elif isinstance(policy, Schedule):
                row.selector = policy.selector(row.random)
            elif not isinstance(policy, Rule):
                row.selector = CustomSelector(policy)
        rule = policy if isinstance(policy, Rule) else None
        decision = Decision(self.backend, rule, sampling, self.mask_id, self.cfg_scale)
        longest = max(len(row.tokens) for row in rows)
        try:
            with torch.no_grad(), workspace(self.model, self.device, self.graphs) as space:
                forward = self._forward(space, longest)
                stepper = Stepper(forward if wrap is None else wrap(forward), decision, space)
                return loop.run(rows, stepper, self.batch_size, lockstep, on_step)
        except torch.cuda.OutOfMemoryError as error:
            message = self._out_of_memory(longest, max(min(row.block_length, row.stop - row.start) for row in rows))
            message += f" ({str(error).splitlines()[0]})" if str(error) else ""
            space = forward = stepper = None  # type: ignore[assignment]
        # Raised out here, where no traceback holds the failed pass's tensors, so that a retry has the memory.
        raise torch.cuda.OutOfMemoryError(message)

    @property
    def _sequences(self) -> int:
        return self.batch_size * (2 if self.cfg_scale else 1)

    def _forward(self, space: Workspace, longest: int) -> Forward:
        if isinstance(self.model, Transformer):
            return OwnForward(self.model, self.backend.name, self.cache, space, self._sequences, longest)
        return ForeignForward(self.model, self.info)

    def _out_of_memory(self, longest: int, block: int) -> str:
        sizes = f"{self.batch_size} rows of up to {longest} tokens, in blocks of {block}"
        remedies = ["batch_size (or pass fewer prompts)"] * (self.batch_size > 1) + ["gen_length", "block_length"]
        if self.cache is not None:
            arch = self.model.arch
            values = 2 * arch.layers * arch.kv_heads * arch.head_dim * longest * self._sequences
            sizes += f", with a KV cache of {values * self.model.dtype.itemsize / 1e6:,.0f} MB"
        advice = f"lower {' or '.join(remedies)}" + (", or pass cache=None" if self.cache else "")
        return f"out of memory on {self.info.device} while decoding {sizes}: {advice}"


def _borrow(model: Any, cache: str) -> Transformer:
    """An official object's own cache API differs by class, or is missing, so our forward runs on its modules."""
    if isinstance(model := unwrap(model), Transformer):
        return model
    try:
        weights = SharedWeights(model)
    except ValueError as error:
        raise ValueError(f"this model cannot have a cache, so cache={cache!r} is refused: {error}") from None
    return Transformer(weights.config, weights)
