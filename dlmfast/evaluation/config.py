"""A run's stored config: one spelling for each value, and when two describe the same run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..options import DecodeParams, EngineConfig, options_of, with_defaults
from .upgrade import incomparable

DTYPES = ("auto", "float32", "bfloat16", "float16", "float64")
_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
# These change when a token is computed, and not which.
_SCHEDULING = ("batch_size", "kv_cache_tokens", "max_batch_tokens", "prefix_caching")
# A run may be resumed although these differ. `Folder` checks the number of questions.
_MAY_DIFFER = (*_SCHEDULING, "grader_version", "questions")
# A report shows these options elsewhere than in a method's label.
_NOT_IN_LABELS = ("policy", "gen_length", "block_length", "seed", "backend", "graphs", *_SCHEDULING)
_NAMES = {
    "model_digest": "model content (weights or config)",
    "sampled_digest": "model content",
    "policy_digest": "policy content (its code or attributes)",
    "grader_digest": "grader content (its code or attributes)",
}


def dtype_name(dtype: Any) -> str:
    name = str(dtype).removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def filled(given: Mapping[str, Any]) -> dict[str, Any]:
    """A config with every option, and with one spelling for each value."""
    config = {**given, **with_defaults(given, DecodeParams, EngineConfig)}
    config["dtype"] = dtype_name(config["dtype"])
    config["cache"] = None if config["cache"] == "none" else config["cache"]
    config["top_p"] = None if config["top_p"] == 1 else config["top_p"]
    return config


def changes(stored: Mapping[str, Any], config: Mapping[str, Any]) -> list[str]:
    """What makes two filled configs different runs, in words."""
    ignored = {*_MAY_DIFFER, *incomparable(stored)}
    for name in ("policy", "grader"):
        # Equal content is one policy, however its parameters are spelled.
        if config[f"{name}_digest"] is not None and stored[f"{name}_digest"] == config[f"{name}_digest"]:
            ignored.add(name)
    differing = [key for key in {**config, **stored} if key not in ignored and stored.get(key) != config.get(key)]
    names = {key: _NAMES.get(key, key.replace("_digest", " content")) for key in differing}
    return [f"{name} is {stored.get(key)!r} there and {config.get(key)!r} here" for key, name in names.items()]


def method_options(config: Mapping[str, Any]) -> dict[str, str]:
    """The options of a filled config that are not at their default, and that make a policy another method."""
    defaults = with_defaults({"stop_at_eos": config["protocol"] != "paper"}, DecodeParams, EngineConfig)
    names = [name for name in options_of(DecodeParams, EngineConfig) if name not in _NOT_IN_LABELS]
    options = {name: str(config[name]) for name in names if config[name] != defaults.get(name)}
    if config["strategy"] != "single":
        parameters = ",".join(f"{key}={value}" for key, value in config["strategy_parameters"].items())
        options["strategy"] = f"{config['strategy']}:{parameters}"
    return options
