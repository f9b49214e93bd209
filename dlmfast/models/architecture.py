"""Reads a config into sizes and tensor shapes, and refuses every value whose arithmetic we do not implement."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..utils.checks import integer, real
from ..utils.limits import MAX_LAYERS, MAX_TENSORS
from .families import FAMILIES, Decoding, Family, family_of, refuse_unsupported
from .yarn import YARN_KEYS, Yarn

_NEVER_IMPLEMENTED = {"clip_qkv": None}
_MLP = ("gate", "up", "down")


@dataclass(frozen=True)
class Mixture:
    """A mixture of experts (MoE): a router sends each token to a few of `experts` small MLPs."""

    experts: int
    experts_per_token: int
    expert_size: int
    softmax: bool = False  # the router takes the likeliest experts; otherwise it ranks sigmoids, in groups, with a bias
    normalize: bool = True  # whether a token's weights are made to sum to 1
    expert_groups: int = 1
    groups_per_token: int = 1
    shared_experts: int = 0  # every token also goes through one MLP as wide as this many experts
    dense_layers: int = 0  # the first layers, which have one ordinary MLP
    scale: float = 1.0


@dataclass(frozen=True)
class Architecture:
    family: str
    decoding: Decoding
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int  # RoPE turns this many of a head's first channels
    intermediate_size: int
    vocab: int
    norm_eps: float
    rope_theta: float
    yarn: Yarn | None
    tied_head: bool
    mixture: Mixture | None

    def has(self, role: str) -> bool:
        return role in FAMILIES[self.family].names

    def name(self, role: str, layer: int = 0, expert: int = 0) -> str:
        """The official name of the module with this role."""
        return FAMILIES[self.family].names[role].format(layer, expert)

    def mixture_at(self, layer: int) -> Mixture | None:
        return self.mixture if self.mixture and layer >= self.mixture.dense_layers else None

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor of a checkpoint."""
        shapes: dict[str, tuple[int, ...]] = {f"{self.name('embedding')}.weight": (self.vocab, self.hidden_size)}
        for layer in range(self.layers):
            for role, shape in self._layer_shapes(layer).items():
                shapes[f"{self.name(role, layer)}.weight"] = shape
                if role in FAMILIES[self.family].biased:
                    shapes[f"{self.name(role, layer)}.bias"] = shape[:1]
            if mixture := self.mixture_at(layer):
                shapes[f"{self.name('router', layer)}.weight"] = (mixture.experts, self.hidden_size)
                if not mixture.softmax:
                    shapes[f"{self.name('router', layer)}.expert_bias"] = (mixture.experts,)
                for expert in range(mixture.experts):
                    for role, shape in self._mlp_shapes("expert_", mixture.expert_size).items():
                        shapes[f"{self.name(role, layer, expert)}.weight"] = shape
        shapes[f"{self.name('final_norm')}.weight"] = (self.hidden_size,)
        if not self.tied_head:
            shapes[f"{self.name('head')}.weight"] = (self.vocab, self.hidden_size)
        return shapes

    def _layer_shapes(self, layer: int) -> dict[str, tuple[int, ...]]:
        hidden, queries, keys = self.hidden_size, self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes: dict[str, tuple[int, ...]] = {
            "attention_norm": (hidden,),
            "query": (queries, hidden),
            "key": (keys, hidden),
            "value": (keys, hidden),
            "qkv": (queries + 2 * keys, hidden),
            "query_norm": (self.head_dim,),
            "key_norm": (self.head_dim,),
            "out": (hidden, queries),
            "mlp_norm": (hidden,),
        }
        if mixture := self.mixture_at(layer):
            if mixture.shared_experts:
                shapes |= self._mlp_shapes("shared_", mixture.expert_size * mixture.shared_experts)
        else:
            shapes |= self._mlp_shapes("", self.intermediate_size)
        return {role: shape for role, shape in shapes.items() if self.has(role)}

    def _mlp_shapes(self, prefix: str, size: int) -> dict[str, tuple[int, ...]]:
        return {
            prefix + role: (self.hidden_size, size) if role == "down" else (size, self.hidden_size) for role in _MLP
        }


class _Settings:
    """A config, read through its family's keys."""

    def __init__(self, config: Mapping[str, Any], family: Family) -> None:
        self.values, self.keys = {**family.absent, **config}, family.keys

    def key(self, setting: str) -> str | None:
        """The config key that gives the setting, or None if it is not given."""
        return next((key for key in self.keys.get(setting, ()) if self.values.get(key) is not None), None)

    def size(self, setting: str, least: int = 1) -> int:
        key = self.key(setting) or self.keys[setting][-1]
        return integer(f"the config's {key}", self.values.get(key), least=least)

    def number(self, key: str, ends: str = "()") -> float:
        return real(f"the config's {key}", self.values.get(key), ends=ends)


def read_architecture(config: Mapping[str, Any]) -> Architecture:
    refuse_unsupported(config)
    name = family_of(config)
    if name is None:
        raise ValueError(f"model_type {config.get('model_type')!r} is of none of the families {', '.join(FAMILIES)}")
    family = FAMILIES[name]
    rope = _rope_settings(config, family)
    settings = _Settings({"rope_theta": 10000.0, **config, **rope}, family)
    _refuse_unimplemented(settings.values, family)

    hidden, layers, heads, kv_heads = map(settings.size, ("hidden_size", "layers", "heads", "kv_heads"))
    head_dim = settings.size("head_dim") if settings.key("head_dim") else hidden // heads
    if head_dim % 2 or heads % kv_heads or (not settings.key("head_dim") and hidden % heads):
        raise ValueError(f"the config's width {hidden}, {heads} heads and {kv_heads} KV heads do not divide evenly")
    if config.get("head_dim") not in (None, head_dim):
        raise _unimplemented("head_dim", config["head_dim"], head_dim)
    by_ratio = settings.key("mlp_ratio") and not settings.key("intermediate_size")
    tied_key = family.keys["tied_head"][0]
    if (tied := settings.values.get(tied_key)) not in (True, False, None):
        raise ValueError(f"the config's {tied_key} must be true or false, not {tied!r}")
    read_mixture = _read_softmax_mixture if family.softmax_router else _read_mixture
    mixture = read_mixture(settings) if "experts" in family.keys else None
    integer(f"the config's {settings.key('layers')}", layers, most=MAX_LAYERS)
    if mixture and 3 * layers * mixture.experts > MAX_TENSORS:
        raise ValueError(
            f"the config's {mixture.experts} experts would take more than the limit of {MAX_TENSORS} tensors"
        )
    return Architecture(
        family=name,
        decoding=read_decoding(config, name),
        hidden_size=hidden,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        rotary_dim=_rotary_dim(settings, head_dim),
        intermediate_size=hidden * settings.size("mlp_ratio") if by_ratio else settings.size("intermediate_size"),
        vocab=settings.size("vocab"),
        norm_eps=settings.number("rms_norm_eps", ends="[)"),
        rope_theta=settings.number("rope_theta"),
        yarn=Yarn.read(rope) if _rope_type(rope) == "yarn" else None,
        tied_head=bool(tied),
        mixture=mixture,
    )


def read_decoding(config: Mapping[str, Any], family: str) -> Decoding:
    """The family's conventions, with the block length that this checkpoint was trained for."""
    settings, decoding = _Settings(config, FAMILIES[family]), FAMILIES[family].decoding
    return replace(decoding, block_length=settings.size("block_length")) if settings.key("block_length") else decoding


def _read_softmax_mixture(settings: _Settings) -> Mixture:
    experts, per_token, size = map(settings.size, ("experts", "experts_per_token", "expert_size"))
    if per_token > experts:
        raise ValueError(f"the config's routing is impossible: {per_token} of {experts} experts")
    if key := settings.key("expert_layers"):
        flags = settings.values[key]
        if flags != [1] * settings.size("layers"):
            raise _unimplemented(key, flags, "a 1 for each layer")
    key = settings.key("normalize")
    return Mixture(experts, per_token, size, softmax=True, normalize=bool(key and settings.values[key]))


def _read_mixture(settings: _Settings) -> Mixture:
    mixture = Mixture(
        experts=settings.size("experts"),
        experts_per_token=settings.size("experts_per_token"),
        expert_size=settings.size("expert_size"),
        expert_groups=settings.size("expert_groups"),
        groups_per_token=settings.size("groups_per_token"),
        shared_experts=settings.size("shared_experts", least=0) if settings.key("shared_experts") else 0,
        dense_layers=settings.size("dense_layers", least=0),
        scale=settings.number(settings.keys["expert_scale"][0]),
    )
    # A group is ranked by its two best experts, so it needs two.
    group_size, rest = divmod(mixture.experts, mixture.expert_groups)
    too_few = mixture.experts_per_token > mixture.groups_per_token * group_size
    if rest or group_size < 2 or mixture.groups_per_token > mixture.expert_groups or too_few:
        raise ValueError(
            f"the config's routing is impossible: {mixture.experts_per_token} of {mixture.experts} experts, "
            f"from {mixture.groups_per_token} of {mixture.expert_groups} equal groups"
        )
    return mixture


def _rotary_dim(settings: _Settings, head_dim: int) -> int:
    key = settings.key("rotary_share")
    if key is None:
        if (share := settings.values.get("partial_rotary_factor")) not in (None, 1):
            raise _unimplemented("partial_rotary_factor", share, 1)
        return head_dim
    channels = int(head_dim * real(f"the config's {key}", settings.values[key], most=1, ends="(]"))
    if channels % 2 or not channels:
        raise ValueError(f"the config's {key} leaves {channels} channels of a head to RoPE, which turns pairs")
    return channels


def _refuse_unimplemented(config: Mapping[str, Any], family: Family) -> None:
    if config.get("quantization_config") is not None:
        raise ValueError(
            "the weights are already quantised (the config has a quantization_config), and such formats cannot be "
            'read; load the checkpoint that they were made from, with quantize="int8" (--quantize int8) to save memory'
        )
    # A mixture of experts may share a dense family's model_type, so that only its extra fields give it away.
    experts = [f"{key}={value!r}" for key, value in config.items() if value and _is_moe(key, value)]
    if experts and "experts" not in family.keys:
        raise ValueError(
            f"this mixture-of-experts (MoE) model is of no known family; the config has {', '.join(experts)}"
        )
    for key, implemented in {**family.implemented, **_NEVER_IMPLEMENTED}.items():
        value = config.get(key, implemented)
        if value != implemented and not (value is None and implemented in (False, [])):
            raise _unimplemented(key, value, implemented)


def _is_moe(key: str, value: Any) -> bool:
    return "expert" in key or "moe" in (str(value) if key == "architectures" else key).lower()


def _rope_settings(config: Mapping[str, Any], family: Family) -> dict[str, Any]:
    """transformers 5 saves plain RoPE as a mapping, whose entries were keys of the config before."""
    found: dict[str, Any] = {}
    for key in ("rope_scaling", "rope_parameters"):
        if (settings := config.get(key)) is None:
            continue
        kind = _rope_type(settings) if isinstance(settings, Mapping) else None
        if kind not in ("default", "yarn" if family.yarn else "default"):
            raise _unimplemented(key, settings, None)
        known = YARN_KEYS if kind == "yarn" else {"factor"} if settings.get("factor") == 1 else set()
        if set(settings) - known - {"rope_type", "type", "rope_theta", "partial_rotary_factor"}:
            raise _unimplemented(key, settings, None)
        found |= settings
    return found


def _rope_type(settings: Mapping[str, Any]) -> Any:
    return settings.get("rope_type", settings.get("type"))  # "type" is the older name


def _unimplemented(key: str, value: Any, implemented: Any) -> ValueError:
    return ValueError(f"the config's {key}={value!r} is not implemented; only {implemented!r} is")
