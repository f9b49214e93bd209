"""Everything that differs between model families, one entry each. No other module tests a family's name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..options import DEFAULT_BLOCK_LENGTH, DEFAULT_POLICY
from ..utils.checks import one_of

# The config key that names the family, where `model_type` is shared by two.
FAMILY_KEY = "dlmfast_family"


@dataclass(frozen=True)
class Decoding:
    """How a family's answers are decoded. The defaults describe a model of no known family, such as BERT."""

    shift: int = 0  # 1 where row i of the logits predicts token i + 1
    # None is full attention. In a block-causal model a position sees its own block and the earlier ones, and the
    # blocks count from position 0 ("absolute") or from the end of the prompt ("prompt_end").
    block_grid: str | None = None
    block_length: int = DEFAULT_BLOCK_LENGTH
    sub_block_length: int | None = None  # the policy finishes parts of this length, from left to right
    policy: str = DEFAULT_POLICY
    # A block-causal model in which only the open block sees all of itself. In the prompt and the finished blocks a
    # token sees none after it, and its row predicts the next one.
    token_causal: bool = False
    square_mask: bool = False  # whether the official class takes its attention mask as bool [B, 1, T, T]

    @property
    def block_causal(self) -> bool:
        return self.block_grid is not None

    @property
    def cache(self) -> str | None:
        """The default cache. Only a block-causal model has one that changes no token."""
        return "exact" if self.block_causal else None

    def default_sub_block(self, asked_block_length: int | None) -> int | None:
        """A family's sub-blocks belong to its own block length: a caller who sets the block gets just that."""
        return self.sub_block_length if asked_block_length is None else None

    def grid_origin(self, prompt_length: int) -> int:
        """A position at which a block begins."""
        return 0 if self.block_grid == "absolute" else prompt_length


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]  # in lower case
    decoding: Decoding
    keys: Mapping[str, tuple[str, ...]]  # for each setting, the config keys that may hold it; the first set one counts
    absent: Mapping[str, Any]  # the official class's value for a key that the config omits
    implemented: Mapping[str, Any]  # keys that change the arithmetic, with the one value that we implement
    names: Mapping[str, str]  # for each role, the official module's name, with {} for the layer and the expert
    biased: tuple[str, ...] = ()  # the roles that have a bias
    rope_in_fp32: bool = False  # otherwise queries and keys are rotated in the model's dtype
    mask_token: str | None = None  # for a config without mask_token_id
    end_tokens: tuple[str, ...] = ()  # end an answer, besides the end-of-text, end-of-turn and padding tokens
    has_diffusion_generate: bool = False  # whether the official class has Dream's sampler as a method
    template_defaults: Mapping[str, Any] = field(default_factory=dict)  # variables that its authors give the template
    # These tell two families of one model_type apart: a word in the checkpoint's name, or the start of its class's.
    variant: str | None = None
    architecture: str | None = None
    softmax_router: bool = False  # otherwise a mixture of experts has LLaDA2.0's sigmoid, groups and bias
    yarn: bool = False  # whether RoPE may be scaled by YaRN
    always_tied: bool = False  # whether a config that ties the head overrules a head that is stored
    draft_adapter: str | None = None  # the folder of a LoRA that is meant for drafting passes only


def _under(prefix: str, **modules: str) -> dict[str, str]:
    return {role: f"{prefix}.{name}" for role, name in modules.items()}


LLADA = Family(
    model_types=("llada",),
    decoding=Decoding(),
    keys={
        "hidden_size": ("d_model",),
        "layers": ("n_layers",),
        "heads": ("n_heads",),
        "kv_heads": ("n_kv_heads", "n_heads"),
        "intermediate_size": ("mlp_hidden_size",),
        "mlp_ratio": ("mlp_ratio",),
        "vocab": ("embedding_size", "vocab_size"),
        "tied_head": ("weight_tying",),
    },
    absent={
        "rms_norm_eps": 1e-5,
        "weight_tying": True,
        "block_type": "sequential",
        "activation_type": "swiglu",
        "layer_norm_type": "default",
        "rope": False,
    },
    implemented={
        "block_type": "llama",
        "block_group_size": 1,
        "activation_type": "silu",
        "layer_norm_type": "rms",
        **dict.fromkeys(["layer_norm_with_affine", "rope", "rope_full_precision"], True),
        **dict.fromkeys(["multi_query_attention", "alibi", "include_bias", "include_qkv_bias"], False),
        **dict.fromkeys(["bias_for_layer_norm", "attention_layer_norm", "input_emb_norm", "scale_logits"], False),
    },
    names={
        **_under("model.transformer", embedding="wte", final_norm="ln_f", head="ff_out"),
        **_under("model.transformer.blocks.{}", query="q_proj", key="k_proj", value="v_proj", out="attn_out"),
        **_under("model.transformer.blocks.{}", gate="ff_proj", up="up_proj", down="ff_out"),
        **_under("model.transformer.blocks.{}", attention_norm="attn_norm", mlp_norm="ff_norm"),
    },
    rope_in_fp32=True,
)

_LLAMA_KEYS = {
    "hidden_size": ("hidden_size",),
    "layers": ("num_hidden_layers",),
    "heads": ("num_attention_heads",),
    "kv_heads": ("num_key_value_heads", "num_attention_heads"),
    "intermediate_size": ("intermediate_size",),
    "vocab": ("vocab_size",),
    "tied_head": ("tie_word_embeddings",),
}
_MLP = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
_LLAMA_NAMES_BUT_ATTENTION = {
    "embedding": "model.embed_tokens",
    "final_norm": "model.norm",
    "head": "lm_head",
    **_under("model.layers.{}", attention_norm="input_layernorm", mlp_norm="post_attention_layernorm"),
    **_under("model.layers.{}.mlp", **_MLP),
}

DREAM = Family(
    model_types=("dream",),
    decoding=Decoding(shift=1, square_mask=True),
    keys=_LLAMA_KEYS,
    absent={"rms_norm_eps": 1e-6},
    implemented={"hidden_act": "silu"},
    names={
        **_LLAMA_NAMES_BUT_ATTENTION,
        **_under("model.layers.{}.self_attn", query="q_proj", key="k_proj", value="v_proj", out="o_proj"),
    },
    biased=("query", "key", "value"),
    end_tokens=("<|dlm_pad|>",),  # DiffuCoder, a fine-tune of this family, fills the rest of an answer with it
    has_diffusion_generate=True,
)

FAST_DLLM_V2 = replace(
    DREAM,
    model_types=("fast_dllm_qwen",),
    decoding=Decoding(1, "absolute", block_length=32, sub_block_length=8, policy="threshold:threshold=0.9"),
    keys={**_LLAMA_KEYS, "head_dim": ("head_dim",), "block_length": ("bd_size",)},
    implemented={"hidden_act": "silu", "use_sliding_window": False},
    mask_token="|<MASK>|",
    end_tokens=("<|endoftext|>",),
    has_diffusion_generate=False,
)

# SDAR and TraDo: Qwen3's layers.
SDAR = replace(
    FAST_DLLM_V2,
    model_types=("sdar",),
    decoding=Decoding(block_grid="absolute", block_length=4, policy="threshold:threshold=0.9"),
    keys={**_LLAMA_KEYS, "head_dim": ("head_dim",), "block_length": ("block_size",)},
    implemented={**FAST_DLLM_V2.implemented, "attention_bias": False},
    names={**DREAM.names, **_under("model.layers.{}.self_attn", query_norm="q_norm", key_norm="k_norm")},
    biased=(),
    mask_token="<|MASK|>",
)

QWEN3_MDLM = replace(
    SDAR,
    model_types=("a2d-qwen3",),
    decoding=Decoding(block_length=32, policy="topk:k=1"),
    keys={**_LLAMA_KEYS, "head_dim": ("head_dim",)},
    mask_token="<|mask|>",
    template_defaults={"enable_thinking": False},
    variant="mdlm",
)

QWEN3_BD3LM = replace(QWEN3_MDLM, decoding=replace(QWEN3_MDLM.decoding, block_grid="prompt_end"), variant="bd3lm")

LLADA2 = Family(
    model_types=("llada2_moe", "llada2_moe_veomni"),
    decoding=Decoding(block_grid="absolute", block_length=32, policy="threshold:threshold=0.95"),
    keys={
        **_LLAMA_KEYS,
        "head_dim": ("head_dim",),
        "rotary_share": ("partial_rotary_factor",),
        "experts": ("num_experts",),
        "experts_per_token": ("num_experts_per_tok",),
        "expert_groups": ("n_group",),
        "groups_per_token": ("topk_group",),
        "expert_size": ("moe_intermediate_size",),
        "expert_scale": ("routed_scaling_factor",),
        "shared_experts": ("num_shared_experts",),
        "dense_layers": ("first_k_dense_replace",),
    },
    absent={
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "use_bias": True,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
        "first_k_dense_replace": 0,
    },
    implemented={
        "hidden_act": "silu",
        "use_qk_norm": True,
        **dict.fromkeys(["use_qkv_bias", "use_bias", "use_sliding_window"], False),
    },
    names={
        **_LLAMA_NAMES_BUT_ATTENTION,
        "embedding": "model.word_embeddings",
        "router": "model.layers.{}.mlp.gate",
        **_under("model.layers.{}.attention", qkv="query_key_value", out="dense"),
        **_under("model.layers.{}.attention", query_norm="query_layernorm", key_norm="key_layernorm"),
        **_under("model.layers.{}.mlp.experts.{}", **{f"expert_{role}": name for role, name in _MLP.items()}),
        **_under("model.layers.{}.mlp.shared_experts", **{f"shared_{role}": name for role, name in _MLP.items()}),
    },
    mask_token="<|mask|>",
    end_tokens=("<|endoftext|>",),
)

LLADA2_1 = replace(LLADA2, decoding=replace(LLADA2.decoding, policy="edit"), variant="llada2.1")

ILLADA = Family(
    model_types=("illada",),
    decoding=Decoding(block_length=32, policy="topk:k=1"),
    keys={**_LLAMA_KEYS, "head_dim": ("head_dim",)},
    absent={"rms_norm_eps": 1e-5},
    implemented={"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "layer_norm_eps": None},
    names=DREAM.names,
    mask_token="<[MASK]>",
    always_tied=True,
)

NEMOTRON = Family(
    model_types=("nemotron_labs_diffusion",),
    decoding=Decoding(block_grid="prompt_end", block_length=32, policy="threshold:threshold=0.9", token_causal=True),
    keys=SDAR.keys,
    absent={"rms_norm_eps": 1e-5},
    implemented={
        "hidden_act": "silu",
        "dlm_paradigm": "bidirectional",
        "sliding_window": None,
        **dict.fromkeys(["attention_bias", "mlp_bias"], False),
    },
    names={role: name.replace("model.", "encoder.") for role, name in DREAM.names.items()} | {"head": "diffusion_head"},
    mask_token="<SPECIAL_100>",
    yarn=True,
    draft_adapter="linear_spec_lora",
)

_SOFTMAX_EXPERTS = {"experts": ("num_experts",), "experts_per_token": ("num_experts_per_tok",)}

SDAR_MOE = replace(
    SDAR,
    model_types=("sdar_moe",),
    keys={**SDAR.keys, **_SOFTMAX_EXPERTS, "expert_size": ("moe_intermediate_size",), "normalize": ("norm_topk_prob",)},
    implemented={**SDAR.implemented, "mlp_only_layers": [], "decoder_sparse_step": 1},
    names={
        **SDAR.names,
        **{role: name for role, name in LLADA2.names.items() if role.startswith(("router", "expert_"))},
    },
    softmax_router=True,
)

LLADA_MOE = Family(
    model_types=("llada",),
    decoding=Decoding(),
    keys={
        **_LLAMA_KEYS,
        **_SOFTMAX_EXPERTS,
        "intermediate_size": ("expert_intermediate_size",),
        "expert_size": ("expert_intermediate_size",),
        "expert_layers": ("moe_layer_freq",),
    },
    absent={"rms_norm_eps": 1e-5, "qk_layernorm": False},
    implemented={
        "hidden_act": "silu",
        "qk_layernorm": True,
        "moe_router_score_function": "softmax",
        **dict.fromkeys(["attention_bias", "moe_router_enable_expert_bias", "shared_expert_intermediate_size"], False),
    },
    names=SDAR_MOE.names,
    mask_token="<|mask|>",
    end_tokens=("<|endoftext|>",),
    architecture="lladamoe",
    softmax_router=True,
)

FAMILIES = {
    "llada": LLADA,
    "dream": DREAM,
    "sdar": SDAR,
    "llada2": LLADA2,
    "a2d-qwen3-mdlm": QWEN3_MDLM,
    "a2d-qwen3-bd3lm": QWEN3_BD3LM,
    "fast-dllm-v2": FAST_DLLM_V2,
    "llada2.1": LLADA2_1,
    "illada": ILLADA,
    "nemotron": NEMOTRON,
    "llada-moe": LLADA_MOE,
    "sdar-moe": SDAR_MOE,
}

# LLaDA2.2 has 2.0's model_type and weights, but routes whole blocks, and inserts and deletes tokens.
_LLADA2_2_KEYS = ("expert_capacity", "delete_token_id", "split_token_id")


def families_of(model_type: object) -> list[str]:
    return [name for name, family in FAMILIES.items() if str(model_type).lower() in family.model_types]


def family_of(config: Mapping[str, Any], *checkpoint_names: str) -> str | None:
    """The name of the config's family, or None. Where two share a model_type, the class or the name decides."""
    candidates = families_of(config.get("model_type"))
    if (named := config.get(FAMILY_KEY)) is not None:
        one_of("family", named, FAMILIES)
        if named not in candidates:
            raise ValueError(f"family {named!r} does not fit a checkpoint of model_type {config.get('model_type')!r}")
        return named
    if len(candidates) < 2:
        return next(iter(candidates), None)
    classes = str(config.get("architectures")).lower()
    if found := [each for each in candidates if (start := FAMILIES[each].architecture) and f"'{start}" in classes]:
        return found[0]
    for name in _names(config, checkpoint_names):
        found = [each for each in candidates if (word := FAMILIES[each].variant) and word in name.lower()]
        if len(found) == 1:
            return found[0]
        if found:
            break  # as in "mdlm-to-bd3lm", where the names that follow would tell the model it started from
    if plain := [each for each in candidates if not (FAMILIES[each].variant or FAMILIES[each].architecture)]:
        return plain[0]
    raise ValueError(
        f"model_type {config['model_type']!r} may be {' or '.join(candidates)}, which attend differently, and the "
        f'checkpoint\'s name does not say which; pass family= (--family), or set "{FAMILY_KEY}" in its config'
    )


def refuse_unsupported(config: Mapping[str, Any], *checkpoint_names: str) -> None:
    if "llada2" not in families_of(config.get("model_type")):
        return
    signs = [f"its config has {key}" for key in _LLADA2_2_KEYS if config.get(key) is not None]
    if config.get(FAMILY_KEY) is None:
        named = [name for name in _names(config, checkpoint_names) if "llada2.2" in name.lower()]
        signs += [f"it is named {name}; if that is wrong, pass family= (--family)" for name in named]
    if signs:
        raise ValueError(f"LLaDA2.2 is not supported, and this checkpoint seems to be one: {signs[0]}")


def _names(config: Mapping[str, Any], checkpoint_names: tuple[str, ...]) -> tuple[str, ...]:
    return *checkpoint_names, str(config.get("_name_or_path")).rstrip("/").rpartition("/")[2]
