"""Finds a checkpoint's files, checks them all, and streams its tensors to the device."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from ..models.architecture import Architecture
from ..models.linear import Linear

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
_STORED_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing")
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content


def read_config(source: str, revision: str | None) -> dict[str, Any]:
    """The config alone, so that a model we cannot run is refused before its weights are downloaded."""
    if Path(source).is_dir():
        return read_json(Path(source, "config.json"))
    if Path(source).exists():
        raise NotADirectoryError(f"{source} is a file; give the folder that holds config.json")
    return read_json(Path(_from_hub("hf_hub_download", source, filename="config.json", revision=revision)))


def fetch(source: str, revision: str | None) -> Path:
    """The folder with the weights and the tokenizer. Python files are never downloaded."""
    if Path(source).is_dir():
        return Path(source)
    patterns = ["*.json", "*.safetensors", "merges.txt", "*.jinja"]
    return Path(_from_hub("snapshot_download", source, allow_patterns=patterns, revision=revision))


def _from_hub(function: str, source: str, **options: Any) -> str:
    import huggingface_hub

    try:
        return getattr(huggingface_hub, function)(source, **options)
    except Exception as error:  # the hub's error classes, and its HTTP library, vary between releases
        reason = " ".join(str(error).split())
        raise OSError(f"{source!r} is not a folder, and could not be fetched from the hub: {reason}") from error


class Checkpoint:
    """The safetensors of one folder, as `Weights`. Every header is checked before any tensor is read."""

    def __init__(self, folder: Path, arch: Architecture, device: torch.device, dtype: torch.dtype | None) -> None:
        self.shapes, self.device = arch.shapes(), device
        self.files: dict[str, Path] = {}
        stored = {}
        # A tied checkpoint may carry its head too, and older ones carry RoPE's frequencies.
        spare = (f"{arch.name('head')}.weight", "inv_freq")
        for path in _shards(folder):
            for name, shape, kind in _header(path):
                if name not in self.shapes and name.endswith(spare):
                    continue
                if shape != self.shapes.get(name):
                    expected = f"shape {list(self.shapes[name])}" if name in self.shapes else "no such tensor"
                    raise ValueError(f"{path} holds {name} with shape {list(shape)}, but the config implies {expected}")
                if kind not in _STORED_DTYPES:
                    raise ValueError(f"{path} stores {name} as {kind}; quantised weights are not implemented")
                self.files[name], stored[name] = path, _STORED_DTYPES[kind]
        if missing := [name for name in self.shapes if name not in self.files]:
            raise ValueError(f"the checkpoint in {folder} lacks {len(missing)} tensors, the first being {missing[0]}")
        self.dtype = dtype or stored[f"{arch.name('embedding')}.weight"]

    def vector(self, name: str) -> torch.Tensor:
        return self._joined([f"{name}.weight"])

    def embedding(self, name: str) -> nn.Module:
        return nn.Embedding.from_pretrained(self._joined([f"{name}.weight"]))

    def linear(self, names: Sequence[str]) -> nn.Module:
        bias = self._joined([f"{name}.bias" for name in names]) if f"{names[0]}.bias" in self.shapes else None
        return Linear(self._joined([f"{name}.weight" for name in names]), bias)

    def _joined(self, names: Sequence[str]) -> torch.Tensor:
        heights = [self.shapes[name][0] for name in names]
        joined = torch.empty((sum(heights), *self.shapes[names[0]][1:]), dtype=self.dtype, device=self.device)
        for name, part in zip(names, joined.split(heights), strict=True):
            # Mapped anew for each tensor, so that pages already copied do not stay in the process's memory.
            with safe_open(self.files[name], framework="pt") as file:
                part.copy_(file.get_tensor(name))
        return joined


def _shards(folder: Path) -> list[Path]:
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    if not (folder / INDEX).exists():
        raise FileNotFoundError(f"{folder} has neither {SINGLE} nor {INDEX}; only safetensors weights are read")
    names = read_json(folder / INDEX).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise ValueError(f"{folder / INDEX} has no weight_map from tensor names to file names")
    if outside := [name for name in names.values() if Path(name).name != name]:
        raise ValueError(f"{folder / INDEX} names a shard outside its folder: {outside[0]}")
    return [folder / name for name in sorted(set(names.values()))]


def _header(path: Path) -> Iterable[tuple[str, tuple[int, ...], str]]:
    if not path.is_file():
        raise FileNotFoundError(f"the shard {path} is missing")
    try:
        with safe_open(path, framework="pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return [(name, tuple(each.get_shape()), each.get_dtype()) for name, each in slices.items()]
    except SafetensorError as error:
        raise OSError(f"the shard {path} is truncated or damaged; download it again ({error})") from None
