"""Builds our transformer from an official LLaDA, Dream or Fast-dLLM object."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import nn

from .architecture import read_architecture
from .linear import Linear


class SideBySide(nn.Module):
    def __init__(self, parts: Sequence[nn.Module]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)

    def forward(self, x: torch.Tensor, ops: ModuleType) -> torch.Tensor:
        outputs = [part(x) for part in self.parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)


class SharedWeights:
    """`Weights` that call the object's own modules: nothing is copied or changed, and LoRA layers keep working."""

    def __init__(self, model: Any) -> None:
        if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
            raise ValueError("its PEFT adapter adds virtual tokens, which are not implemented")
        root = model.get_base_model() if hasattr(model, "get_base_model") else model
        config = getattr(root, "config", None)
        if config is None or not isinstance(root, nn.Module):
            raise ValueError(f"a {type(model).__name__} is not a LLaDA or Dream model")
        self.config: dict[str, Any] = config.to_dict() if hasattr(config, "to_dict") else dict(vars(config))
        self.shapes = read_architecture(self.config).shapes()
        self.root = root
        self.modules: dict[str, Any] = dict(root.named_modules())
        weights = []
        for name, shape in self.shapes.items():
            module, _, kind = name.rpartition(".")
            weights.append(getattr(self.modules.get(module), kind, None))
            if getattr(weights[-1], "shape", None) != shape:
                raise ValueError(f"it has no {name} of shape {list(shape)}, as the official classes do")
        self.tensors: list[Any] = weights
        if len(devices := {weight.device for weight in self.tensors}) > 1 or self.tensors[0].is_meta:
            raise ValueError(f"its weights must be on one device, not on {', '.join(sorted(map(str, devices)))}")
        self.dtype = self.tensors[0].dtype

    def vector(self, name: str) -> torch.Tensor:
        return self.modules[name].weight.detach().to(self.dtype)

    def embedding(self, name: str) -> nn.Module:
        return self.modules[name]

    def linear(self, names: Sequence[str]) -> nn.Module:
        return SideBySide([self.modules[name] for name in names])


class MovedWeights(SharedWeights):
    """`Weights` that move the object's tensors out, a layer at a time, so that there is never a second copy."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.tensors = []
        for name, shape in self.shapes.items():
            module = self.modules[name.rpartition(".")[0]]
            if len(shape) == 2 and type(module) not in (nn.Linear, nn.Embedding):
                raise ValueError(
                    f"{name} is in a {type(module).__module__}.{type(module).__name__}, not a plain layer; "
                    "merge a PEFT adapter first, with merge_and_unload()"
                )

    def embedding(self, name: str) -> nn.Module:
        # The first part that is taken: from here on the original must not look usable.
        self.root.forward = _consumed
        return nn.Embedding.from_pretrained(self.modules[name].weight.detach())

    def linear(self, names: Sequence[str]) -> nn.Module:
        parts = [self.modules[name] for name in names]
        bias = None if parts[0].bias is None else torch.cat([part.bias.detach() for part in parts]).to(self.dtype)
        joined = Linear(torch.cat([part.weight.detach() for part in parts]).to(self.dtype), bias)
        for part in parts:
            part.weight = part.bias = None
        return joined


def _consumed(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError("dlmfast.convert took this model's weights; use the model that it returned")
