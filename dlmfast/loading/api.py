"""`load` and `convert`: the two ways to get our fast model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch

from ..compat.dream import diffusion_generate
from ..models.architecture import family_of, read_architecture
from ..models.info import unwrap
from ..models.masked_lm import load_masked_lm
from ..models.official import MovedWeights
from ..models.tokenizer import load_tokenizer, special_ids
from ..models.transformer import Transformer, Weights
from ..utils.checks import one_of, token_id
from . import checkpoint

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
    # Here and not in the model file, which must not import the decoder.
    diffusion_generate = diffusion_generate


def load(
    name_or_folder: str | os.PathLike[str],
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    *,
    revision: str | None = None,
) -> tuple[Any, Any]:
    """Returns (model, tokenizer) for a LLaDA or Dream checkpoint, or a transformers masked LM. No remote code runs.

    `device="auto"` is the GPU if there is one. `dtype="auto"` is the dtype in which the weights are stored.
    `revision` is a branch, tag or commit on the hub.
    """
    source = os.path.expanduser(name_or_folder)
    target, number_type = read_device(device), read_dtype(dtype)
    config = checkpoint.read_config(source, revision)
    if family_of(config.get("model_type")) is None:
        return load_masked_lm(source, config.get("model_type"), revision, target, number_type)

    arch = read_architecture(config)
    folder = checkpoint.fetch(source, revision)
    weights = checkpoint.Checkpoint(folder, arch, target, number_type)
    tokenizer = load_tokenizer(folder)
    config |= special_ids(config, tokenizer)
    mask_id = token_id("the checkpoint's mask_token_id", config["mask_token_id"], arch.vocab)
    if tokenizer.mask_token_id is None and mask_id in tokenizer.added_tokens_decoder:
        tokenizer.mask_token = tokenizer.convert_ids_to_tokens(mask_id)
    try:
        return build(config, weights), tokenizer
    except torch.cuda.OutOfMemoryError as error:
        size = sum(torch.Size(shape).numel() for shape in weights.shapes.values()) * weights.dtype.itemsize
        raise torch.cuda.OutOfMemoryError(
            f"out of memory on {target}: the weights of {source} take {size / 1e9:.1f} GB as {weights.dtype}; "
            "choose a 16-bit dtype or another device"
        ) from error


def convert(model: Any, *, eot_id: int | None = None) -> Any:
    """Turns a plain official LLaDA, Dream or Fast-dLLM object into the model that `load` returns.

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
    kind = DreamTransformer if family_of(config["model_type"]) == "dream" else Transformer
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
