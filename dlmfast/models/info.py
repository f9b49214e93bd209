"""What the engine must know of any model that it is given: its conventions, ids and limits."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .architecture import read_decoding
from .families import FAMILIES, Decoding, families_of, family_of


@dataclass(frozen=True)
class ModelInfo:
    """None stands for what the model does not tell."""

    model_type: str | None
    family: str | None
    decoding: Decoding
    device: torch.device
    vocab: int | None
    mask_id: int | None
    eos_ids: tuple[int, ...]
    eot_id: int | None
    other_end_ids: tuple[int, ...]
    pad_id: int | None
    max_length: int | None
    learned_positions: bool  # whether `max_length` is the end of a table, or only nominal
    quantize: str | None

    @property
    def end_ids(self) -> tuple[int, ...]:
        """Every token that ends an answer: end of text, end of turn, and what a fine-tune pads its answers with."""
        ids = (*self.eos_ids, self.eot_id, *self.other_end_ids)
        return tuple(dict.fromkeys(each for each in ids if each is not None))

    @property
    def shift(self) -> int:
        return self.decoding.shift

    @property
    def template_defaults(self) -> dict[str, Any]:
        return dict(FAMILIES[self.family].template_defaults) if self.family else {}

    def template_variables(self, given: Mapping[str, Any] | None) -> dict[str, Any]:
        """What the chat template gets: the caller's variables, over the family's defaults."""
        return {**self.template_defaults, **(given or {})}

    def check_length(self, length: int) -> None:
        if self.max_length is None or length <= self.max_length:
            return
        sizes = f"prompt and answer are {length} tokens long"
        if self.learned_positions:
            raise ValueError(
                f"{sizes}, but the model has only {self.max_length} positions; lower gen_length or the prompt"
            )
        warnings.warn(f"{sizes}, past the model's nominal length of {self.max_length}; quality may fall", stacklevel=4)


def describe(model: Any, default_device: torch.device, default_model_type: str | None = None) -> ModelInfo:
    if not callable(model):
        hint = "; pass what dlmfast.load returns first" if isinstance(model, str | tuple) else ""
        raise ValueError(f"model must map ids to logits, and a {type(model).__name__} is not callable{hint}")
    inner = unwrap(model)
    config = getattr(inner, "config", None)

    def field(*names: str) -> Any:
        values = (getattr(holder, name, None) for holder in (config, inner) for name in names)
        return next((value for value in values if isinstance(value, int | str | list | tuple)), None)

    model_type = field("model_type") or default_model_type
    settings = {**getattr(config, "__dict__", {}), "model_type": model_type}
    family = family_of(settings) if families_of(model_type) else None
    vocab = embedding_rows(inner, family) or field(*FAMILIES[family].keys["vocab"]) if family else field("vocab_size")
    eos = field("eos_token_id")
    learned = None if config is None or family else _learned_positions(inner)
    return ModelInfo(
        model_type=model_type,
        family=family,
        decoding=read_decoding(settings, family) if family else Decoding(),
        device=_device(inner, default_device),
        vocab=vocab,
        mask_id=field("mask_token_id", "mask_id"),
        eos_ids=() if eos is None else tuple(eos) if isinstance(eos, list | tuple) else (eos,),
        eot_id=field("eot_token_id"),
        other_end_ids=tuple(field("end_token_ids") or ()),
        pad_id=field("pad_token_id"),
        max_length=learned or field("max_sequence_length", "max_position_embeddings"),
        learned_positions=learned is not None,
        quantize=getattr(inner, "quantize", None) if hasattr(inner, "arch") else None,
    )


def unwrap(model: Any) -> Any:
    """The model inside torch's wrappers, which hide its config or its modules."""
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif isinstance(model, nn.Module) and "_orig_mod" in model._modules:
            model = model._orig_mod
        else:
            return model


def embedding_rows(model: Any, family: str) -> int | None:
    """An official object's vocabulary. `resize_token_embeddings` leaves LLaDA's `embedding_size` as it was."""
    root = model.get_base_model() if hasattr(model, "get_base_model") else model
    modules = dict(root.named_modules()) if isinstance(root, nn.Module) else {}
    # Inside any of PEFT's wrappers, the embedding itself has the first parameter.
    weight = next(modules.get(FAMILIES[family].names["embedding"], nn.Module()).parameters(), None)
    return len(weight) if weight is not None and weight.ndim == 2 else None


def _device(model: Any, default: torch.device) -> torch.device:
    device = getattr(model, "device", None)
    if not isinstance(device, torch.device | str):
        tensors = [*model.parameters(), *model.buffers()] if isinstance(model, nn.Module) else []
        device = tensors[0].device if tensors else default
    if torch.device(device).type == "meta":
        raise ValueError("the model is on the meta device, where tensors have no values; load it on a CPU or a GPU")
    # Through a tensor, so that "cuda" gets its index.
    return torch.empty(0, device=device).device


def _learned_positions(model: Any) -> int | None:
    for name, module in model.named_modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, nn.Embedding) and name.endswith(("position_embeddings", "embed_positions")):
            # RoBERTa numbers its positions from after the padding id, and BART from an offset.
            first = getattr(module, "offset", 0) if module.padding_idx is None else module.padding_idx + 1
            return module.num_embeddings - first
    return None
