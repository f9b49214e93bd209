"""The newer families on a CPU, against plain eager loops that do the work of their upstream samplers.

Each model has a share of the real one's layers, and the same share of its vocabulary, so the ratios carry over.
"""

import dataclasses
import functools
import itertools

import pytest
import torch
from torch.nn import functional

import dlmfast
from dlmfast.bench.comparison import Comparison
from dlmfast.models.synthetic import LLADA2_MINI, QWEN3_06B, RandomWeights
from dlmfast.models.transformer import Transformer
from dlmfast.ops.interface import Backend

CPU = torch.device("cpu")
PROMPT, BLOCK = 128, 32
QWEN3_LAYERS, LLADA2_LAYERS = 7, 4
TINY = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 96, "vocab_size": 300, "mask_token_id": 299}

pytestmark = pytest.mark.usefixtures("on_a_cpu")


@functools.lru_cache(maxsize=1)
def models(family, tiny):
    """Our model and the plain one, in fp32."""
    if family == "llada2":
        share, config = LLADA2_LAYERS / 20, LLADA2_MINI | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    else:
        share, config = QWEN3_LAYERS / 28, QWEN3_06B | {"num_hidden_layers": QWEN3_LAYERS, "dlmfast_family": family}
    vocab = int(config["vocab_size"] * share)
    config = config | {"vocab_size": vocab, "mask_token_id": vocab - 1}
    if tiny:
        config |= TINY | ({"moe_intermediate_size": 8} if family == "llada2" else {})
    weights = RandomWeights(config, CPU, torch.float32)
    model = Transformer(config, weights)
    if family == "llada2":
        # A layer's experts take 3.2 GB, far more than any cache holds. So one layer can stand for them all.
        model.layers = torch.nn.ModuleList([model.layers[0]] * LLADA2_LAYERS)
        model.arch = dataclasses.replace(model.arch, layers=LLADA2_LAYERS)
    return model, PlainModel(weights, model)


class PlainModel:
    """Separate projections, repeated KV heads, a mask tensor, and logits at every position."""

    def __init__(self, weights, ours):
        self.arch, self.stored_layers, self.experts = ours.arch, weights.arch.layers, ours.layers[0].experts
        self.tensors = {name: weights.tensor(name) for name in weights.shapes if ".experts." not in name}

    def __call__(self, ids, block_length, past=()):
        """Logits, and each layer's keys and values. `past` holds those of the tokens before `ids`."""
        arch, start = self.arch, past[0][0].shape[1] if past else 0
        positions = torch.arange(start + len(ids))
        blocks = positions // block_length
        mask = blocks[start:, None] >= blocks if arch.decoding.block_causal else None
        frequencies = arch.rope_theta ** (-torch.arange(0, arch.rotary_dim, 2) / arch.rotary_dim)
        angles = torch.outer(positions[start:], frequencies).repeat(1, 2)
        x, present, turn = self.weight("embedding")[ids], [], (angles.cos(), angles.sin())
        for layer in range(arch.layers):
            q, k, v = self.heads(self.norm(x, "attention_norm", layer), layer)
            q, k = (
                self.rotate(self.norm(q, "query_norm", layer), *turn),
                self.rotate(self.norm(k, "key_norm", layer), *turn),
            )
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
        return self.tensors[f"{self.arch.name(role, layer % self.stored_layers)}.weight"]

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

        prefix, experts, mixture = "shared_" if self.experts else "", self.experts, self.arch.mixture
        out = mlp(x, *(self.weight(prefix + role, layer) for role in ("gate", "up", "down")))
        if experts is None:
            return out
        counts = mixture.expert_groups, mixture.groups_per_token, mixture.experts_per_token
        chosen, weights = Backend().route(x @ experts.router.T, experts.router_bias, *counts, mixture.scale)
        # Upstream also groups the tokens, and runs each chosen expert once.
        order = chosen.flatten().argsort()
        groups = x[order // chosen.shape[1]].split(chosen.flatten().bincount().tolist())
        outputs = [
            mlp(rows, *experts.gate_up[e].chunk(2), experts.down[e]) for e, rows in enumerate(groups) if len(rows)
        ]
        return out + (torch.cat(outputs)[order.argsort()].unflatten(0, chosen.shape) * weights[..., None]).sum(1)


@torch.no_grad()
def plain_decode(model, prompt, gen_length, k):
    """mdlm runs the whole sequence at each step, and LLaDA2.0 all of it up to the block's end.

    bd3lm runs all that lies before a block once, and then the block alone, on a copy of that cache.
    """
    decoding, mask_id = model.arch.decoding, model.arch.vocab - 1
    tokens = functional.pad(prompt, (0, gen_length), value=mask_id)
    for start in range(len(prompt), len(tokens), BLOCK):
        block = tokens[start : start + BLOCK]
        past = model(tokens[:start], BLOCK)[1] if decoding.block_grid == "prompt_end" else ()
        while (block == mask_id).any():
            if past:
                logits = model(block, BLOCK, [(keys.clone(), values.clone()) for keys, values in past])[0]
            elif decoding.block_causal:
                logits = model(tokens[: start + BLOCK], BLOCK)[0][start:]
            else:
                logits = model(tokens, BLOCK)[0]
            # Random weights may predict the mask itself, on which the loop would never end.
            candidates = logits[:, :mask_id].argmax(1)
            confidence = logits.softmax(1).gather(1, candidates[:, None])[:, 0]
            own = slice(None) if decoding.block_causal else slice(start, start + BLOCK)
            picks = confidence[own].masked_fill(block != mask_id, -1).topk(k).indices
            block[picks] = candidates[own][picks]
    return tokens[len(prompt) :]


@pytest.mark.parametrize(
    ("family", "k"), [("a2d-qwen3-mdlm", 8), ("a2d-qwen3-bd3lm", 4), ("a2d-qwen3-bd3lm", 1), ("llada2", 8)]
)
def test_against_the_upstream_loop(run_comparison, tiny, family, k):
    (model, plain), prompt, answers = models(family, tiny), torch.arange(PROMPT), {}

    def ours():
        answers["ours"] = dlmfast.decode(model, prompt, 2 * BLOCK, BLOCK, f"topk:k={k}", stop_at_eos=False).tokens[0]

    def upstream():
        answers["plain"] = plain_decode(plain, prompt, 2 * BLOCK, k)

    facts = {"case": "decode", "family": family, "layers": model.arch.layers, "tokens_a_step": k}
    comparison = Comparison("families", facts, {"dlmfast": ours, "upstream loop": upstream}, CPU, rounds=2)
    run_comparison(comparison, warm_up=False)  # the best of the rounds leaves out the cold one
    assert torch.equal(answers["ours"], answers["plain"])


def test_a_step_after_a_long_prompt(run_comparison, tiny):
    """Only attention should take longer. Each call times one step inside a block."""
    model, _ = models("a2d-qwen3-bd3lm", tiny)

    def stepper(length):
        engine = dlmfast.Engine(model, batch_size=1)
        prompt = list(itertools.islice(itertools.cycle(range(PROMPT)), length))
        engine.add(prompt, gen_length=32 * BLOCK, policy="topk:k=1", stop_at_eos=False)
        engine.step()
        return engine.step

    variants = {f"prompt {length}": stepper(length) for length in (PROMPT, 8 * PROMPT)}
    run_comparison(Comparison("families", {"case": "step", "layers": model.arch.layers}, variants, CPU, rounds=9))
