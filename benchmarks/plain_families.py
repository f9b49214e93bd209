"""A plain eager model, and loops that do the work of each family's upstream sampler. They are not its code."""

import torch
from torch.nn import functional

from dlmfast.ops.interface import Backend


class PlainModel:
    """Separate projections, repeated KV heads, a mask tensor, and logits at every position."""

    def __init__(self, weights, ours, stored):
        """`stored` gives, for each layer of ours, the layer of `weights` that it is."""
        self.arch, self.layers, self.stored, self.mask_id = ours.arch, ours.layers, stored, ours.arch.vocab - 1
        self.tensors = {name: weights.tensor(name) for name in weights.shapes if ".experts." not in name}

    def __call__(self, ids, block_length, past=()):
        """Logits, and each layer's keys and values. `past` holds those of the tokens before `ids`.

        Without a `block_length`, the tokens see all of each other.
        """
        arch, start = self.arch, past[0][0].shape[1] if past else 0
        positions = torch.arange(start + len(ids))
        blocks = positions // (block_length or len(positions))
        mask = blocks[start:, None] >= blocks if arch.decoding.block_causal and block_length else None
        frequencies = arch.rope_theta ** (-torch.arange(0, arch.rotary_dim, 2) / arch.rotary_dim)
        frequencies = arch.yarn.stretch(frequencies, arch.rope_theta) if arch.yarn else frequencies
        angles = torch.outer(positions[start:], frequencies).repeat(1, 2)
        x, present, turn = self.weight("embedding")[ids], [], (angles.cos(), angles.sin())
        for layer in range(arch.layers):
            q, k, v = self.heads(self.norm(x, "attention_norm", layer), layer)
            if arch.has("query_norm"):
                q, k = self.norm(q, "query_norm", layer), self.norm(k, "key_norm", layer)
            q, k = self.rotate(q, *turn), self.rotate(k, *turn)
            q = q * arch.yarn.query_scales(positions[start:])[:, None] if arch.yarn else q
            if past:
                k, v = torch.cat([past[layer][0], k], 1), torch.cat([past[layer][1], v], 1)
            present.append((k, v))
            k, v = (each.repeat_interleave(arch.heads // arch.kv_heads, 0)[None] for each in (k, v))
            attended = functional.scaled_dot_product_attention(q[None], k, v, mask)[0].transpose(0, 1).flatten(1)
            x = x + functional.linear(attended, self.weight("out", layer))
            x = x + self.feed_forward(self.norm(x, "mlp_norm", layer), layer)
        head = self.weight("embedding" if arch.tied_head else "head")
        return functional.linear(self.norm(x, "final_norm", 0), head), present

    def weight(self, role, layer=0):
        return self.tensors[f"{self.arch.name(role, self.stored[layer])}.weight"]

    def norm(self, x, role, layer):
        return self.weight(role, layer) * (x * (x.pow(2).mean(-1, keepdim=True) + self.arch.norm_eps).rsqrt())

    def heads(self, x, layer):
        arch = self.arch
        if arch.has("qkv"):
            sizes = [heads * arch.head_dim for heads in (arch.heads, arch.kv_heads, arch.kv_heads)]
            parts = functional.linear(x, self.weight("qkv", layer)).split(sizes, 1)
        else:
            parts = [functional.linear(x, self.weight(role, layer)) for role in ("query", "key", "value")]
        return [part.unflatten(1, (-1, arch.head_dim)).transpose(0, 1) for part in parts]

    def rotate(self, x, cos, sin):
        turned, rest = x[..., : cos.shape[1]], x[..., cos.shape[1] :]
        low, high = turned.chunk(2, -1)
        return torch.cat([turned * cos + torch.cat([-high, low], -1) * sin, rest], -1)

    def feed_forward(self, x, layer):
        def mlp(rows, gate, up, down):
            return functional.linear(functional.silu(functional.linear(rows, gate)) * functional.linear(rows, up), down)

        experts, mixture = self.layers[layer].experts, self.arch.mixture
        roles = [("shared_" if experts else "") + role for role in ("gate", "up", "down")]
        out = mlp(x, *(self.weight(role, layer) for role in roles)) if self.arch.has(roles[0]) else 0
        if experts is None:
            return out
        counts = mixture.expert_groups, mixture.groups_per_token, mixture.experts_per_token
        if mixture.softmax:
            weights, chosen = (x @ experts.router.T).softmax(1).topk(mixture.experts_per_token)
            weights = weights / weights.sum(1, keepdim=True) if mixture.normalize else weights
        else:
            chosen, weights = Backend().route(x @ experts.router.T, experts.router_bias, *counts, mixture.scale)
        # Upstream also groups the tokens, and runs each chosen expert once.
        order = chosen.flatten().argsort()
        groups = x[order // chosen.shape[1]].split(chosen.flatten().bincount().tolist())
        outputs = [
            mlp(rows, *experts.gate_up[e].chunk(2), experts.down[e]) for e, rows in enumerate(groups) if len(rows)
        ]
        return out + (torch.cat(outputs)[order.argsort()].unflatten(0, chosen.shape) * weights[..., None]).sum(1)


def commit(block, candidates, confidence, mask_id, k):
    """Fills the `k` most confident masks of the block, in place."""
    masked = block == mask_id
    picks = confidence.masked_fill(~masked, -1).topk(min(k, int(masked.sum()))).indices
    block[picks] = candidates[picks]


def predictions(logits, mask_id):
    # Random weights may predict the mask itself, on which a loop would never end.
    candidates = logits[:, :mask_id].argmax(1)
    return candidates, logits.softmax(1).gather(1, candidates[:, None])[:, 0]


def uncached(model, tokens, starts, size, k):
    """Under full attention each step runs the whole sequence. LLaDA2.0 runs all of it up to the block's end."""
    for start in starts:
        block = tokens[start : start + size]
        while (block == model.mask_id).any():
            logits = model(tokens[: start + size] if model.arch.decoding.block_causal else tokens, size)[0]
            candidates, confidence = (each[start : start + size] for each in predictions(logits, model.mask_id))
            commit(block, candidates, confidence, model.mask_id, k)


def cache_for_each_block(model, tokens, starts, size, k):
    """bd3lm runs all that lies before a block once, and then the block alone, on a copy of that cache."""
    for start in starts:
        block, past = tokens[start : start + size], model(tokens[:start], size)[1]
        while (block == model.mask_id).any():
            logits = model(block, size, [(keys.clone(), values.clone()) for keys, values in past])[0]
            commit(block, *predictions(logits, model.mask_id), model.mask_id, k)


def growing_cache(model, tokens, starts, size, k):
    """SDAR and Nemotron store each finished block by a pass of its own. Nemotron's gives the next one's first token."""
    causal = model.arch.decoding.token_causal
    logits, past = model(tokens[: starts[0]], 1 if causal else size)
    for start in starts:
        block = tokens[start : start + size]
        if causal:
            block[0] = logits[-1, : model.mask_id].argmax()
        while (block == model.mask_id).any():
            commit(block, *predictions(model(block, None, past)[0], model.mask_id), model.mask_id, k)
        logits, past = model(block, 1 if causal else size, past)


def editing(model, tokens, starts, size, steps):
    """LLaDA2.1 has no cache. With both thresholds at 0, each step rewrites the whole block."""
    for start in starts:
        block = tokens[start : start + size]
        for _ in range(steps):
            candidates, _ = predictions(model(tokens[: start + size], size)[0][start:], model.mask_id)
            if torch.equal(candidates, block):
                break
            block.copy_(candidates)


def speculating(model, tokens, starts, size, _):
    logits, past = model(tokens[: starts[0]], 1)
    answer = [int(logits[-1, : model.mask_id].argmax())]
    while len(answer) < len(tokens) - starts[0]:
        block = torch.tensor([answer[-1]] + [model.mask_id] * (size - 1))
        block[1:] = model(block, None, past)[0][1:, : model.mask_id].argmax(1)
        logits, past = model(block, 1, past)
        checked = logits[:, : model.mask_id].argmax(1)
        answer += checked[: 1 + int((checked[:-1] == block[1:]).cumprod(0).sum())].tolist()
        past = [tuple(each[:, : starts[0] + len(answer) - 1] for each in layer) for layer in past]
    tokens[starts[0] :] = torch.tensor(answer[: len(tokens) - starts[0]])
