"""Writes new values into a model's weights, by their official names."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from .experts import Writer
from .weights import is_derived, official_name


def update_weights(model: Any, named_tensors: Any) -> None:
    """`model` is a Transformer. Every name and shape is checked before the first write."""
    tensors = _checked(model, named_tensors)
    # Tensors that were made in inference mode can be changed in that mode only.
    with torch.inference_mode(model.final_norm.is_inference()), torch.no_grad():
        for name, write in _writers(model):
            if name in tensors:
                write(tensors[name].detach())


def _checked(model: Any, named_tensors: Any) -> dict[str, torch.Tensor]:
    pairs = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    usage = "update_weights takes a mapping from names to tensors, or (name, tensor) pairs"
    if isinstance(pairs, str | torch.Tensor) or not hasattr(pairs, "__iter__"):
        raise ValueError(f"{usage}, not a {type(pairs).__name__}")
    shapes, tensors = model.arch.shapes(), dict[str, torch.Tensor]()
    head, embedding = (f"{model.arch.name(role)}.weight" for role in ("head", "embedding"))
    shapes.setdefault(head, shapes[embedding])
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
            raise ValueError(f"{usage}; it got an item of type {type(pair).__name__}")
        name, tensor = official_name(pair[0]), pair[1]
        if is_derived(name):
            continue
        if name not in shapes:
            nearest = difflib.get_close_matches(name, shapes, n=1) or [embedding]
            raise ValueError(f"the model has no weight {name!r}; use the checkpoint's names, such as {nearest[0]!r}")
        if name in tensors:
            raise ValueError(f"{name} is given twice")
        _check_tensor(name, tensor, shapes[name])
        tensors[name] = tensor
    if model.arch.tied_head and head in tensors:
        given = tensors.pop(head)
        if not torch.equal(tensors.setdefault(embedding, given).to(given), given):
            raise ValueError(f"{head} differs from {embedding}, but this model's head is tied to its embedding")
    return tensors


def _check_tensor(name: str, tensor: Any, shape: tuple[int, ...]) -> None:
    if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point():
        raise ValueError(f"{name} must be a floating-point tensor, not {getattr(tensor, 'dtype', type(tensor))}")
    if tensor.is_meta or tensor.layout != torch.strided or hasattr(tensor, "full_tensor"):
        raise ValueError(f"{name} must be a whole, dense tensor; gather a sharded one first")
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")


def _writers(model: Any) -> Iterator[tuple[str, Writer]]:
    """Each official tensor's name, with the function that puts such a tensor in its place."""
    arch, shapes = model.arch, model.arch.shapes()

    def joined(linear: Any, sources: Sequence[str]) -> Iterator[tuple[str, Writer]]:
        start = 0
        for source in sources:
            rows = shapes[f"{source}.weight"][0]
            yield f"{source}.weight", functools.partial(linear.write_rows, start)
            if linear.bias is not None:
                yield f"{source}.bias", linear.bias[start : start + rows].copy_
            start += rows

    yield f"{arch.name('embedding')}.weight", model.embedding.weight.copy_
    yield f"{arch.name('final_norm')}.weight", model.final_norm.copy_
    if model.head is not None:
        yield from joined(model.head, [arch.name("embedding" if arch.tied_head else "head")])
    for index, layer in enumerate(model.layers):
        norms = {"attention_norm": layer.attention_norm, "mlp_norm": layer.mlp_norm}
        if layer.qk_norms is not None:
            norms |= {"query_norm": layer.qk_norms[0], "key_norm": layer.qk_norms[1]}
        for role, norm in norms.items():
            yield f"{arch.name(role, index)}.weight", norm.copy_
        for attribute, sources in layer.sources.items():
            yield from joined(getattr(layer, attribute), sources)
        if layer.experts is not None:
            yield from layer.experts.writers(arch, index)
