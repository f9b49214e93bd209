"""The races for `score` and for a whole decision. The rivals do what the public decoders do."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import torch

from .. import backends, policies
from ..backends.base import Backend
from ..backends.ops import score
from ..policies.base import RowState
from ..policies.dico import Dico
from ..policies.rules import Rule
from ..scoring.buffers import SamplerInput
from ..scoring.scores import BlockScores
from .comparison import Comparison

MASK_ID = 0
BLOCK = 256  # more rows than this are a batch of blocks


def torch_score(logits: torch.Tensor, dtype: torch.dtype | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """Token and confidence only: in the logits' dtype as LLaDA and DiCo, or in float64 as Fast-dLLM."""
    token = logits.argmax(-1, keepdim=True)
    return token[..., 0], logits.to(dtype or logits.dtype).softmax(-1).gather(-1, token)[..., 0]


def score_race(
    rows: int, vocab: int, dtype: torch.dtype, device: torch.device, compiled: bool = False, every_backend: bool = False
) -> Comparison:
    logits, backend = _logits(rows, vocab, dtype, device), _backend(device)
    contenders: dict[str, Callable[[], object]] = {
        "dlmfast": lambda: score(logits, backend.name, check=False),
        "read": _read(logits),
        "torch": lambda: torch_score(logits),
        "torch float64": lambda: torch_score(logits, torch.float64),
    }
    if device.type == "cuda":
        target = torch.empty_like(logits)
        contenders["copy"] = lambda: target.copy_(logits)
    if compiled:
        contenders["torch.compile"] = _compiled(logits)
    if every_backend:
        contenders["dlmfast torch"] = lambda: score(logits, "torch", check=False)
    if every_backend and backend.name == "cpu":
        from .. import _native
        from ..backends.cpu import CpuBackend

        for simd in _native.simd_targets()[1:]:
            contenders[f"dlmfast {simd}"] = functools.partial(CpuBackend(simd).decide, SamplerInput(logits))
    return Comparison("score", _facts(logits, backend), contenders, device)


def decision_race(
    policy: str, rows: int, vocab: int, dtype: torch.dtype, device: torch.device, masked_share: float = 0.5
) -> Comparison:
    """From logits to committed tokens, with `masked_share` of each block still masked."""
    logits, backend = _logits(rows, vocab, dtype, device), _backend(device)
    masked = torch.arange(logits.shape[1], device=device).expand(logits.shape[:2]) % round(1 / masked_share) == 0
    tokens = torch.where(masked, MASK_ID, 1)
    chosen, job = policies.resolve(policy), SamplerInput(logits, MASK_ID)
    # As in the loop, where the tokens live on the host: the decision does not consume its own input.
    job = dataclasses.replace(job, source=dataclasses.replace(job, tokens=tokens).sources())
    contenders: dict[str, Callable[[], object]] = {"dlmfast": _decision(backend, job, chosen)}
    if isinstance(chosen, Rule):
        uniform = torch.full(job.shape, 0.7, dtype=torch.float64, device=device)
        contenders["dlmfast sampled"] = _decision(
            backend, dataclasses.replace(job, temperature=0.8, uniform=uniform), chosen
        )
    elif isinstance(chosen, Dico):
        token, values, _ = backend.decide(job).read()
        contenders["dlmfast select alone"] = lambda: _advance(backend, chosen, BlockScores(token[0], values[:, 0]))
        contenders["dlmfast score alone"] = lambda: backend.decide(job)

    def commit(token: torch.Tensor, confidence: torch.Tensor) -> torch.Tensor:
        confidence = confidence.masked_fill(~masked, -1)
        return torch.where((confidence > 0.9) | (confidence == confidence.amax(-1, keepdim=True)), token, tokens)

    def masked_only() -> torch.Tensor:
        token, confidence = torch_score(logits[masked])
        return commit(
            tokens.masked_scatter(masked, token), logits.new_zeros(job.shape).masked_scatter(masked, confidence)
        )

    contenders["torch"] = lambda: commit(*torch_score(logits))
    contenders["torch float64"] = lambda: commit(*torch_score(logits, torch.float64))
    contenders["torch, masked rows"] = masked_only
    facts = {**_facts(logits, backend), "policy": policy, "masked_share": masked_share}
    return Comparison("decision", facts, contenders, device)


def _decision(backend: Backend, job: SamplerInput, policy: object) -> Callable[[], object]:
    def stateful() -> object:
        token, values, _ = backend.decide(job).read()
        return [_advance(backend, policy, BlockScores(token[row], values[:, row])) for row in range(len(token))]

    if not isinstance(policy, Rule):
        return stateful
    one_step = functools.partial(backend.decide, job, policy)
    if not job.logits.is_cuda:
        return one_step
    from ..engine.graphs import capture

    with torch.cuda.device(job.logits.device):
        return capture(one_step, None, torch.cuda.Stream())


def _advance(backend: Backend, policy: object, block: BlockScores) -> object:
    """A block's first step, which seeds and grows zones, and so is DiCo's dearest."""
    assert isinstance(policy, Dico)
    return backend.dico(policy).select(block, RowState(len(block.token), 0, 0, 0))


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
    """The ceiling: a sum of the same bytes. They are taken as fp32, which torch sums at memory speed."""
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
