"""From the names and layouts in which trainers hold a model's tensors to the official ones."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch

from .architecture import Architecture

_WRAPPERS = re.compile(r"(?<![^.])(?:module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_PEFT_WRAPPERS = re.compile(r"^base_model\.model\.|\.(?:token_adapter|base_layer)(?=\.)")
# A module's name, then one part of its adapter. The adapter's name follows, unless PEFT saved the tensors.
_PART = re.compile(
    r"(?P<module>.+?)\."
    r"(?P<part>lora_A|lora_B|lora_embedding_A|lora_embedding_B|lora_magnitude_vector|trainable_tokens_delta)"
    r"(?:\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?:\.weight|(?P<bias>\.bias))?"
)
_TRAINED_COPY = re.compile(r"\.modules_to_save(?:\.(?P<adapter>[^.]+)(?=\.))?(?=\.)")


class LazyTensor(Protocol):
    """A tensor in a file or in memory."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self) -> torch.Tensor: ...

    def entry(self, index: int) -> LazyTensor:
        """`self[index]`."""


class PeftTensors(NamedTuple):
    whole: dict[str, LazyTensor]  # weights of the model itself, by their official names
    parts: dict[str, dict[str, LazyTensor]]  # for each module, what its adapter adds, such as "lora_A"
    originals: dict[str, LazyTensor]  # of a module in modules_to_save, PEFT holds these beside the trained copy


def official_name(name: str) -> str:
    """A tensor's name without what DataParallel, torch.compile, FSDP and activation checkpointing add to it."""
    return _WRAPPERS.sub("", name)


def without_peft_wrappers(name: str) -> str:
    return _PEFT_WRAPPERS.sub("", name)


def is_derived(name: str) -> bool:
    """Whether a tensor follows from the config, as RoPE's frequencies do, which older checkpoints carry."""
    return name.endswith("inv_freq")


def is_unused(name: str, tensor: LazyTensor, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """LLaDA2.0's class holds empty matrices for a shared expert that its config turns off."""
    return name not in shapes and 0 in tensor.shape


def unstack_experts(arch: Architecture, tensors: dict[str, Any]) -> None:
    """dFactory, which fine-tunes LLaDA2.0, holds each projection of a layer's experts as one `LazyTensor`."""
    if (mixture := arch.mixture) is None:
        return
    for layer, role in itertools.product(range(arch.layers), ("expert_gate", "expert_up", "expert_down")):
        name = arch.name(role, layer).replace(".experts.0.", ".experts.")
        if name in tensors and tensors[name].shape[:1] == (mixture.experts,):
            stack = tensors.pop(name)
            for expert in range(mixture.experts):
                tensors[f"{arch.name(role, layer, expert)}.weight"] = stack.entry(expert)


def adapter_names(names: Mapping[str, object]) -> list[str]:
    matches = (_PART.fullmatch(name) or _TRAINED_COPY.search(name) for name in names)
    return sorted({found["adapter"] for found in matches if found and found["adapter"]})


def split_peft(tensors: Mapping[str, LazyTensor], adapter: str | None) -> PeftTensors:
    """Sorts tensors that may have PEFT's names. Those that name another adapter than this one are left out."""
    result = PeftTensors({}, {}, {})
    trained: dict[str, LazyTensor] = {}
    for key, tensor in tensors.items():
        name = without_peft_wrappers(key)
        found = _PART.fullmatch(name) or _TRAINED_COPY.search(name)
        if found and found["adapter"] not in (None, adapter):
            continue
        if found is None:
            place = result.originals if ".original_module." in name else result.whole
            name = name.replace(".original_module.", ".")
        elif found.re is _TRAINED_COPY:
            place, name = trained, _TRAINED_COPY.sub("", name)
        else:
            place, name = result.parts.setdefault(found["module"], {}), found["part"] + (found["bias"] or "")
        if (other := place.setdefault(name, tensor)) is not tensor and not torch.equal(other.read(), tensor.read()):
            raise ValueError(f"{key} is given twice, under two names and with different values")
    return result._replace(whole=result.originals | result.whole | trained)
