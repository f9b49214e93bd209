"""Checks a request against the model, fills in the model's defaults, and builds its `Request`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..models.info import ModelInfo
from ..ops.buffers import Banned
from ..ops.interface import Backend
from ..options import DecodeParams, TokenIds
from ..sampling import policies
from ..sampling.policies.edit import Edit
from ..sampling.policies.one_step import OneStep
from ..sampling.policies.speculate import Speculate
from ..sampling.policy_state import PolicyState
from ..sampling.sampler import Sampler, new_generator
from ..utils.checks import integer, token_id
from ..utils.limits import MAX_LENGTH, MAX_TOP_LOGPROBS
from .blocks import BlockGrid
from .editing import EditingSequence
from .kv_pool import KVPool
from .prompts import check_ids, read_prompts
from .request import Request
from .scoring import ScoringSequence
from .sequence import Sequence
from .speculation import SpeculativeSequence

SEQUENCES: dict[type, type[Sequence]] = {Edit: EditingSequence, Speculate: SpeculativeSequence}


class Processor:
    def __init__(self, info: ModelInfo, backend: Backend, pool: KVPool | None, wrapped: bool) -> None:
        """A `wrapped` model runs its own forward pass, on whole sequences."""
        self.info, self.backend, self.pool, self.wrapped = info, backend, pool, wrapped
        self.banned = Banned()
        self.rule: Any = None
        self.count = self.longest = 0
        self.numbers_rows = True  # in error messages; it suits a caller who has added all requests

    def resolve(self, params: DecodeParams) -> DecodeParams:
        """The options that a request is decoded with. Raises ValueError if no prompt could be decoded with them.

        The policy, the blocks, the mask and the end tokens are filled in from the model. A constraint is bound to
        them, which is slow and cached. This changes no state, so any thread may call it while the engine steps.
        """
        decoding, mask_id = self.info.decoding, resolve_mask_id(self.info, params.mask_id)
        end_ids = self._end_ids(params, mask_id)
        self._check_banned(params, mask_id)
        if params.logit_bias:
            token_id("a key of logit_bias", int(next(reversed(params.logit_bias))), self.info.vocab)
        self._check_approximations(params)
        if _speculates(params.policy) and not decoding.token_causal:
            raise ValueError("policy speculate needs a model that also decodes from left to right, as Nemotron does")
        block_length = params.block_length or decoding.block_length
        sub_block_length = params.sub_block_length or decoding.default_sub_block(params.block_length) or block_length
        sub_block_length, bound = min(sub_block_length, block_length), None
        if params.constraint is not None:
            bound = self._bind(params, sub_block_length, mask_id, end_ids)
            end_ids = bound.end_ids  # the tokenizer's, where the model names none
        return dataclasses.replace(
            params,
            policy=decoding.policy if params.policy is None else params.policy,
            temperature=0.0 if params.top_p == 0 else params.temperature,
            block_length=block_length,
            sub_block_length=sub_block_length,
            mask_id=mask_id,
            eos_id=TokenIds(end_ids),
            constraint=bound,
        )

    def request(self, ids: Any, params: DecodeParams, infill: bool, **keywords: Any) -> Request:
        """Raises ValueError for a bad request, and then leaves no trace of it."""
        given = self._ids("tokens" if infill else "prompt", ids)
        params = self.resolve(self._for_infilling(params, len(given)) if infill else params)
        grid = self._grid(given, params, infill)
        answer = slice(grid.start, grid.stop if infill else grid.start + params.gen_length)
        if _speculates(params.policy):
            if infill or not len(given):
                raise ValueError("policy speculate continues a prompt of at least one token, and cannot fill in masks")
            # The last round's block may begin with the answer's last token but one.
            grid = dataclasses.replace(grid, length=grid.length + max(grid.block_length - 2, 0))
        sequence = self._sequence(None, given, grid, answer, params, **keywords)
        return Request(sequence, params, slice(0, len(given)) if infill else answer, self.backend.name)

    def scoring_request(self, ids: Any, start: int, masked: np.ndarray, params: DecodeParams) -> Request:
        truth = self._ids("tokens", ids)
        params = self.resolve(self._for_infilling(params, len(truth)))
        assert params.block_length
        block_length = params.block_length if self.info.decoding.block_causal else len(truth)
        grid = BlockGrid(self.info.decoding, len(truth), start, len(truth), block_length, block_length)
        tokens, answer = truth.copy(), slice(start, len(truth))
        if (tokens[answer] == params.mask_id).any():
            raise ValueError("a continuation cannot hold the mask token")
        tokens[masked] = params.mask_id
        sequence = self._sequence(functools.partial(ScoringSequence, truth=truth), tokens, grid, answer, params)
        return Request(sequence, params, answer, self.backend.name)

    def _sequence(
        self,
        kind: Callable[..., Sequence] | None,
        given: np.ndarray,
        grid: BlockGrid,
        answer: slice,
        params: DecodeParams,
        make_sampler: Callable[..., Sampler] = Sampler,
        top_logprobs: int = 0,
        random: np.random.Generator | None = None,
        first_step: int = 0,
    ) -> Sequence:
        top_count, mask_id = integer("top_logprobs", top_logprobs, most=MAX_TOP_LOGPROBS), params.mask_id
        assert mask_id is not None and params.eos_id is not None
        self._check_length(grid.length)
        if self.pool is not None and grid.start < grid.stop:
            self.pool.check(grid.length, 2 if params.cfg_scale else 1)
        policy = policies.resolve(params.policy)
        if isinstance(policy, OneStep):  # one object, so that a pass can tell at once that its rows agree
            self.rule = policy = self.rule if policy == self.rule else policy
        if self.banned.ids != params.banned_ids:  # likewise
            self.banned = Banned(params.banned_ids)
        # A request that draws nothing leaves torch's generator alone.
        if random is None and (params.temperature or "random" in policy.needs):
            random = new_generator(params.seed)
        index, self.count = self.count, self.count + 1
        return (kind or SEQUENCES.get(type(policy), Sequence))(
            index=index,
            tokens=np.concatenate([given, np.full(grid.length - len(given), mask_id)]),
            grid=grid,
            answer=answer,
            base_sampler=make_sampler(**Sampler.options_from(params) | {"banned": self.banned, "mask_id": mask_id}),
            policy_state=PolicyState(policy, self.backend, mask_id, self.banned, surplus=grid.stop - answer.stop),
            end_ids=frozenset(params.eos_id),
            stop_at_eos=params.stop_at_eos,
            random=random,
            constraint=params.constraint,
            steps=first_step,
            top_count=top_count,
            label=f"row {index}" if self.numbers_rows else "this answer",
        )

    def _for_infilling(self, params: DecodeParams, length: int) -> DecodeParams:
        """It never stops early. It has one block, unless the caller or the attention pattern says otherwise."""
        if params.constraint is not None:
            raise ValueError("infilling takes no constraint")
        block_length = params.block_length
        if not self.info.decoding.block_causal:
            if params.suffix_window is not None:
                raise ValueError("infilling takes no suffix_window, which would hide the given text after a block")
            block_length = block_length or max(length, 1)
        return dataclasses.replace(params, block_length=block_length, stop_at_eos=False)

    def _check_banned(self, params: DecodeParams, mask_id: int) -> None:
        if params.banned_ids:
            token_id("banned_ids", params.banned_ids[-1], self.info.vocab)
            if len({mask_id, *params.banned_ids}) == self.info.vocab:
                raise ValueError("banned_ids leaves no token that may be committed")

    def _check_approximations(self, params: DecodeParams) -> None:
        if self.info.decoding.block_causal:
            return  # its passes never hold what these two leave out
        if params.suffix_window is not None and self.wrapped:
            remedy = "; use a model from dlmfast.load or dlmfast.convert" if self.info.family else ""
            raise ValueError(f"suffix_window cannot apply to a model that runs its own forward pass{remedy}")
        if params.refresh_every > 1 and self.pool is None:
            raise ValueError(f"refresh_every={params.refresh_every} needs cache='prefix' or cache='dual'")

    def _ids(self, name: str, ids: Any) -> np.ndarray:
        rows = read_prompts(name, ids).rows()
        if len(rows) != 1:
            raise ValueError(f"a request is one row of ids, and {name} has {len(rows)}; add them one by one")
        check_ids("the prompt", self.count if self.numbers_rows else None, rows[0], self.info.vocab)
        return rows[0]

    def _end_ids(self, params: DecodeParams, mask_id: int) -> tuple[int, ...]:
        if params.eos_id is None:
            return self.info.end_ids
        if mask_id in params.eos_id:
            raise ValueError(f"eos_id {mask_id} is the mask token, which is never committed")
        return tuple(token_id("eos_id", each, self.info.vocab) for each in params.eos_id)

    def _grid(self, given: np.ndarray, params: DecodeParams, infill: bool) -> BlockGrid:
        """Over the answer, or for infilling, from the first mask to the last."""
        decoding, block_length, length = self.info.decoding, params.block_length, len(given)
        assert block_length and params.sub_block_length
        if infill:
            masks = np.flatnonzero(given == params.mask_id)
            start, stop = (int(masks[0]), int(masks[-1]) + 1) if len(masks) else (0, 0)
        else:
            length += params.gen_length
            if decoding.block_grid == "absolute":
                length += -length % block_length  # the last block is decoded whole
            start, stop = len(given), length
        opening = (None, 1) if decoding.block_causal else (params.suffix_window, params.refresh_every)
        return BlockGrid(decoding, length, start, stop, block_length, params.sub_block_length, *opening)

    def _check_length(self, length: int) -> None:
        if length > MAX_LENGTH:
            raise ValueError(f"prompt and answer are {length:,} tokens long, and the limit is {MAX_LENGTH:,}")
        # Only a new longest request is checked, so that a batch past the nominal length does not warn for each row.
        if length > self.longest:
            self.info.check_length(length)
            self.longest = length

    def _bind(self, params: DecodeParams, sub_block_length: int, mask_id: int, end_ids: tuple[int, ...]) -> Any:
        if not callable(getattr(params.constraint, "bind", None)):
            raise ValueError(f"constraint must be a dlmfast.Constraint, not {params.constraint!r}")
        return params.constraint.bind(
            gen_length=params.gen_length,
            block_length=sub_block_length,
            vocab=self.info.vocab,
            mask_id=mask_id,
            end_ids=end_ids,
            banned_ids=params.banned_ids,
        )


def _speculates(policy: Any) -> bool:
    return isinstance(policy, Speculate) or (isinstance(policy, str) and policies.split(policy)[0] == Speculate.name)


def resolve_mask_id(info: ModelInfo, mask_id: int | None) -> int:
    mask_id = info.mask_id if mask_id is None else mask_id
    if mask_id is None:
        raise ValueError("the model does not tell its mask token; pass mask_id (a tokenizer's mask_token_id)")
    return token_id("mask_id", mask_id, info.vocab)
