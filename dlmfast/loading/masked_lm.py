"""Loads a transformers masked LM, such as BERT."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from ..models.families import FAMILIES
from ..utils.checks import integer
from ..utils.limits import MAX_LAYERS
from ..utils.onednn import is_emulated
from .locate import ADAPTER_CONFIG, ADAPTER_FILES, present
from .tokenizer import special_ids


def load_masked_lm(
    source: str,
    config: dict[str, Any],
    revision: str | None,
    device: torch.device,
    dtype: torch.dtype | None,
    tokenizer_source: str | None,
) -> tuple[Any, Any]:
    import transformers

    _check(source, config)
    options = {"revision": revision, "trust_remote_code": False}
    typed = {"torch_dtype" if transformers.__version__.startswith("4.") else "dtype": dtype or "auto"}
    try:
        loaded = transformers.AutoModelForMaskedLM.from_pretrained(source, output_loading_info=True, **options, **typed)
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            tokenizer_source or source, revision=None if tokenizer_source else revision, trust_remote_code=False
        )
        tokenizer("")  # some settings are first used here
    except SafetensorError as error:
        raise OSError(f"the safetensors weights of {source} are truncated or damaged ({error})") from None
    except Exception as error:  # what transformers raises for a damaged file depends on the file and on the release
        kind = OSError if isinstance(error, OSError) else ValueError
        reason = " ".join(str(error).split())[:500]
        raise kind(f"transformers could not load {source}: {type(error).__name__}: {reason}") from error
    model, report = loaded
    if report["missing_keys"]:
        # transformers would fill them with random numbers.
        raise ValueError(f"{source} is no complete masked LM: it lacks the weight {min(report['missing_keys'])}")
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise FileNotFoundError(f"{tokenizer_source or source} has no tokenizer files")
    model.config.update(special_ids(model.config.to_dict(), tokenizer))
    if dtype is None and device.type == "cpu" and is_emulated(model.dtype):
        model = model.float()  # torch would multiply these 16-bit weights several times slower
    return model.to(device).eval(), tokenizer


def check_kind(source: str, model_type: object) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    if not isinstance(model_type, str) or model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        raise ValueError(
            f"{source} has model_type {model_type!r}, which is not a transformers masked LM, "
            f"nor of the families {', '.join(FAMILIES)}"
        )


def _check(source: str, config: dict[str, Any]) -> None:
    import transformers

    if not transformers.is_torch_available():
        raise ValueError(
            f"transformers {transformers.__version__} turns its PyTorch models off under torch {torch.__version__}; "
            "upgrade torch to 2.6 or later"
        )
    for key, value in config.items():
        if key.endswith("layers") and isinstance(value, int):
            integer(f"the config's {key}", value, least=-1, most=MAX_LAYERS)
    # transformers applies an adapter that lies beside the weights, but passes over it in silence without PEFT.
    found = present(Path(source), [ADAPTER_CONFIG, *ADAPTER_FILES])
    if found and (importlib.util.find_spec("peft") is None or found[0].name != ADAPTER_CONFIG):
        raise ValueError(f"{source} holds an adapter, which for a masked LM needs {ADAPTER_CONFIG} and peft")
