"""The definitions, in float64, of a position's scores and of the KL divergence."""

from __future__ import annotations

import math

import torch

from .buffers import BAD_LOGITS, NOT_MASKED, SamplerInput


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


def kl(p: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    log_p, log_q = p.double().log_softmax(-1), q.double().log_softmax(-1)
    gap = log_p - log_q
    # A token that p rules out adds nothing. One that q alone rules out adds +inf, however unlikely it is.
    terms = torch.where(gap == math.inf, gap, log_p.exp() * gap).masked_fill_(log_p == -math.inf, 0)
    return terms.sum(-1).clamp_(min=0).float()
