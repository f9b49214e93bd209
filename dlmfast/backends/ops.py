"""`score` and `unmask`: the kernels, for a loop of your own."""

from __future__ import annotations

import math

import numpy as np
import torch

from .. import backends, policies
from ..policies.base import Policy, RowState
from ..policies.custom import CustomSelector
from ..policies.dico import Dico
from ..policies.rules import Rule
from ..scoring.buffers import SamplerInput, SamplerOutput
from ..scoring.scores import BAD_LOGITS, BAD_LOGITS_CAUSE, BlockScores, Scores
from ..utils.checks import token_id


def score(logits: torch.Tensor, backend: str = "auto", *, mask_id: int | None = None, check: bool = True) -> Scores:
    """Token, confidence, margin and entropy of each row of `logits` [..., V], from one read of them.

    `mask_id` stays in the softmax, but is neither the token nor a side of the margin. A row with NaN or +inf, or
    with nothing but -inf, raises ValueError. On a GPU that check waits for the device; with `check=False` nothing
    waits, and such a row gets token -2 and NaN scores.
    """
    rows = _as_rows(logits)
    job = SamplerInput(rows, -1 if mask_id is None else token_id("mask_id", mask_id, rows.shape[2]))
    output = backends.resolve(backend, rows.device).decide(job)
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
) -> torch.Tensor:
    """Takes one step: writes the chosen tokens into `tokens` in place, and returns a bool tensor that says where.

    `tokens` is [B] or [batch, B], each row one block; `logits` has a further axis for the vocabulary. Slices of
    larger tensors work, and are not copied. Bad logits at a masked position raise ValueError and leave `tokens` as
    they were. On a GPU that check waits for the device; with `check=False` nothing waits, and such a position
    stays masked.
    """
    chosen = policies.resolve(policy)
    if isinstance(chosen, Dico):
        raise ValueError("dico keeps state between steps, so unmask cannot run it; use decode, or a one-step policy")
    rows = _as_rows(logits)
    _check_tokens(tokens, logits)
    grid = torch.atleast_2d(tokens)
    job = SamplerInput(rows, token_id("mask_id", mask_id, rows.shape[2]), grid)
    output = backends.resolve(backend, rows.device).decide(job, chosen if isinstance(chosen, Rule) else None)

    if not isinstance(chosen, Rule):
        if check:
            _check_logits(output, tokens.shape)
        _apply_custom(chosen, job, output)
    elif check:
        try:
            _check_logits(output, tokens.shape)
        except ValueError:
            grid.masked_fill_(output.picked, job.mask_id)
            raise
    return output.picked.view(tokens.shape)


def readable(logits: torch.Tensor) -> torch.Tensor:
    """The logits in a form that the kernels read; a copy only for other float types or a strided vocabulary."""
    if not isinstance(logits, torch.Tensor) or not logits.is_floating_point():
        raise ValueError(f"logits must be a floating-point tensor, not {getattr(logits, 'dtype', type(logits))}")
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"logits must be [..., V] with a vocabulary V of at least 1, not {list(logits.shape)}")
    logits = logits.detach()
    if logits.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        logits = logits.float()
    return logits if logits.stride(-1) == 1 else logits.contiguous()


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


def _apply_custom(policy: Policy, job: SamplerInput, output: SamplerOutput) -> None:
    token, values, _ = output.read()
    picked = np.zeros(output.shape, bool)
    for row, flags in enumerate(picked):
        block = BlockScores(token[row], values[:, row])
        if masks := len(block.masked()):
            state = RowState(gen_length=len(flags), block_start=0, unmasked=len(flags) - masks, steps=0)
            flags[CustomSelector(policy).advance(block, state).picks] = True
    output.picked.copy_(torch.from_numpy(picked))
    job.write_back(output)
