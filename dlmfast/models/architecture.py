"""Reads a LLaDA or Dream config, and refuses every value whose arithmetic we do not implement."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..utils.checks import integer, real

FAMILIES = ("llada", "dream")

# Field: (the official class's value when it is absent, the values that we implement).
_OFF = (False, (False, None))
_LLADA_FIXED: dict[str, tuple[Any, tuple[Any, ...]]] = {
    "block_type": ("sequential", ("llama",)),
    "block_group_size": (1, (1,)),
    "activation_type": ("swiglu", ("silu",)),
    "layer_norm_type": ("default", ("rms",)),
    "layer_norm_with_affine": (True, (True,)),
    "rope": (False, (True,)),
    "rope_full_precision": (True, (True,)),
    "multi_query_attention": _OFF,
    "alibi": _OFF,
    "include_bias": _OFF,
    "include_qkv_bias": _OFF,
    "bias_for_layer_norm": _OFF,
    "attention_layer_norm": _OFF,
    "input_emb_norm": _OFF,
    "scale_logits": _OFF,
}
_DREAM_FIXED: dict[str, tuple[Any, tuple[Any, ...]]] = {"hidden_act": ("silu", ("silu",))}
_BOTH_FIXED: dict[str, tuple[Any, tuple[Any, ...]]] = {
    "clip_qkv": (None, (None,)),
    "partial_rotary_factor": (1, (1, None)),
    "quantization_config": (None, (None,)),
}

# Role: the module's name in (LLaDA, Dream).
_NAMES = {
    "embedding": ("model.transformer.wte", "model.embed_tokens"),
    "attention_norm": ("model.transformer.blocks.{}.attn_norm", "model.layers.{}.input_layernorm"),
    "query": ("model.transformer.blocks.{}.q_proj", "model.layers.{}.self_attn.q_proj"),
    "key": ("model.transformer.blocks.{}.k_proj", "model.layers.{}.self_attn.k_proj"),
    "value": ("model.transformer.blocks.{}.v_proj", "model.layers.{}.self_attn.v_proj"),
    "out": ("model.transformer.blocks.{}.attn_out", "model.layers.{}.self_attn.o_proj"),
    "mlp_norm": ("model.transformer.blocks.{}.ff_norm", "model.layers.{}.post_attention_layernorm"),
    "gate": ("model.transformer.blocks.{}.ff_proj", "model.layers.{}.mlp.gate_proj"),
    "up": ("model.transformer.blocks.{}.up_proj", "model.layers.{}.mlp.up_proj"),
    "down": ("model.transformer.blocks.{}.ff_out", "model.layers.{}.mlp.down_proj"),
    "final_norm": ("model.transformer.ln_f", "model.norm"),
    "head": ("model.transformer.ff_out", "lm_head"),
}


@dataclass(frozen=True)
class Architecture:
    family: str
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    intermediate_size: int
    vocab: int
    norm_eps: float
    rope_theta: float
    tied_head: bool

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.heads

    def name(self, role: str, layer: int = 0) -> str:
        """The official name of the module with this role."""
        return _NAMES[role][FAMILIES.index(self.family)].format(layer)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor of a checkpoint."""
        width, kv, mlp = self.hidden_size, self.kv_heads * self.head_dim, self.intermediate_size
        per_layer = {
            "attention_norm": (width,),
            "query": (width, width),
            "key": (kv, width),
            "value": (kv, width),
            "out": (width, width),
            "mlp_norm": (width,),
            "gate": (mlp, width),
            "up": (mlp, width),
            "down": (width, mlp),
        }
        shapes: dict[str, tuple[int, ...]] = {f"{self.name('embedding')}.weight": (self.vocab, width)}
        for layer in range(self.layers):
            for role, shape in per_layer.items():
                shapes[f"{self.name(role, layer)}.weight"] = shape
                if self.family == "dream" and role in ("query", "key", "value"):
                    shapes[f"{self.name(role, layer)}.bias"] = shape[:1]
        shapes[f"{self.name('final_norm')}.weight"] = (width,)
        if not self.tied_head:
            shapes[f"{self.name('head')}.weight"] = (self.vocab, width)
        return shapes


def family_of(model_type: object) -> str | None:
    return str(model_type).lower() if str(model_type).lower() in FAMILIES else None


def read_architecture(config: Mapping[str, Any]) -> Architecture:
    family = family_of(config.get("model_type"))
    if family is None:
        raise ValueError(f"model_type {config.get('model_type')!r} is neither LLaDA nor Dream")
    _refuse_unimplemented(config, _LLADA_FIXED if family == "llada" else _DREAM_FIXED)

    def size(field: str, otherwise: str | None = None) -> int:
        field = otherwise if otherwise and config.get(field) is None else field
        return integer(f"the config's {field}", config.get(field), least=1)

    if family == "llada":
        width, layers, heads = size("d_model"), size("n_layers"), size("n_heads")
        kv_heads, vocab = size("n_kv_heads", "n_heads"), size("embedding_size", "vocab_size")
        mlp_width = width * size("mlp_ratio") if config.get("mlp_hidden_size") is None else size("mlp_hidden_size")
        eps, tied = config.get("rms_norm_eps", 1e-5), config.get("weight_tying", True)
    else:
        width, layers, heads = size("hidden_size"), size("num_hidden_layers"), size("num_attention_heads")
        kv_heads, vocab = size("num_key_value_heads", "num_attention_heads"), size("vocab_size")
        mlp_width = size("intermediate_size")
        eps, tied = config.get("rms_norm_eps", 1e-6), config.get("tie_word_embeddings", False)
    if width % (2 * heads) or heads % kv_heads:
        raise ValueError(f"the config's width {width}, {heads} heads and {kv_heads} KV heads do not divide evenly")
    if config.get("head_dim") not in (None, width // heads):
        raise _unimplemented("head_dim", config["head_dim"], width // heads)
    eps = real("the config's rms_norm_eps", eps, ends="[)")
    return Architecture(family, width, layers, heads, kv_heads, mlp_width, vocab, eps, _rope_theta(config), bool(tied))


def _refuse_unimplemented(config: Mapping[str, Any], fixed: Mapping[str, tuple[Any, tuple[Any, ...]]]) -> None:
    # The MoE checkpoints share their family's model_type, so only their extra fields give them away.
    experts = [f"{field}={value!r}" for field, value in config.items() if value and _is_moe(field, value)]
    if experts:
        raise ValueError(f"mixture-of-experts (MoE) models are not implemented; the config has {', '.join(experts)}")
    for field, (default, implemented) in {**fixed, **_BOTH_FIXED}.items():
        if config.get(field, default) not in implemented:
            raise _unimplemented(field, config.get(field, default), implemented[0])


def _is_moe(field: str, value: Any) -> bool:
    return "expert" in field or "moe" in (str(value) if field == "architectures" else field).lower()


def _rope_theta(config: Mapping[str, Any]) -> float:
    theta = config.get("rope_theta", 10000.0)
    # transformers 5 saves plain RoPE as a mapping under one of these names.
    for field in ("rope_scaling", "rope_parameters"):
        if (settings := config.get(field)) is None:
            continue
        if not isinstance(settings, Mapping) or {**settings, "rope_theta": 0} != {
            "rope_type": "default",
            "rope_theta": 0,
        }:
            raise _unimplemented(field, settings, None)
        theta = settings.get("rope_theta", theta)
    return real("the config's rope_theta", theta, ends="()")


def _unimplemented(field: str, value: Any, implemented: Any) -> ValueError:
    return ValueError(f"the config's {field}={value!r} is not implemented; only {implemented!r} is")
