"""The `torch` back end: the definition, in float64, that the kernels are tested against."""

from __future__ import annotations

import math
from types import ModuleType

import torch

from ..policies import rules
from ..policies.dico import Dico
from ..policies.rules import Rule
from ..scoring.buffers import SamplerInput, SamplerOutput
from ..scoring.scores import BAD_LOGITS, BLANK, NOT_MASKED, BlockScores
from . import paths_reference
from .token_classes import TokenClasses, score_classes

# Logits widened at a time, so that the float64 temporaries stay small. A GPU needs larger pieces to stay busy.
PIECE = {"cpu": 1 << 16, "cuda": 1 << 22}
# Logits sorted at a time. Sorting needs about 30 bytes for each.
SORT_PIECE = 1 << 22


class TorchBackend:
    name = "torch"

    def decide(self, inputs: SamplerInput, rule: Rule | None = None) -> SamplerOutput:
        device = inputs.logits.device
        output = SamplerOutput.empty(inputs.shape, device)
        output.token.fill_(NOT_MASKED)
        for plane, blank in zip(output.values, BLANK, strict=True):
            plane.fill_(blank)
        source = inputs.sources()
        masked = (source >= 0).nonzero()
        for piece in masked.split(max(1, PIECE[device.type] // inputs.logits.shape[-1])):
            at = piece.unbind(1)
            output.token[at], output.values[:, at[0], at[1]] = score(inputs.logits[at[0], source[at]], inputs, at)

        if rule is not None:
            token, values, _ = output.read()
            picked = torch.zeros(inputs.shape, dtype=torch.bool, device="cpu")
            for row, flags in enumerate(picked.numpy()):
                block = BlockScores(token[row], values[:, row])
                flags[rules.select(rule, block, block.masked())] = True
            output.picked.copy_(picked)
            inputs.write_back(output)
        return output

    def truncate(self, logits: torch.Tensor, filters: torch.Tensor) -> None:
        vocab = logits.shape[1]
        rows = max(1, SORT_PIECE // vocab)
        for piece, own in zip(logits.split(rows), filters.split(rows), strict=True):
            scale, top_p, top_k = own[:, :1].float(), own[:, 1:2].float(), own[:, 2:].clamp(max=vocab).long()
            top = piece.topk(int(top_k.max())).values
            total = ((piece - top[:, :1]) * scale).exp_().sum(-1, keepdim=True)
            running = ((top - top[:, :1]) * scale).exp_().cumsum(-1, dtype=torch.float64)
            count = torch.where(top_p > 1, vocab, (running <= top_p * total).sum(-1, keepdim=True)) + 1
            last = top.gather(-1, count.minimum(top_k) - 1)
            # Of the tokens that tie with the last one kept, the lowest ids fill the places that top-p has left.
            places = torch.where(count > top_k, vocab, count - (top > last).sum(-1, keepdim=True))
            tied = piece == last
            piece.masked_fill_((piece < last) | (tied & (tied.cumsum(-1, dtype=torch.int32) > places)), -math.inf)

    def kl(self, p: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
        rows = max(1, PIECE[p.device.type] // p.shape[1])
        return torch.cat([kl(*pieces) for pieces in zip(p.split(rows), q.split(rows), strict=True)])

    def score_classes(
        self, logits: torch.Tensor, rows: torch.Tensor, classes: TokenClasses, scale: float
    ) -> torch.Tensor:
        return score_classes(logits, rows, classes, scale)

    def paths(self) -> ModuleType:
        return paths_reference

    def dico(self, params: Dico) -> Dico:
        return params


def kl(p: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    log_p, log_q = p.double().log_softmax(-1), q.double().log_softmax(-1)
    gap = log_p - log_q
    # A token that p rules out adds nothing. One that q alone rules out adds +inf, however unlikely it is.
    terms = torch.where(gap == math.inf, gap, log_p.exp() * gap).masked_fill_(log_p == -math.inf, 0)
    return terms.sum(-1).clamp_(min=0).float()


def score(
    logits: torch.Tensor, inputs: SamplerInput, at: tuple[torch.Tensor, ...]
) -> tuple[torch.Tensor, torch.Tensor]:
    """[n, V] logits of the inputs's positions `at` -> tokens [n], and values [4, n]."""
    logits = logits.to(torch.float64, copy=True)
    if (banned := inputs.banned.table(logits)) is not None:
        logits.masked_fill_(banned, -math.inf)
    allowed = logits.clone()
    if inputs.mask_id >= 0:
        allowed[:, inputs.mask_id] = -math.inf
    best, token = allowed.max(-1, keepdim=True)
    margin = best - allowed.scatter(-1, token, -math.inf).amax(-1, keepdim=True)
    bad = ~best.isfinite() | ~logits.amax(-1, keepdim=True).isfinite()

    if inputs.uniform is not None:
        scale = inputs.scales()[at[0], None]
        running = ((allowed - best) * scale).exp().cumsum(-1)
        drawn = (running <= inputs.uniform[at][:, None] * running[:, -1:]).sum(-1, keepdim=True)
        token = torch.where(scale > 0, drawn, token)
    if inputs.given is not None:
        given = inputs.given[at][:, None]
        token = torch.where(given == NOT_MASKED, token, given)
    bad |= (token < 0) | (token >= logits.shape[-1])
    token = token.masked_fill(bad, 0)

    # The other tokens, measured from their own largest, so that they never underflow however sure the token is.
    own = logits.gather(-1, token)
    peak = logits.scatter_(-1, token, -math.inf).amax(-1, keepdim=True).clamp(min=-1e300)
    distance = logits.sub_(peak).clamp_(min=-100)
    weight = distance.exp()
    mass = weight.sum(-1, keepdim=True)
    log_odds = own - peak - mass.log()
    confidence, doubt = log_odds.sigmoid(), (-log_odds).sigmoid()
    entropy_of_others = mass.log() - weight.mul_(distance).sum(-1, keepdim=True) / mass
    entropy = torch.special.entr(confidence) + torch.special.entr(doubt) + doubt * entropy_of_others
    values = torch.cat([confidence, margin, entropy, log_odds], dim=1)
    return token.masked_fill(bad, BAD_LOGITS)[:, 0], values.masked_fill(bad, math.nan).float().T
