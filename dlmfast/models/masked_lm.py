"""Runs the head of a transformers masked LM on chosen positions only."""

from __future__ import annotations

import copy
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

# Tested to have a head that treats each position alone, and to ignore padding on the right. Others run whole,
# and rows of unequal length apart.
WELL_BEHAVED = frozenset(
    {"albert", "bert", "camembert", "distilbert", "electra", "modernbert", "mpnet", "roberta", "xlm-roberta"}
)


def can_narrow(model: Any) -> bool:
    # A wrapper, a subclass or a patched `forward` may do anything with the hidden states.
    patched = isinstance(model, nn.Module) and any("forward" in vars(module) for module in model.modules())
    stock = type(model).__module__.startswith("transformers.models.") and type(model).__name__.endswith("ForMaskedLM")
    return stock and model.config.model_type in WELL_BEHAVED and not patched


def narrowed(model: Any, index: torch.Tensor) -> nn.Module:
    """A view of the model whose logits [1, len(index), V] are those of these positions of the flattened batch.

    The hook goes on shallow copies, so that other threads see the model as it is.
    """

    def narrow(module: nn.Module, inputs: Any, output: Any) -> Any:
        hidden = output[0].flatten(0, 1)[index][None]
        if isinstance(output, tuple):
            return hidden, *output[1:]
        output["last_hidden_state"] = hidden
        return output

    # After the last attention, all that is left treats each position alone. Where we know its place, we cut there.
    path, layers = [model.base_model_prefix], getattr(getattr(model.base_model, "encoder", None), "layer", None)
    if layers and not getattr(model.config, "chunk_size_feed_forward", 0):
        path += ["encoder", "layer", str(len(layers) - 1), "attention"]
    view = module = copy.copy(model)
    for name in path:
        module._modules = {**module._modules, name: copy.copy(module._modules[name])}
        module = module._modules[name]
    module._forward_hooks = OrderedDict(module._forward_hooks)
    module.register_forward_hook(narrow)
    return view
