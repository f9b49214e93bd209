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
    stock = type(model).__module__.startswith("transformers.models.") and type(model).__name__.endswith("ForMaskedLM")
    return stock and model.config.model_type in WELL_BEHAVED and "forward" not in vars(model)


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

    view, encoder = copy.copy(model), copy.copy(model.base_model)
    encoder._forward_hooks = OrderedDict(encoder._forward_hooks)
    encoder.register_forward_hook(narrow)
    view._modules = {**model._modules, model.base_model_prefix: encoder}
    return view
