"""Reads what a trainer hands to `update_weights`: a model, a state dict, or pairs of name and tensor."""

from __future__ import annotations

import enum
import gc
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .info import unwrap
from .layouts import PeftTensors, adapter_names, is_derived, official_name, split_peft, without_peft_wrappers

_USAGE = "update_weights takes a model, a mapping from names to tensors, or (name, tensor) pairs"


@dataclass(frozen=True)
class HeldTensor:
    tensor: torch.Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    def read(self) -> torch.Tensor:
        # torch has hardly any arithmetic on 8-bit floats.
        return self.tensor.float() if self.tensor.itemsize == 1 else self.tensor

    def entry(self, index: int) -> HeldTensor:
        return HeldTensor(self.tensor[index])


@dataclass
class Trained:
    """The tensors, and what they do not tell of their adapter. None stands for what the caller has not told either."""

    tensors: PeftTensors
    config: dict[str, Any] | None = None  # as in adapter_config.json
    merged: bool | None = None  # whether the base weights among the tensors hold the adapter already
    scales: dict[str, float] = field(default_factory=dict)  # by module, in place of the config's


def read_trained(source: Any, peft_config: Any, merged: Any) -> Trained:
    if merged is not None and not isinstance(merged, bool):
        raise ValueError(f"merged must be True, False or None, not {merged!r}")
    if isinstance(source, nn.Module):
        if peft_config is not None or merged is not None:
            raise ValueError("peft_config and merged are for a state dict; a model tells both itself")
        return _read_model(unwrap(source))
    tensors = _held(source)
    names, (chosen, config) = adapter_names(tensors), _read_config(peft_config)
    if chosen is None and len(names) > 1:
        raise ValueError(
            f"the tensors are of several adapters, {', '.join(names)}; "
            "pass the PEFT model itself, or choose one with peft_config={name: its config}"
        )
    if chosen is not None and names and chosen not in names:
        raise ValueError(f"peft_config names the adapter {chosen!r}, but the tensors are of {', '.join(names)}")
    return Trained(split_peft(tensors, chosen or next(iter(names), None)), config, merged)


def read_owner(tensors: PeftTensors) -> Trained | None:
    """The PEFT model in this process whose adapter these very tensors are, as those of its `state_dict()` are.

    A state dict has neither the adapter's scale nor a reference to its model, so the model is found by its memory.
    """

    def addresses(parts: Mapping[str, Mapping[str, Any]]) -> dict[tuple[str, str], int]:
        return {(module, key): each.read().data_ptr() for module, own in parts.items() for key, each in own.items()}

    wanted = addresses(tensors.parts)
    for model in gc.get_objects():
        is_adapted = issubclass(type(model), nn.Module) and "peft_config" in vars(model)
        if is_adapted and not set(wanted.values()).isdisjoint(each.data_ptr() for each in model.parameters()):
            owner = _read_model(model)
            if addresses(owner.tensors.parts) == wanted:
                return owner
    return None


def _read_model(model: Any) -> Trained:
    """The weights of the model's own forward pass."""
    tensors, configs = _held(model.state_dict()), getattr(model, "peft_config", None) or {}
    for name, config in configs.items():
        if (kind := _settings(config).get("peft_type")) != "LORA":
            raise ValueError(f"the adapter {name!r} has peft_type {kind!r}, and only LoRA can be merged")
    layers = {name: layer for name, layer in model.named_modules() if "lora_A" in layer._modules}
    active = {
        name for layer in layers.values() if not layer.disable_adapters for name in layer.active_adapters
    } & configs.keys()
    if len(active) > 1:
        raise ValueError(f"the adapters {', '.join(sorted(active))} are all active, and only one can be merged")
    name = next(iter(active), None)
    adapted = {module: layer for module, layer in layers.items() if name in layer.scaling}
    split = split_peft(tensors, name)
    if any(layer.merged_adapters for layer in layers.values()):
        if name is None or not all(layer.merged_adapters for layer in adapted.values()):
            raise ValueError("the model's adapter is merged only in part, or while disabled; call unmerge_adapter()")
        return Trained(split, merged=True)
    # These follow `set_scale`, which the config does not.
    scales = {without_peft_wrappers(official_name(f"{key}."))[:-1]: each.scaling[name] for key, each in adapted.items()}
    return Trained(split, None if name is None else _settings(configs[name]), False, scales)


def _held(source: Any) -> dict[str, HeldTensor]:
    pairs = source.items() if isinstance(source, Mapping) else source
    if isinstance(pairs, str | torch.Tensor) or not hasattr(pairs, "__iter__"):
        raise ValueError(f"{_USAGE}, not a {type(pairs).__name__}")
    tensors: dict[str, HeldTensor] = {}
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
            raise ValueError(f"{_USAGE}; it got an item of type {type(pair).__name__}")
        name, tensor = official_name(pair[0]), pair[1]
        if is_derived(name):
            continue
        if name in tensors:
            raise ValueError(f"{name} is given twice")
        if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point():
            raise ValueError(f"{name} must be a floating-point tensor, not {getattr(tensor, 'dtype', type(tensor))}")
        if tensor.is_meta or tensor.layout != torch.strided or hasattr(tensor, "full_tensor") or tensor.shape == (0,):
            raise ValueError(f"{name} must be a whole, dense tensor; gather a sharded one first")
        tensors[name] = HeldTensor(tensor.detach())
    return tensors


def _read_config(peft_config: Any) -> tuple[str | None, dict[str, Any] | None]:
    """The adapter's name, if it is given, and its settings."""
    if peft_config is None:
        return None, None
    if not isinstance(peft_config, Mapping) or "peft_type" in peft_config:
        return None, _settings(peft_config)
    configs = {name: _settings(config) for name, config in peft_config.items()}
    if len(configs) != 1:
        raise ValueError(f"peft_config must name one adapter, not {list(configs)}")
    return configs.popitem()


def _settings(config: Any) -> dict[str, Any]:
    settings = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(settings, Mapping):
        raise ValueError("peft_config must be a LoraConfig, the content of an adapter_config.json, or {name: either}")

    def as_saved(value: Any) -> Any:
        return value.value if isinstance(value, enum.Enum) else list(value) if isinstance(value, set | tuple) else value

    return {key: as_saved(value) for key, value in settings.items()}
