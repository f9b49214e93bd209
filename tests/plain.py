"""A plain LLaDA and Dream, written apart from dlmfast's, with the official classes' module names and habits."""

import json
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from support import CHECKPOINTS
from torch import nn


class Config(SimpleNamespace):
    def to_dict(self):
        return dict(vars(self))

    def get(self, name, default=None):
        return getattr(self, name, default)


class Plain(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.config = Config(**json.loads((CHECKPOINTS / name / "config.json").read_text()))
        self.dream, self.batches = name == "dream-tiny", []
        weights = {k: v for file in (CHECKPOINTS / name).glob("*.safetensors") for k, v in load_file(file).items()}
        for key, weight in weights.items():
            *parents, leaf, kind = key.split(".")
            holder = self
            for part in parents:
                if not hasattr(holder, part):
                    holder.add_module(part, nn.Module())
                holder = getattr(holder, part)
            if kind == "bias":
                continue
            if leaf in ("wte", "embed_tokens"):
                holder.add_module(leaf, nn.Embedding(*weight.shape))
            elif weight.ndim == 1:
                holder.add_module(leaf, nn.RMSNorm(len(weight), self.config.rms_norm_eps))
            else:
                holder.add_module(leaf, nn.Linear(*weight.shape[::-1], bias=key.replace("weight", "bias") in weights))
        self.load_state_dict(weights)
        self.eval()

    def parts(self):
        if self.dream:
            layers = [
                (b.input_layernorm, b.self_attn, b.self_attn.o_proj, b.post_attention_layernorm, b.mlp.gate_proj,
                 b.mlp.up_proj, b.mlp.down_proj)
                for _, b in sorted(self.model.layers.named_children())
            ]  # fmt: skip
            return self.model.embed_tokens, layers, self.model.norm, self.lm_head
        root = self.model.transformer
        blocks = [block for _, block in sorted(root.blocks.named_children())]
        layers = [(b.attn_norm, b, b.attn_out, b.ff_norm, b.ff_proj, b.up_proj, b.ff_out) for b in blocks]
        return root.wte, layers, root.ln_f, root.ff_out

    def run(self, ids, mask=None, frozen=None, live=slice(None)):
        """Logits, and each layer's keys and values. With `frozen`, those stand in outside the `live` positions."""
        self.batches.append(tuple(ids.shape))
        embedding, layers, final_norm, head = self.parts()
        angles = torch.outer(torch.arange(ids.shape[1]), self.config.rope_theta ** (-torch.arange(8) / 8))
        turn = torch.polar(torch.ones_like(angles), angles).to(ids.device)

        def rotate(x):
            z = torch.complex(*x.chunk(2, dim=-1)) * turn
            return torch.cat([z.real, z.imag], dim=-1)

        x, kept = embedding(ids), []
        for index, (norm1, attention, out, norm2, gate, up, down) in enumerate(layers):
            projections = (attention.q_proj, attention.k_proj, attention.v_proj)
            q, k, v = (each(norm1(x)).unflatten(-1, (-1, 16)).transpose(1, 2) for each in projections)
            kv = torch.stack([rotate(k), v])
            if frozen is not None:
                kv, fresh = frozen[index].clone(), kv
                kv[..., live, :] = fresh[..., live, :]
            kept.append(kv)
            k, v = kv.repeat_interleave(4 // k.shape[1], dim=2)
            x = x + out(nn.functional.scaled_dot_product_attention(rotate(q), k, v, mask).transpose(1, 2).flatten(2))
            x = x + down(nn.functional.silu(gate(norm2(x))) * up(norm2(x)))
        return head(final_norm(x)), kept


class OfficialLlada(Plain):
    """Before October 2025 the official class accepted attention_mask and dropped it."""

    def __init__(self, honours_mask):
        super().__init__("llada-tiny")
        self.honours_mask = honours_mask

    def forward(self, input_ids, inputs_embeds=None, attention_mask=None):
        assert inputs_embeds is None
        mask = attention_mask[:, None, None] == 1 if self.honours_mask and attention_mask is not None else None
        return SimpleNamespace(logits=self.run(input_ids, mask)[0])


class OfficialDream(Plain):
    def __init__(self):
        super().__init__("dream-tiny")

    def forward(self, input_ids, attention_mask=None, position_ids=None):
        assert attention_mask is None or (attention_mask.dtype, attention_mask.ndim) == (torch.bool, 4)
        return SimpleNamespace(logits=self.run(input_ids, attention_mask)[0])


class Cached:
    """The cache's definition as a callable for one row: whole passes, with stale keys and values swapped in."""

    def __init__(self, name, mode, prompt_length, block_length):
        self.model, self.mode, self.start, self.block_length = Plain(name), mode, prompt_length, block_length
        self.config, self.block = self.model.config, None

    def __call__(self, ids):
        first = int((ids[0, self.start :] == self.config.mask_token_id).nonzero()[0])
        block = self.start + first // self.block_length * self.block_length
        if block != self.block:
            self.block = block
            logits, self.frozen = self.model.run(ids)
            return logits
        live = slice(max(block - self.model.dream, 0), block + self.block_length if self.mode == "dual" else None)
        return self.model.run(ids, frozen=self.frozen, live=live)[0]
