"""Benchmarks of `score` and of a whole decision. The baselines do what the public decoders do."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import torch

from ..ops import backends
from ..ops.buffers import SamplerInput
from ..ops.interface import Backend
from ..sampling import policies
from ..sampling.api import score
from ..sampling.policies.base import BasePolicy
from ..sampling.policy_state import PolicyState
from ..sampling.scores import BlockScores
from .comparison import Comparison

MASK_ID = 0
BLOCK = 256  # more rows than this are a batch of blocks


def torch_score(logits: torch.Tensor, dtype: torch.dtype | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """Token and confidence only: in the logits' dtype as LLaDA and DiCo, or in float64 as Fast-dLLM."""
    token = logits.argmax(-1, keepdim=True)
    return token[..., 0], logits.to(dtype or logits.dtype).softmax(-1).gather(-1, token)[..., 0]


def compare_score(
    rows: int, vocab: int, dtype: torch.dtype, device: torch.device, compiled: bool = False, every_backend: bool = False
) -> Comparison:
    logits, backend = _logits(rows, vocab, dtype, device), _backend(device)
    variants: dict[str, Callable[[], object]] = {
        "dlmfast": lambda: score(logits, backend.name, check=False),
        "read": _read(logits),
        "torch": lambda: torch_score(logits),
        "torch float64": lambda: torch_score(logits, torch.float64),
    }
    if device.type == "cuda":
        target = torch.empty_like(logits)
        variants["copy"] = lambda: target.copy_(logits)
    if compiled:
        variants["torch.compile"] = _compiled(logits)
    if every_backend:
        variants["dlmfast torch"] = lambda: score(logits, "torch", check=False)
    if every_backend and backend.name == "cpu":
        from .. import _native
        from ..ops.cpu import CpuBackend

        for simd in _native.simd_targets()[1:]:
            variants[f"dlmfast {simd}"] = functools.partial(CpuBackend(simd).decide, SamplerInput(logits))
    return Comparison("score", _facts(logits, backend), variants, device)


def compare_decision(
    policy: str, rows: int, vocab: int, dtype: torch.dtype, device: torch.device, masked_share: float = 0.5
) -> Comparison:
    """From logits to committed tokens, with `masked_share` of each block still masked."""
    logits, backend = _logits(rows, vocab, dtype, device), _backend(device)
    masked = torch.arange(logits.shape[1], device=device).expand(logits.shape[:2]) % round(1 / masked_share) == 0
    tokens = torch.where(masked, MASK_ID, 1)
    chosen, inputs = policies.resolve(policy), SamplerInput(logits, MASK_ID)
    # With `source` in place of `tokens` nothing is written back, so every call has the same work to do.
    inputs = dataclasses.replace(inputs, source=dataclasses.replace(inputs, tokens=tokens).sources())
    variants: dict[str, Callable[[], object]] = {"dlmfast": _decision(backend, inputs, chosen)}
    if chosen.device_rule is not None:
        uniform = torch.full(inputs.shape, 0.7, dtype=torch.float64, device=device)
        variants["dlmfast sampled"] = _decision(
            backend, dataclasses.replace(inputs, scale=1 / 0.8, uniform=uniform), chosen
        )
    else:
        token, values, _ = backend.decide(inputs).read()
        variants["dlmfast select alone"] = _host_step(backend, chosen, BlockScores(token[0], values[:, 0]), logits[0])
        variants["dlmfast score alone"] = lambda: backend.decide(inputs)

    def commit(token: torch.Tensor, confidence: torch.Tensor) -> torch.Tensor:
        confidence = confidence.masked_fill(~masked, -1)
        return torch.where((confidence > 0.9) | (confidence == confidence.amax(-1, keepdim=True)), token, tokens)

    def masked_only() -> torch.Tensor:
        token, confidence = torch_score(logits[masked])
        return commit(
            tokens.masked_scatter(masked, token), logits.new_zeros(inputs.shape).masked_scatter(masked, confidence)
        )

    variants["torch"] = lambda: commit(*torch_score(logits))
    variants["torch float64"] = lambda: commit(*torch_score(logits, torch.float64))
    variants["torch, masked rows"] = masked_only
    facts = {**_facts(logits, backend), "policy": policy, "masked_share": masked_share}
    return Comparison("decision", facts, variants, device)


def _decision(backend: Backend, inputs: SamplerInput, policy: BasePolicy) -> Callable[[], object]:
    if policy.device_rule is None:
        token, values, _ = backend.decide(inputs).read()
        blocks = [BlockScores(token[row], values[:, row]) for row in range(len(token))]
        steps = [_host_step(backend, policy, *row) for row in zip(blocks, inputs.logits, strict=True)]
        return lambda: (backend.decide(inputs).read(), [step() for step in steps])
    on_device = functools.partial(backend.decide, inputs, policy.device_rule)
    if not inputs.logits.is_cuda:
        return on_device
    from ..engine.graphs import capture

    with torch.cuda.device(inputs.logits.device):
        return capture(on_device, None, torch.cuda.Stream())


def _host_step(backend: Backend, policy: BasePolicy, scores: BlockScores, logits: torch.Tensor) -> Callable[[], object]:
    """One step of a policy that runs on the host. For DiCo it is a block's first step, which costs the most."""
    answer, state = np.where(scores.token >= 0, MASK_ID, 1), PolicyState(policy, backend, MASK_ID)
    step = functools.partial(PolicyState.step, scores=scores, answer=answer, block_start=0, steps=0, logits=logits)
    random = np.random.default_rng(0)
    if policy.logits_blocks:
        step(state, random=random)  # so that the timed step has a previous pass for its KL
    return lambda: step(state.copy(), random=random)


def _backend(device: torch.device) -> Backend:
    # By name, so that a missing kernel is an error here and not a slow figure.
    return backends.resolve("triton" if device.type == "cuda" else "cpu", device)


def _logits(rows: int, vocab: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Noise with one raised token a row, so that confidences run from low to high."""
    generator = torch.Generator(device).manual_seed(0)
    logits = torch.empty((rows, vocab), dtype=dtype, device=device).normal_(0, 2, generator=generator)
    raised = torch.randint(1, vocab, (rows, 1), generator=generator, device=device)
    logits.scatter_(1, raised, torch.empty_like(raised, dtype=dtype).uniform_(8, 20, generator=generator))
    return logits.view(-1, min(rows, BLOCK), vocab)


def _read(logits: torch.Tensor) -> Callable[[], object]:
    """The speed limit: a sum of the same bytes. They are taken as fp32, which torch sums at memory speed."""
    words = logits.flatten()[: logits.numel() // 2 * 2].view(torch.float32)
    return words.sum


def _for_compiler(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`torch_score` as plain reductions. On a CPU they compile to code several times as fast as softmax and argmax."""
    x, vocab = logits.float(), logits.shape[-1]
    best = x.amax(-1, keepdim=True)
    ids = torch.arange(vocab, dtype=torch.int32, device=x.device)
    return torch.where(x == best, ids, vocab).amin(-1), 1 / (x - best).exp().sum(-1)


def _compiled(logits: torch.Tensor) -> Callable[[], object]:
    torch.compiler.reset()  # past a few shapes of one function, torch would quietly run it eagerly
    return functools.partial(torch.compile(_for_compiler, dynamic=False), logits)


def _facts(logits: torch.Tensor, backend: Backend) -> dict[str, object]:
    sizes = {"rows": logits.shape[0] * logits.shape[1], "vocab": logits.shape[2], "bytes": logits.nbytes}
    return {**sizes, "dtype": str(logits.dtype).removeprefix("torch."), "backend": backend.name}
