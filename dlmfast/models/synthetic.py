"""Models with random weights, for checks and benchmarks where the real ones are too large to fetch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .architecture import read_architecture
from .int8_linear import Int8Linear
from .linear import Linear
from .transformer import Transformer


def llada_config(width: int, layers: int, heads: int, mlp_width: int, vocab: int) -> dict[str, Any]:
    sizes = {"d_model": width, "n_layers": layers, "n_heads": heads, "mlp_hidden_size": mlp_width, "vocab_size": vocab}
    arithmetic = {"block_type": "llama", "activation_type": "silu", "layer_norm_type": "rms", "weight_tying": False}
    return {"model_type": "llada", **sizes, **arithmetic, "rope": True, "rope_theta": 5e5, "mask_token_id": vocab - 1}


def dream_config(width: int, layers: int, heads: int, kv_heads: int, mlp_width: int, vocab: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": mlp_width, "vocab_size": vocab}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "rope_theta": 1e6}
    return {"model_type": "Dream", **sizes, **attention, "mask_token_id": vocab - 1}


LLADA_8B = llada_config(4096, 32, 32, 12288, 126464)
DREAM_7B = dream_config(3584, 28, 28, 4, 18944, 152064)


class RandomWeights:
    """Each tensor depends on its name alone, so two models built from one config on one device are the same."""

    def __init__(self, config: dict[str, Any], device: torch.device, dtype: torch.dtype, int8: bool = False) -> None:
        self.arch = read_architecture(config)
        self.shapes, self.device, self.dtype = self.arch.shapes(), device, dtype
        self.int8 = int8

    def tensor(self, name: str) -> torch.Tensor:
        shape = self.shapes[name]
        generator = torch.Generator(self.device).manual_seed(list(self.shapes).index(name))
        values = torch.randn(shape, generator=generator, device=self.device)
        if len(shape) == 1:
            values = values * 0.1 + name.endswith(".weight")
        elif name != f"{self.arch.name('embedding')}.weight":
            # Sharp attention and a sharp head make the positions differ, so that few decisions are near a tie.
            sharp = name == f"{self.arch.name('head')}.weight" or ".q_proj." in name
            values *= (3 if sharp else 1) / shape[1] ** 0.5
        return values.to(self.dtype)

    def vector(self, name: str) -> torch.Tensor:
        return self.tensor(f"{name}.weight")

    def embedding(self, name: str) -> nn.Module:
        return nn.Embedding.from_pretrained(self.tensor(f"{name}.weight"))

    def linear(self, names: Sequence[str]) -> nn.Module:
        biased = f"{names[0]}.bias" in self.shapes
        bias = torch.cat([self.tensor(f"{name}.bias") for name in names]) if biased else None
        weight = torch.cat([self.tensor(f"{name}.weight") for name in names])
        return Int8Linear(weight, bias, self.dtype) if self.int8 else Linear(weight, bias)


def random_model(
    config: dict[str, Any], device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32, int8: bool = False
) -> Transformer:
    return Transformer(config, RandomWeights(config, torch.device(device), dtype, int8))
