"""`score` and `unmask`: the kernels, for a loop of your own."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..ops import backends
from ..ops.buffers import BAD_LOGITS, BAD_LOGITS_CAUSE, SamplerInput, SamplerOutput, readable
from ..ops.interface import Backend
from ..utils.checks import integer, token_id
from . import policies
from .policies.base import BasePolicy, Choice, EnginePolicy, Policy
from .policies.dico import Dico
from .policy_state import PolicyState
from .scores import BlockScores, Scores


def score(logits: torch.Tensor, backend: str = "auto", *, mask_id: int | None = None, check: bool = True) -> Scores:
    """Token, confidence, margin and entropy of each row of `logits` [..., V], from one read of them.

    `mask_id` stays in the softmax, but is neither the token nor a side of the margin. A row with NaN or +inf, or
    with nothing but -inf, raises ValueError. On a GPU that check waits for the device; with `check=False` nothing
    waits, and such a row gets token -2 and NaN scores.
    """
    rows = _as_rows(logits)
    inputs = SamplerInput(rows, -1 if mask_id is None else token_id("mask_id", mask_id, rows.shape[2]))
    output = backends.resolve(backend, rows.device).decide(inputs)
    shape = logits.shape[:-1]
    if check:
        _check_logits(output, shape)
    return Scores(output.token.view(shape), *output.values.view(4, *shape))


def unmask(
    logits: torch.Tensor,
    tokens: torch.Tensor,
    mask_id: int,
    policy: str | Policy = "threshold",
    backend: str = "auto",
    *,
    check: bool = True,
    state: dict[str, Any] | None = None,
    gen_length: int | None = None,
) -> torch.Tensor:
    """Takes one step: writes the chosen tokens into `tokens` in place, and returns a bool tensor that says where.

    `tokens` is [B] or [batch, B], each row one block; `logits` has a further axis for the vocabulary. Slices of
    larger tensors work, and are not copied. Bad logits at a masked position raise ValueError and leave `tokens` as
    they were. On a GPU that check waits for the device; with `check=False` nothing waits, and such a position
    stays masked.

    `state` is a dict, empty at first, that carries the policy's memory, previous logits and remask budget from call to
    call. Once a row's block is full, the next masks in that row open its next block. `gen_length` is the length of all
    its blocks together; by default the current block is the last. A policy may remask any token in `tokens`.
    """
    chosen = policies.resolve(policy)
    if isinstance(chosen, EnginePolicy):
        raise ValueError(f"policy {chosen.name} decides what each pass computes, so unmask cannot run it; use decode")
    if state is None and (isinstance(chosen, Dico) or chosen.needs & {"kl", "reverse_kl"}):
        raise ValueError(f"{chosen.name} keeps state between steps; pass unmask one dict, at first empty, as `state`")
    if state is not None and not isinstance(state, dict):
        raise ValueError(f"state must be a dict that starts empty, not {state!r}")
    gen_length = 0 if gen_length is None else integer("gen_length", gen_length, least=1)
    rows = _as_rows(logits)
    _check_tokens(tokens, logits)
    grid = torch.atleast_2d(tokens)
    inputs = SamplerInput(rows, token_id("mask_id", mask_id, rows.shape[2]), grid)
    kernels = backends.resolve(backend, rows.device)
    output = kernels.decide(inputs, chosen.device_rule)

    if chosen.device_rule is None:
        if check:
            _check_logits(output, tokens.shape)
        _select_on_host(_progress_of(state, chosen, kernels, inputs), inputs, grid, output, gen_length)
    elif check:
        try:
            _check_logits(output, tokens.shape)
        except ValueError:
            grid.masked_fill_(output.picked, inputs.mask_id)
            raise
    return output.picked.view(tokens.shape)


def _as_rows(logits: torch.Tensor) -> torch.Tensor:
    logits = readable(logits)
    positions = logits.shape[-2] if logits.ndim > 1 else 1
    return logits.reshape(math.prod(logits.shape[:-2]), positions, logits.shape[-1])


def _check_tokens(tokens: torch.Tensor, logits: torch.Tensor) -> None:
    if not isinstance(tokens, torch.Tensor) or tokens.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"tokens must be an int32 or int64 tensor, not {getattr(tokens, 'dtype', type(tokens))}")
    if tokens.ndim not in (1, 2) or tokens.shape != logits.shape[:-1]:
        raise ValueError(
            "tokens must have shape [B] or [batch, B], and logits that shape plus the vocabulary; "
            f"got {list(tokens.shape)} and {list(logits.shape)}"
        )
    if tokens.device != logits.device:
        raise ValueError(f"tokens and logits must be on one device, not {tokens.device} and {logits.device}")
    if any(stride == 0 and size > 1 for size, stride in zip(tokens.shape, tokens.stride(), strict=True)):
        raise ValueError("tokens is an expanded view, whose entries share memory; clone it first")


def _check_logits(output: SamplerOutput, shape: torch.Size) -> None:
    bad = np.flatnonzero(output.read()[0] == BAD_LOGITS)
    if len(bad):
        where = [int(index) for index in np.unravel_index(bad[0], shape or (1,))]
        place = f"row {where[0]}, position {where[1]}" if len(where) == 2 else f"row {', '.join(map(str, where))}"
        raise ValueError(f"the logits of {place} {BAD_LOGITS_CAUSE}")


@dataclass
class _RowProgress:
    """What `unmask` keeps of one row from call to call."""

    policy_state: PolicyState
    random: np.random.Generator | None
    block_start: int = 0
    steps: int = 0
    block_length: int = 0  # 0 between blocks

    def step(self, scores: BlockScores, tokens: np.ndarray, logits: torch.Tensor, gen_length: int) -> Choice:
        mask_id, start = self.policy_state.mask_id, self.block_start
        if self.block_length not in (0, len(tokens)):
            raise ValueError(f"state is in an unfinished block of {self.block_length}, but tokens has {len(tokens)}")
        # A policy reads only the ids of its block. Of the others, it is enough that earlier ones are not masks.
        margins = start, max(gen_length - start - len(tokens), 0)
        answer = np.pad(tokens.astype(np.int64), margins, constant_values=(-1, mask_id))
        choice = self.policy_state.step(scores, answer, start, self.steps, random=self.random, logits=logits)
        self.steps, self.block_length = self.steps + choice.steps, len(tokens)
        if len(choice.picks) == np.count_nonzero(tokens == mask_id) and not len(choice.remask):
            self.block_start, self.block_length = start + len(tokens), 0
        return choice


def _progress_of(
    state: dict[str, Any] | None, policy: BasePolicy, backend: Backend, inputs: SamplerInput
) -> list[_RowProgress]:
    state = {} if state is None else state
    rows, _, vocab = inputs.logits.shape
    # DiCo's state holds its parameters. Any other policy may change its own from step to step.
    name = repr(policy) if isinstance(policy, Dico) else policy.name
    purpose = f"policy {name} on {rows} rows, with mask_id {inputs.mask_id} of {vocab} tokens"
    if state.setdefault("purpose", purpose) != purpose:
        raise ValueError(f"this state is for {state['purpose']}, not for {purpose}; start a new one with state={{}}")
    if "rows" not in state:
        seeds = torch.randint(2**62, (rows,), device="cpu").tolist() if "random" in policy.needs else None
        streams = [None if seeds is None else np.random.default_rng(seeds[row]) for row in range(rows)]
        state["rows"] = [_RowProgress(PolicyState(policy, backend, inputs.mask_id), stream) for stream in streams]
    elif not isinstance(policy, Dico):
        for row in state["rows"]:
            row.policy_state.policy = policy
    return state["rows"]


def _select_on_host(
    rows: list[_RowProgress], inputs: SamplerInput, grid: torch.Tensor, output: SamplerOutput, gen_length: int
) -> None:
    token, values, _ = output.read()
    tokens = grid.cpu().numpy()
    picked, remasked = np.zeros(output.shape, bool), np.zeros(output.shape, bool)
    for index, row in enumerate(rows):
        scores = BlockScores(token[index], values[:, index])
        if len(scores.masked()):
            choice = row.step(scores, tokens[index], inputs.logits[index], gen_length)
            picked[index, choice.picks], remasked[index, choice.remask] = True, True
    output.picked.copy_(torch.from_numpy(picked))
    inputs.write_back(output)
    grid.masked_fill_(torch.from_numpy(remasked).to(grid.device), inputs.mask_id)
