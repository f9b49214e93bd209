"""`load` and `convert`: the two ways to get our fast model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch

import dlmfast

from ..models.architecture import read_architecture
from ..models.families import FAMILIES, family_of
from ..models.info import unwrap
from ..models.official import MovedWeights
from ..models.transformer import Transformer
from ..models.weights import Weights
from ..options import LoadConfig, options_of
from ..utils.checks import is_out_of_memory, one_of, real, token_id
from . import masked_lm, memory
from .checkpoint import Checkpoint
from .locate import locate, read_config, read_name
from .tokenizer import load_tokenizer, read_template, with_special_ids

DTYPES = {
    "auto": None,
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float64": torch.float64,
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


class DreamTransformer(Transformer):
    def diffusion_generate(self, inputs: Any = None, generation_config: Any = None, **kwargs: Any) -> Any:
        """`dlmfast.compat.dream.diffusion_generate` on this model, since the official class has it as a method."""
        # Looked up by its public name at the call, so that loading a model needs no decoder.
        return dlmfast.compat.dream.diffusion_generate(self, inputs, generation_config, **kwargs)


def load(
    name_or_folder: str | os.PathLike[str],
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    quantize: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    *,
    revision: str | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    family: str | None = None,
    chat_template: str | os.PathLike[str] | None = None,
) -> tuple[Any, Any]:
    """Returns (model, tokenizer) for a checkpoint of a known family, or a transformers masked LM. No remote code runs.

    The model is a folder, a name on the hub, or "bundled". `device="auto"` is the GPU if there is one, and
    `dtype="auto"` the dtype in which the weights are stored. `revision` is a branch, tag or commit on the hub.
    `quantize="int8"` quantises each matrix as it is read. `adapter` is a PEFT LoRA adapter to merge, and `tokenizer`
    another folder or name to take the tokenizer from. `family` says what a config and a name leave open.
    `chat_template` is a Jinja file, or "chatml", that replaces the tokenizer's template.
    """
    source = read_name("the model", name_or_folder)
    target, number_type = read_device(device), read_dtype(dtype)
    LoadConfig(quantize=quantize)
    template = read_template(options_of(LoadConfig)["chat_template"].check(chat_template))
    config, name = read_config(source, revision, family)
    if name is None:
        masked_lm.check_kind(source, config.get("model_type"))
        for keyword, value in (("quantize", quantize), ("adapter", adapter)):
            if value is not None:
                raise ValueError(
                    f"{keyword} is not implemented for a masked LM, and {source} is {config['model_type']}"
                )
        other = None if tokenizer is None else read_name("tokenizer", tokenizer)
        masked, loaded_tokenizer = masked_lm.load_masked_lm(source, config, revision, target, number_type, other)
        loaded_tokenizer.chat_template = template or loaded_tokenizer.chat_template
        return masked, loaded_tokenizer

    for key in ("max_sequence_length", "max_position_embeddings"):
        if config.get(key) is not None:
            real(f"the config's {key}", config[key])
    # Before any download. The stored dtype is not known yet, so this assumes the smallest.
    memory.check_fit(read_architecture(config), target, number_type or torch.bfloat16, quantize)
    location = locate(source, revision, adapter, tokenizer)
    if location.adapter and location.adapter.name == FAMILIES[name].draft_adapter:
        raise ValueError(f"{location.adapter.name} is a LoRA for drafting passes only, which is not implemented")
    loaded_tokenizer = load_tokenizer(location.tokenizer, template)
    weights = Checkpoint(config, location, len(loaded_tokenizer), target, number_type, quantize)
    config = with_special_ids(weights.config, loaded_tokenizer, FAMILIES[name], weights.arch.vocab, location)
    model = _build_if_it_fits(config, weights)
    model.adapter = str(location.adapter) if location.adapter else None
    model.origin = weights.origin
    return model, loaded_tokenizer


def _build_if_it_fits(config: Mapping[str, Any], weights: Checkpoint) -> Transformer:
    wanted = weights.arch, weights.device, weights.dtype, weights.quantize
    free = memory.check_fit(*wanted)
    try:
        return build(config, weights)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
    # Raised outside the handler, so that the traceback does not keep the half-built model alive.
    raise memory.too_large(*wanted, free)


def convert(model: Any, *, eot_id: int | None = None) -> Any:
    """Turns a plain object of a family's official class into the model that `load` returns.

    This consumes the original: its weights move into the result, so that memory never holds both, and calling it
    afterwards raises. If the model is refused, it is left as it was. `eot_id` is the end-of-turn token, which no
    config holds; without it, `decode` stops early at the end-of-text token only.
    """
    if isinstance(model, Transformer):
        return model
    try:
        weights = MovedWeights(unwrap(model))
    except ValueError as error:
        raise ValueError(f"this model cannot be converted: {error}") from None
    if eot_id is not None:
        weights.config["eot_token_id"] = token_id("eot_id", eot_id, read_architecture(weights.config).vocab)
    return build(weights.config, weights)


def build(config: Mapping[str, Any], weights: Weights) -> Transformer:
    kind = DreamTransformer if FAMILIES[str(family_of(config))].has_diffusion_generate else Transformer
    return kind(config, weights).eval()


def read_dtype(dtype: str | torch.dtype) -> torch.dtype | None:
    name = str(dtype).removeprefix("torch.")
    one_of("dtype", name, DTYPES)
    return DTYPES[name]


def read_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(f"device {device!r} cannot be used: {str(error).splitlines()[0]}") from None
