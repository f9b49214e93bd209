"""transformers masked LMs: loading them, and running their head on chosen positions only."""

from __future__ import annotations

import copy
from collections import OrderedDict
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from .tokenizer import special_ids

# Tested to have a head that treats each position alone, and to ignore padding on the right. Others run whole,
# and rows of unequal length apart.
WELL_BEHAVED = frozenset(
    {"albert", "bert", "camembert", "distilbert", "electra", "modernbert", "mpnet", "roberta", "xlm-roberta"}
)


def load_masked_lm(
    source: str, model_type: object, revision: str | None, device: torch.device, dtype: torch.dtype | None
) -> tuple[nn.Module, Any]:
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    if not isinstance(model_type, str) or model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        raise ValueError(
            f"{source} has model_type {model_type!r}, which is not LLaDA, Dream or a transformers masked LM"
        )
    options = {"revision": revision, "trust_remote_code": False}
    typed = {"torch_dtype" if transformers.__version__.startswith("4.") else "dtype": dtype or "auto"}
    try:
        model, report = transformers.AutoModelForMaskedLM.from_pretrained(
            source, output_loading_info=True, **options, **typed
        )
    except SafetensorError as error:
        raise OSError(f"the safetensors weights of {source} are truncated or damaged ({error})") from None
    if report["missing_keys"]:
        # transformers would fill them with random numbers.
        raise ValueError(f"{source} is no complete masked LM: it lacks the weight {min(report['missing_keys'])}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, **options)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise FileNotFoundError(f"{source} has no tokenizer files")
    model.config.update(special_ids(model.config.to_dict(), tokenizer))
    return model.to(device).eval(), tokenizer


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
