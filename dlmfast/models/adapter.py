"""Checks a PEFT LoRA adapter, and merges it into one weight at a time. PEFT need not be installed."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from ..utils.checks import real
from .layouts import LazyTensor, PeftTensors

# Settings under which the adapted layer is not a plain linear one.
_UNMERGEABLE = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "megatron_config"),
    *("target_parameters", "use_bdlora", "use_qalora"),
)
# These, and the initialisations that are not plain, leave other base weights than those of the checkpoint.
_ALTER_THE_BASE = ("astra_config", "corda_config", "loftq_config", "lora_ga_config")
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")
# Settings that we apply, that the stored tensors already reflect, or that matter in training only.
_UNDERSTOOD = {
    *("alpha_pattern", "auto_mapping", "base_model_name_or_path", "bias", "ensure_weight_tying", "eva_config"),
    *("exclude_modules", "fan_in_fan_out", "inference_mode", "init_lora_weights", "layers_pattern"),
    *("layers_to_transform", "lora_alpha", "lora_bias", "lora_dropout", "megatron_core", "modules_to_save"),
    *("modules_to_tie", "peft_type", "peft_version", "qalora_group_size", "r", "rank_pattern", "revision"),
    *("runtime_config", "target_modules", "target_modules_to_tie", "task_type", "trainable_token_indices"),
    *("use_dora", "use_rslora", *_ALTER_THE_BASE),
}
_ROWS = "trainable_tokens_delta"  # in spite of its name, it holds the new rows themselves


class Adapter:
    def __init__(
        self,
        label: str,
        config: Mapping[str, Any],
        tensors: PeftTensors,
        scales: Mapping[str, float] | None = None,
        brings_its_base: bool = False,
    ) -> None:
        """`label` names it in messages. `scales`, by module, replace those that follow from the config."""
        self.label, self.config, self.scales = label, config, scales or {}
        self.whole, self.parts, self.originals = tensors
        self._check_kind(brings_its_base)
        if not self.parts and not self.whole:
            raise self._error("holds no tensor")

    def merges_into(self) -> set[str]:
        """The names of the weights that `merged` changes."""
        biases = {f"{module}.bias" for module, parts in self.parts.items() if "lora_B.bias" in parts}
        return {f"{module}.weight" for module in self.parts} | biases

    def touches(self, module: str) -> bool:
        return module in self.parts or f"{module}.weight" in self.whole

    def tie_head(self, embedding: str, head: str) -> LazyTensor | None:
        """For a base model whose head is its embedding: the head's weight before LoRA, or None for the base's."""
        # The head follows the embedding's trainable tokens, also under a LoRA of its own.
        if rows := self.parts.get(embedding, {}).get(_ROWS):
            self.parts.setdefault(head, {}).setdefault(_ROWS, rows)
        # PEFT trains a copy of a module in modules_to_save, so the head stays tied to the original.
        copied = _is_listed(embedding, self._list("modules_to_save")) and not self.config.get("ensure_weight_tying")
        return self.whole.get(f"{head}.weight") or (self.originals if copied else self.whole).get(f"{embedding}.weight")

    def check(self, shapes: Mapping[str, tuple[int, ...]], embedding: str) -> None:
        """Every part must fit a module of the model, and every module that the config names must have its parts."""
        for module, parts in self.parts.items():
            if len(shape := shapes.get(f"{module}.weight", ())) != 2:
                raise self._error(f"adapts {module!r}, which is no linear layer or embedding of this model")
            expected = self._part_shapes(module, shape[0], shape[1], is_embedding=module == embedding)
            if "lora_B.bias" in expected and f"{module}.bias" not in shapes:
                raise self._error(f"has lora_bias, which cannot be merged into {module}, a layer without a bias")
            for part in sorted(expected.keys() | parts.keys()):
                if part not in parts:
                    raise self._error(f"lacks {module}.{part}")
                if parts[part].shape != expected.get(part):
                    fitting = f"shape {list(expected[part])}" if part in expected else "no such tensor"
                    raise self._error(
                        f"holds {module}.{part} with shape {list(parts[part].shape)}, "
                        f"but its config and the model imply {fitting}"
                    )
        narrowed = self.config.get("layers_to_transform") is not None or self.config.get("exclude_modules")
        named = [] if narrowed or isinstance(self.config.get("target_modules"), str) else self._list("target_modules")
        named += self._list("modules_to_save")
        for module in (name.removesuffix(".weight") for name in shapes if name.endswith(".weight")):
            if _is_listed(module, named) and not self.touches(module):
                raise self._error(f"lacks the tensors of {module}, which its config names")

    def merged(self, name: str, base: torch.Tensor) -> torch.Tensor:
        module, _, kind = name.rpartition(".")
        parts = self.parts.get(module, {})
        if not parts or (kind != "weight" and "lora_B.bias" not in parts):
            return base
        result = base.to(torch.promote_types(base.dtype, torch.float32), copy=True)
        part = {key: tensor.read().to(result) for key, tensor in parts.items()}
        if kind != "weight":
            return result.add_(part["lora_B.bias"], alpha=self._scale(module))
        if _ROWS in part:
            result[self._token_ids(module)] = part[_ROWS]
        if pair := factors(part):
            result.addmm_(*pair, alpha=self._scale(module))
        if "lora_magnitude_vector" in part:
            result *= (part["lora_magnitude_vector"] / result.norm(dim=1))[:, None]
        return result

    def _check_kind(self, brings_its_base: bool) -> None:
        config = self.config
        if str(config.get("peft_type")).upper() != "LORA":
            raise self._error(f"has peft_type {config.get('peft_type')!r}, and only LoRA can be merged")
        refused = [key for key in _UNMERGEABLE if config.get(key)]
        if not brings_its_base:
            refused += ["init_lora_weights"] * (config.get("init_lora_weights") not in _PLAIN_INITS)
            refused += [key for key in _ALTER_THE_BASE if config.get(key)]
        if refused:
            raise self._error(
                f"has {refused[0]}={config[refused[0]]!r}, which cannot be merged here; "
                "merge it with PEFT's merge_and_unload(), and use the result"
            )
        if unknown := [key for key, value in config.items() if value and key not in _UNDERSTOOD]:
            warnings.warn(f"{self.label} is merged as plain LoRA, without {unknown}", stacklevel=6)

    def _part_shapes(self, module: str, rows: int, columns: int, is_embedding: bool) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        if _ROWS in self.parts[module]:
            if not all(type(each) is int and 0 <= each < rows for each in self._token_ids(module)):
                raise self._error(f"has trainable_token_indices outside the vocabulary of {rows} tokens")
            shapes[_ROWS] = (len(self._token_ids(module)), columns)
            if is_embedding or len(self.parts[module]) == 1:
                return shapes
        rank = self._setting(module, "r", "rank_pattern")
        self._scale(module)
        if is_embedding:
            if self.config.get("use_dora"):
                raise self._error("has use_dora on the embedding, which cannot be merged here")
            return {"lora_embedding_A": (rank, rows), "lora_embedding_B": (columns, rank)}
        shapes |= {"lora_A": (rank, columns), "lora_B": (rows, rank)}
        for key, part in (("use_dora", "lora_magnitude_vector"), ("lora_bias", "lora_B.bias")):
            if self.config.get(key):
                shapes[part] = (rows,)
        return shapes

    def _scale(self, module: str) -> float:
        if module in self.scales:
            return self.scales[module]
        where = f"in the config of {self.label},"
        rank = real(f"{where} r", self._setting(module, "r", "rank_pattern"), least=1, ends="[)")
        alpha = real(f"{where} lora_alpha", self._setting(module, "lora_alpha", "alpha_pattern"), ends="[)")
        return alpha / (rank**0.5 if self.config.get("use_rslora") else rank)

    def _setting(self, module: str, key: str, patterns_key: str) -> Any:
        """The value of the first pattern that matches the end of the module's name, else the general one."""
        patterns = self.config.get(patterns_key) or {}
        try:
            matching = (value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
            return next(matching, self.config.get(key, 8))  # 8 is PEFT's default for both
        except (AttributeError, re.error, RecursionError, OverflowError):
            raise self._error(f"has a {patterns_key} that does not map regular expressions to numbers") from None

    def _token_ids(self, module: str) -> list[int]:
        ids = self.config.get("trainable_token_indices")
        if isinstance(ids, dict) and ids:
            # A tied head is not listed, and follows the embedding.
            ids = next((each for name, each in ids.items() if _is_listed(module, [name])), next(iter(ids.values())))
        return ids if isinstance(ids, list) else []

    def _list(self, key: str) -> list[str]:
        names = self.config.get(key) or []
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise self._error(f"has a {key} that is not a list of names")
        return list(names)

    def _error(self, fault: str) -> ValueError:
        return ValueError(f"{self.label} {fault}")


def factors(parts: Mapping[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The two matrices whose product, scaled, a LoRA adds to a weight."""
    if "lora_embedding_A" in parts and "lora_embedding_B" in parts:
        return parts["lora_embedding_A"].t(), parts["lora_embedding_B"].t()
    return (parts["lora_B"], parts["lora_A"]) if "lora_A" in parts and "lora_B" in parts else None


def _is_listed(module: str, names: list[str]) -> bool:
    return any(module == name or module.endswith(f".{name}") for name in names)
