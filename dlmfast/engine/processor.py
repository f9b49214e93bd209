"""Checks a request against the model, fills in the model's defaults, and builds its `Sequence`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..models.info import ModelInfo
from ..ops.buffers import Banned
from ..ops.interface import Backend
from ..options import DEFAULT_BLOCK_LENGTH, DEFAULT_POLICY, DecodeParams
from ..sampling import policies
from ..sampling.policies.one_step import OneStep
from ..sampling.policy_state import PolicyState
from ..sampling.sampler import Sampler, new_generator
from ..utils.checks import token_id
from ..utils.limits import MAX_LENGTH
from .blocks import BlockGrid
from .kv_pool import KVPool
from .prompts import check_ids, read_prompts
from .sequence import Sequence


class Processor:
    def __init__(self, info: ModelInfo, backend: Backend, pool: KVPool | None, wrapped: bool) -> None:
        """A `wrapped` model runs its own forward pass, on whole sequences."""
        self.info, self.backend, self.pool, self.wrapped = info, backend, pool, wrapped
        self.banned = Banned()
        self.rule: Any = None
        self.count = self.longest = 0

    def sequence(
        self,
        ids: Any,
        params: DecodeParams,
        infill: bool,
        make_sampler: Callable[..., Sampler],
        random: np.random.Generator | None = None,
        first_step: int = 0,
    ) -> Sequence:
        """Raises ValueError for a bad request, and then leaves no trace of it."""
        mask_id = resolve_mask_id(self.info, params.mask_id)
        end_ids = self._end_ids(params, mask_id)
        if params.banned_ids:
            token_id("banned_ids", params.banned_ids[-1], self.info.vocab)
            if len({mask_id, *params.banned_ids}) == self.info.vocab:
                raise ValueError("banned_ids leaves no token that may be committed")
        self._check_approximations(params, infill)
        given = self._ids("tokens" if infill else "prompt", ids)
        grid = self._infill_grid(given, params, mask_id) if infill else self._answer_grid(len(given), params)
        self._check_length(grid.length)
        if self.pool is not None and grid.start < grid.stop:
            self.pool.check(grid.length, 2 if params.cfg_scale else 1)
        tokens = np.concatenate([given, np.full(grid.length - len(given), mask_id)])

        default_policy = self.info.decoding.policy or DEFAULT_POLICY
        policy = policies.resolve(default_policy if params.policy is None else params.policy)
        if isinstance(policy, OneStep):  # one object, so that a pass can tell at once that its rows agree
            self.rule = policy = self.rule if policy == self.rule else policy
        if self.banned.ids != params.banned_ids:  # likewise
            self.banned = Banned(params.banned_ids)
        banned = self.banned
        sampler = make_sampler(**Sampler.options_from(params) | {"banned": banned, "mask_id": mask_id})
        answer, constrain = slice(grid.start, grid.stop if infill else grid.start + params.gen_length), None
        if params.constraint is not None:
            bound = self._bind(params, grid, mask_id, end_ids, infill)
            # Where the model names no end token, the constraint ends its answers with the tokenizer's.
            constrain, end_ids = functools.partial(bound.apply, self.backend), bound.end_ids
        # A request that draws nothing leaves torch's generator alone.
        if random is None and (params.temperature or "random" in policy.needs):
            random = new_generator(params.seed)
        self.count += 1
        return Sequence(
            index=self.count - 1,
            tokens=tokens,
            grid=grid,
            answer=answer,
            base_sampler=sampler,
            policy_state=PolicyState(policy, self.backend, mask_id, banned, surplus=grid.stop - answer.stop),
            end_ids=frozenset(end_ids),
            stop_at_eos=params.stop_at_eos and not infill,
            random=random,
            constrain=constrain,
            steps=first_step,
        )

    def _check_approximations(self, params: DecodeParams, infill: bool) -> None:
        if self.info.decoding.block_causal:
            return  # its passes never hold what these two leave out
        if params.suffix_window is not None and infill:
            raise ValueError("infilling takes no suffix_window, which would hide the given text after a block")
        if params.suffix_window is not None and self.wrapped:
            remedy = "; use a model from dlmfast.load or dlmfast.convert" if self.info.family else ""
            raise ValueError(f"suffix_window cannot apply to a model that runs its own forward pass{remedy}")
        if params.refresh_every > 1 and self.pool is None:
            raise ValueError(f"refresh_every={params.refresh_every} needs cache='prefix' or cache='dual'")

    def _ids(self, name: str, ids: Any) -> np.ndarray:
        rows = read_prompts(name, ids).rows()
        if len(rows) != 1:
            raise ValueError(f"a request is one row of ids, and {name} has {len(rows)}; add them one by one")
        check_ids("the prompt", self.count, rows[0], self.info.vocab)
        return rows[0]

    def _end_ids(self, params: DecodeParams, mask_id: int) -> tuple[int, ...]:
        if params.eos_id is None:
            return self.info.end_ids
        if mask_id in params.eos_id:
            raise ValueError(f"eos_id {mask_id} is the mask token, which is never committed")
        return tuple(token_id("eos_id", each, self.info.vocab) for each in params.eos_id)

    def _answer_grid(self, prompt_length: int, params: DecodeParams) -> BlockGrid:
        block_length = params.block_length or self.info.decoding.block_length or DEFAULT_BLOCK_LENGTH
        length = prompt_length + params.gen_length
        if self.info.decoding.block_grid == "absolute":
            length += -length % block_length  # the last block is decoded whole
        return self._grid(length, prompt_length, length, block_length, params)

    def _infill_grid(self, tokens: np.ndarray, params: DecodeParams, mask_id: int) -> BlockGrid:
        """From the first mask to the last: one block, unless the caller or the attention pattern says otherwise."""
        decoding, masks = self.info.decoding, np.flatnonzero(tokens == mask_id)
        start, stop = (int(masks[0]), int(masks[-1]) + 1) if len(masks) else (0, 0)
        default = (decoding.block_length or DEFAULT_BLOCK_LENGTH) if decoding.block_causal else max(len(tokens), 1)
        return self._grid(len(tokens), start, stop, params.block_length or default, params)

    def _grid(self, length: int, start: int, stop: int, block_length: int, params: DecodeParams) -> BlockGrid:
        # A family's sub-blocks belong to its default block: a caller who sets the block gets just that.
        default = self.info.decoding.sub_block_length if params.block_length is None else None
        sub_block_length = min(params.sub_block_length or default or block_length, block_length)
        opening = (None, 1) if self.info.decoding.block_causal else (params.suffix_window, params.refresh_every)
        return BlockGrid(self.info.decoding, length, start, stop, block_length, sub_block_length, *opening)

    def _check_length(self, length: int) -> None:
        if length > MAX_LENGTH:
            raise ValueError(f"prompt and answer are {length:,} tokens long, and the limit is {MAX_LENGTH:,}")
        # Only a new longest request is checked, so that a batch past the nominal length does not warn for each row.
        if length > self.longest:
            self.info.check_length(length)
            self.longest = length

    def _bind(self, params: DecodeParams, grid: BlockGrid, mask_id: int, end_ids: tuple[int, ...], infill: bool) -> Any:
        if infill:
            raise ValueError("infilling takes no constraint")
        if not callable(getattr(params.constraint, "bind", None)):
            raise ValueError(f"constraint must be a dlmfast.Constraint, not {params.constraint!r}")
        return params.constraint.bind(
            gen_length=params.gen_length,
            block_length=grid.sub_block_length,
            vocab=self.info.vocab,
            mask_id=mask_id,
            end_ids=end_ids,
            banned_ids=params.banned_ids,
        )


def resolve_mask_id(info: ModelInfo, mask_id: int | None) -> int:
    mask_id = info.mask_id if mask_id is None else mask_id
    if mask_id is None:
        raise ValueError("the model does not tell its mask token; pass mask_id (a tokenizer's mask_token_id)")
    return token_id("mask_id", mask_id, info.vocab)
