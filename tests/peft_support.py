"""PEFT models with random adapters, over the tiny checkpoints."""

import json
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

# The settings of a LoraConfig, besides `tied` for the base model and `vocab` for a resized one.
ADAPTERS = [
    {"r": 4, "lora_alpha": 16},
    {"target_modules": "all-linear", "use_rslora": True},
    {"rank_pattern": {"down_proj": 2}, "alpha_pattern": {"layers.1.self_attn.q_proj": 32}},
    {"use_dora": True, "layers_to_transform": [0]},
    {"target_modules": r".*\.[kv]_proj", "bias": "all", "modules_to_save": ["norm", "lm_head"]},
    {"target_modules": ["q_proj"], "lora_bias": True, "lora_alpha": 20},
    {"target_modules": ["embed_tokens", "lm_head"]},
    {"vocab": 520},
    {"vocab": 506, "modules_to_save": ["embed_tokens", "lm_head"]},
    {"vocab": 520, "trainable_token_indices": [7, 515]},
    {"tied": True, "target_modules": ["embed_tokens"]},
    {"tied": True, "target_modules": ["lm_head"]},
    {"tied": True, "modules_to_save": ["embed_tokens"]},
    {"tied": True, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    {"tied": True, "target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    {"tied": True, "trainable_token_indices": {"embed_tokens": [7, 9]}},
    {"tied": True, "trainable_token_indices": {"embed_tokens": [7, 9], "lm_head": [3]}},
    {"tied": True, "trainable_token_indices": [7, 9], "target_modules": ["lm_head"]},
    {"tied": True, "vocab": 520},
]


def dream_as_qwen2(base, vocab=None):
    """Qwen2 without its causal mask is Dream."""
    config = json.loads((base / "config.json").read_text())
    sizes = {key: value for key, value in config.items() if key.startswith(("num_", "rope_t", "rms", "tie"))}
    sizes |= {key: config[key] for key in ("hidden_size", "intermediate_size", "vocab_size")}
    torch.manual_seed(0)
    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**sizes, attn_implementation="eager"))
    model.load_state_dict(load_file(base / "model.safetensors"), strict=not sizes["tie_word_embeddings"])
    if vocab:
        model.resize_token_embeddings(vocab, mean_resizing=False)
    return model


def adapt(model, name="default", **settings):
    if unknown := set(settings) - set(peft.LoraConfig.__dataclass_fields__):
        pytest.skip(f"peft {peft.__version__} has no {unknown}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config = peft.LoraConfig(**{"target_modules": ["q_proj", "down_proj"], **settings})
        return train_step(peft.get_peft_model(model, config, name).eval())


def train_step(model):
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def full_attention(model, ids):
    return model(ids, attention_mask=torch.zeros(1, 1, ids.shape[1], ids.shape[1])).logits.detach()
