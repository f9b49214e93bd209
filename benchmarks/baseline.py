"""The baseline: a plain eager forward and loop that do the work that the public decoders do.

Separate projections, logits for every position, a softmax over all of them, and one top-k a row. The dual cache
keeps unrotated keys and scores in float64, as Fast-dLLM's does.
"""

import torch
from torch.nn import functional


class PlainModel:
    def __init__(self, weights):
        self.arch, self.device = weights.arch, weights.device
        self.tensors = {name: weights.tensor(name) for name in weights.shapes}
        size = self.arch.head_dim
        frequencies = 1 / self.arch.rope_theta ** (torch.arange(0, size, 2, device=self.device).float() / size)
        angles = torch.outer(torch.arange(4096, device=self.device).float(), frequencies).repeat(1, 2)
        self.cos, self.sin = angles.cos(), angles.sin()

    def __call__(self, ids, cache=None, start=0):
        """An empty list as `cache` is filled. With a full one, `ids` are the tokens from `start` on."""
        x, end = functional.embedding(ids, self.weight("embedding")), start + ids.shape[1]
        for layer in range(self.arch.layers):
            normed = self.norm(x, "attention_norm", layer)
            q, k, v = (
                self.linear(normed, role, layer).unflatten(-1, (-1, self.arch.head_dim)).transpose(1, 2)
                for role in ("query", "key", "value")
            )
            if cache is not None and layer == len(cache):
                cache.append((k, v))
            elif cache is not None:
                cache[layer][0][:, :, start:end], cache[layer][1][:, :, start:end] = k, v
                k, v = cache[layer]
            q, k = self.rotate(q, start), self.rotate(k, 0)
            if self.arch.kv_heads < self.arch.heads:
                k, v = (each.repeat_interleave(self.arch.heads // self.arch.kv_heads, dim=1) for each in (k, v))
            x = x + self.linear(
                functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2), "out", layer
            )
            normed = self.norm(x, "mlp_norm", layer)
            gated = functional.silu(self.linear(normed, "gate", layer)) * self.linear(normed, "up", layer)
            x = x + self.linear(gated, "down", layer)
        return self.linear(self.norm(x, "final_norm"), "head")

    def weight(self, role, layer=0):
        return self.tensors[f"{self.arch.name(role, layer)}.weight"]

    def linear(self, x, role, layer=0):
        return functional.linear(x, self.weight(role, layer), self.tensors.get(f"{self.arch.name(role, layer)}.bias"))

    def norm(self, x, role, layer=0):
        wide = x.float()
        return self.weight(role, layer) * (wide * (wide.pow(2).mean(-1, keepdim=True) + self.arch.norm_eps).rsqrt()).to(
            x.dtype
        )

    def rotate(self, x, start):
        wide, at = x.float(), slice(start, start + x.shape[2])
        low, high = wide.chunk(2, dim=-1)
        return (wide * self.cos[at] + torch.cat([-high, low], dim=-1) * self.sin[at]).to(x.dtype)


@torch.no_grad()
def plain_decode(model, prompt, gen_length, block_length, k, mask_id, shift=0, dual_cache=False):
    """Commits the k most confident positions a step, and returns the answer."""
    tokens = functional.pad(prompt, (0, gen_length), value=mask_id)
    for start in range(prompt.shape[1], tokens.shape[1], block_length):
        end, cache = start + block_length, []
        while (tokens[:, start:end] == mask_id).any():
            first = start - shift if cache else 0
            window = tokens[:, first:end] if cache else tokens
            logits = model(window, cache, first) if dual_cache else model(window)
            if shift:
                logits = torch.cat([logits[:, :1], logits[:, :-1]], dim=1)
            candidates = logits.argmax(-1)
            probabilities = (logits.double() if dual_cache else logits).softmax(-1)
            confidence = probabilities.gather(-1, candidates[..., None])[..., 0]
            # Random weights may predict the mask itself, on which the public loops never end.
            candidates = candidates.masked_fill(candidates == mask_id, 0)[:, start - first : end - first]
            block = tokens[:, start:end]
            confidence = confidence[:, start - first : end - first].masked_fill(block != mask_id, -1)
            for row in range(len(tokens)):
                picks = confidence[row].topk(k).indices
                block[row, picks] = candidates[row, picks]
    return tokens[:, prompt.shape[1] :]
