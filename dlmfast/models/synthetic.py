"""Models with random weights, for checks and benchmarks where the real ones are too large to fetch."""

from __future__ import annotations

from typing import Any

import torch

from .architecture import read_architecture
from .families import FAMILIES, FAMILY_KEY
from .transformer import Transformer
from .weights import Weights


def llada_config(width: int, layers: int, heads: int, mlp_width: int, vocab: int) -> dict[str, Any]:
    sizes = {"d_model": width, "n_layers": layers, "n_heads": heads, "mlp_hidden_size": mlp_width, "vocab_size": vocab}
    arithmetic = {"block_type": "llama", "activation_type": "silu", "layer_norm_type": "rms", "weight_tying": False}
    return {"model_type": "llada", **sizes, **arithmetic, "rope": True, "rope_theta": 5e5, "mask_token_id": vocab - 1}


def dream_config(width: int, layers: int, heads: int, kv_heads: int, mlp_width: int, vocab: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": mlp_width, "vocab_size": vocab}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "rope_theta": 1e6}
    return {"model_type": "Dream", **sizes, **attention, "mask_token_id": vocab - 1}


def qwen3_config(
    family: str, width: int, layers: int, heads: int, kv_heads: int, head_dim: int, mlp_width: int, vocab: int
) -> dict[str, Any]:
    """For the families whose config has Qwen3's keys."""
    kind = {"model_type": FAMILIES[family].model_types[0], FAMILY_KEY: family, "head_dim": head_dim}
    return dream_config(width, layers, heads, kv_heads, mlp_width, vocab) | kind


def llada2_config(
    width: int, layers: int, heads: int, kv_heads: int, mlp_width: int, vocab: int, experts: int, expert_width: int
) -> dict[str, Any]:
    """From the second layer on, a token takes the shared expert and two others."""
    mixture = {"num_experts": experts, "moe_intermediate_size": expert_width, "num_shared_experts": 1}
    routing = {"first_k_dense_replace": 1, "num_experts_per_tok": 2, "n_group": 4, "topk_group": 2}
    kind = {"model_type": "llada2_moe", "rope_theta": 6e5, "rms_norm_eps": 1e-6, "use_bias": False}
    return dream_config(width, layers, heads, kv_heads, mlp_width, vocab) | mixture | routing | kind


LLADA_8B = llada_config(4096, 32, 32, 12288, 126464)
DREAM_7B = dream_config(3584, 28, 28, 4, 18944, 152064)
QWEN3_06B = qwen3_config("a2d-qwen3-bd3lm", 1024, 28, 16, 8, 128, 3072, 151936) | {"tie_word_embeddings": True}
SDAR_4B = qwen3_config("sdar", 2560, 36, 32, 8, 128, 9728, 151936)
SDAR_8B = qwen3_config("sdar", 4096, 36, 32, 8, 128, 12288, 151936)
FAST_DLLM_V2_7B = DREAM_7B | {"model_type": "Fast_dLLM_Qwen"}
LLADA2_MINI = llada2_config(2048, 20, 16, 4, 5120, 157184, experts=256, expert_width=512) | {
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
}
NEMOTRON_8B = qwen3_config("nemotron", 4096, 34, 32, 8, 128, 14336, 131072) | {
    "rope_parameters": {
        **{"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16384},
        **{"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
    }
}
ILLADA_8B = qwen3_config("illada", 4096, 32, 32, 8, 128, 14336, 155136) | {"tie_word_embeddings": True}
LLADA_MOE_7B = qwen3_config("llada-moe", 2048, 16, 16, 16, 128, 1024, 157184) | {
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "expert_intermediate_size": 1024,
    "qk_layernorm": True,
}
SDAR_30B = qwen3_config("sdar-moe", 2048, 48, 32, 4, 128, 6144, 151936) | {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}


class RandomWeights(Weights):
    """Each tensor depends on its name alone, so two models built from one config on one device are the same."""

    def __init__(self, config: dict[str, Any], device: torch.device, dtype: torch.dtype, int8: bool = False) -> None:
        self.arch = read_architecture(config)
        self.shapes, self.device, self.dtype = self.arch.shapes(), device, dtype
        self.quantize = "int8" if int8 else None
        self.seeds = {name: seed for seed, name in enumerate(self.shapes)}

    def tensor(self, name: str) -> torch.Tensor:
        shape = self.shapes[name]
        generator = torch.Generator(self.device).manual_seed(self.seeds[name])
        values = torch.randn(shape, generator=generator, device=self.device)
        # Sharp attention and a sharp head make the positions differ, so that few decisions are near a tie.
        head = f"{self.arch.name('embedding' if self.arch.tied_head else 'head')}.weight"
        if name.endswith("expert_bias"):
            values *= 0.01  # a trained router spreads its tokens over all experts
        elif len(shape) == 1:
            values = values * 0.1 + name.endswith(".weight")
        elif name == head or name != f"{self.arch.name('embedding')}.weight":
            values *= (3 if name == head or ".q_proj." in name else 1) / shape[1] ** 0.5
        return values.to(self.dtype)


def random_model(
    config: dict[str, Any], device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32, int8: bool = False
) -> Transformer:
    return Transformer(config, RandomWeights(config, torch.device(device), dtype, int8))
