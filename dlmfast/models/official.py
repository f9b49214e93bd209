"""Builds our transformer from an object of a family's official class."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from ..ops.interface import Backend
from .architecture import read_architecture
from .families import FAMILIES
from .info import embedding_rows
from .weights import Weights


class SideBySide(nn.Module):
    takes_int8 = False

    def __init__(self, parts: Sequence[nn.Module]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)

    def forward(self, x: torch.Tensor, backend: Backend) -> torch.Tensor:
        outputs = [part(x) for part in self.parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)


class _ObjectWeights(Weights):
    """Finds and checks the object's tensors."""

    def __init__(self, model: Any) -> None:
        if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
            raise ValueError("its PEFT adapter adds virtual tokens, which are not implemented")
        root = model.get_base_model() if hasattr(model, "get_base_model") else model
        config = getattr(root, "config", None)
        if config is None or not isinstance(root, nn.Module):
            raise ValueError(f"a {type(model).__name__} is not a model of a known family")
        self.config: dict[str, Any] = config.to_dict() if hasattr(config, "to_dict") else dict(vars(config))
        self.arch = read_architecture(self.config)
        if (rows := embedding_rows(root, self.arch.family)) not in (None, self.arch.vocab):
            self.config |= dict.fromkeys(FAMILIES[self.arch.family].keys["vocab"], rows)
            self.arch = read_architecture(self.config)
        self.shapes = self.arch.shapes()
        self.root = root
        self.modules: dict[str, Any] = dict(root.named_modules())
        weights: list[Any] = []
        for name, shape in self.shapes.items():
            module, _, kind = name.rpartition(".")
            weights.append(getattr(self.modules.get(module), kind, None))
            if getattr(weights[-1], "shape", None) != shape:
                raise ValueError(f"it has no {name} of shape {list(shape)}, as the official classes do")
        if len(devices := {weight.device for weight in weights}) > 1 or weights[0].is_meta:
            raise ValueError(f"its weights must be on one device, not on {', '.join(sorted(map(str, devices)))}")
        self.device, self.dtype = weights[0].device, weights[0].dtype
        head_module = self.modules.get(self.arch.name("head"))
        head = getattr(head_module, "weight", weights[0])
        if self.arch.tied_head and (head is not weights[0] or hasattr(head_module, "base_layer")):
            # The config says tied, but the object has a head of its own, or an adapter on it.
            self.config[FAMILIES[self.arch.family].keys["tied_head"][0]] = False
            self.shapes[f"{self.arch.name('head')}.weight"] = tuple(head.shape)

    def tensor(self, name: str) -> torch.Tensor:
        module, _, kind = name.rpartition(".")
        return getattr(self.modules[module], kind).detach()


class SharedWeights(_ObjectWeights):
    """`Weights` that call the object's own modules: no matrix is copied or changed, and LoRA layers keep working."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        if self.arch.mixture:
            raise ValueError(
                "its experts would have to be copied; pass it through dlmfast.convert, or use dlmfast.load"
            )

    def embedding(self, name: str) -> nn.Module:
        return self.modules[name]

    def linear(self, names: Sequence[str]) -> nn.Module:
        return SideBySide([self.modules[name] for name in names])


class MovedWeights(_ObjectWeights):
    """`Weights` that move the object's tensors out, a layer at a time, so that there is never a second copy."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        for name, shape in self.shapes.items():
            module = self.modules[name.rpartition(".")[0]]
            is_router = hasattr(module, "expert_bias")
            if len(shape) == 2 and not is_router and type(module) not in (nn.Linear, nn.Embedding):
                raise ValueError(
                    f"{name} is in a {type(module).__module__}.{type(module).__name__}, not a plain layer; "
                    "merge a PEFT adapter first, with merge_and_unload()"
                )

    def tensor(self, name: str) -> torch.Tensor:
        self.root.forward = _consumed
        tensor, (module, _, kind) = super().tensor(name), name.rpartition(".")
        if type(self.modules[module]) is nn.Linear:
            setattr(self.modules[module], kind, None)
        return tensor

    def embedding(self, name: str) -> nn.Module:
        return nn.Embedding.from_pretrained(self.tensor(f"{name}.weight"))


def _consumed(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError("dlmfast.convert took this model's weights; use the model that it returned")
