"""Lists the tensors in safetensors and PyTorch files, and reads them one at a time."""

from __future__ import annotations

import pickle
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ..models.layouts import is_derived, official_name
from ..utils.limits import MAX_TENSORS
from .locate import present, shards_of

_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# A file is mapped anew after this many bytes, so that pages already copied do not stay in the process's memory.
_REMAP_AFTER = 1 << 27
_GATHER = "gather DeepSpeed's partitioned weights with its zero_to_fp32.py"


class _Reader:
    """Keeps one file open."""

    def __init__(self) -> None:
        self.path: Path | None = None
        self.file: Any = None  # an open safetensors file, or a state dict
        self.read_bytes = 0

    def read(self, path: Path, key: str, index: int | None) -> torch.Tensor:
        if path != self.path or (self.read_bytes > _REMAP_AFTER and _is_mapped(path)):
            self.path = self.file = None  # so that two files are never in memory at once
            self.file = safe_open(path, framework="pt") if _is_safetensors(path) else _unpickle(path)
            self.path, self.read_bytes = path, 0
        if isinstance(self.file, dict):
            tensor = self.file[key] if index is None else self.file[key][index]
        else:
            tensor = self.file.get_tensor(key) if index is None else self.file.get_slice(key)[index : index + 1][0]
        self.read_bytes += tensor.nbytes
        return tensor.detach()


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    reader: _Reader
    index: int | None = None  # set where this is one entry of a stack that is stored under `key`

    def read(self) -> torch.Tensor:
        return self.reader.read(self.path, self.key, self.index)

    def entry(self, index: int) -> StoredTensor:
        return replace(self, shape=self.shape[1:], index=index)

    def equals(self, other: StoredTensor) -> bool:
        return self.shape == other.shape and torch.equal(self.read(), other.read())


def list_tensors(folder: Path, names: Sequence[str]) -> dict[str, StoredTensor]:
    """The tensors in the first of the named files that the folder has, by their official names."""
    found = present(folder, names)
    if not found:
        advice = f"; {_GATHER}" if any(folder.glob("global_step*")) else ""
        raise FileNotFoundError(f"{folder} has neither {' nor '.join(names)}{advice}")
    reader, tensors = _Reader(), dict[str, StoredTensor]()
    for path in shards_of(found[0]):
        for key, shape, kind in _header(path):
            name, dtype = official_name(key), _FLOATS.get(kind) if isinstance(kind, str) else kind
            if is_derived(name):
                continue
            if dtype is None or dtype not in _FLOATS.values():
                raise ValueError(
                    f"{path} stores {key!r} as {kind}; quantised checkpoints are not implemented, "
                    "so load the original one with --quantize int8"
                )
            if shape == (0,):
                raise ValueError(f"{path} holds {key[:200]!r} without its values, as ZeRO-3 saves it; {_GATHER}")
            tensor = StoredTensor(path, key, shape, dtype, reader)
            if name in tensors and not tensor.equals(tensors[name]):
                raise ValueError(f"{name!r} has different values in {tensors[name].path} and in {path}")
            tensors[name] = tensor
        _check_count(folder, len(tensors))
    return tensors


def _check_count(path: Path, count: int) -> None:
    if count > MAX_TENSORS:
        raise ValueError(f"{path} holds more than the limit of {MAX_TENSORS} tensors")


def _header(path: Path) -> list[tuple[str, tuple[int, ...], str | torch.dtype]]:
    if not path.is_file():
        raise FileNotFoundError(f"the shard {path} is missing")
    with path.open("rb") as stream:
        if stream.read(23) == b"version https://git-lfs":
            raise OSError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull` in {path.parent}")
    if not _is_safetensors(path):
        return [(key, tuple(tensor.shape), tensor.dtype) for key, tensor in _unpickle(path).items()]
    try:
        with safe_open(path, framework="pt") as file:
            _check_count(path, len(keys := file.keys()))
            slices = {key: file.get_slice(key) for key in keys}
            return [(key, tuple(each.get_shape()), each.get_dtype()) for key, each in slices.items()]
    except SafetensorError as error:
        raise _damaged(path, error) from None


def _unpickle(path: Path) -> dict[str, torch.Tensor]:
    # Before 2.6, a crafted file could run code in spite of weights_only (CVE-2025-32434).
    if torch.__version__ < "2.6":
        raise ValueError(f"{path} is a pickle, which torch {torch.__version__} cannot read safely; upgrade to 2.6")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=_is_mapped(path))
    except pickle.UnpicklingError:
        raise ValueError(f"{path} is damaged, or holds more than tensors; pickled code is never run") from None
    except Exception as error:  # a damaged pickle can raise nearly any type
        raise _damaged(path, error) from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a state dict, not a {type(content).__name__}")
    for key, value in content.items():
        is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta
        if not (isinstance(key, str) and is_dense):
            label = repr(key[:100]) if isinstance(key, str) else f"key of type {type(key).__name__}"
            raise ValueError(f"{path} must hold a state dict, but its {label} does not name a dense tensor")
    return content


def _is_safetensors(path: Path) -> bool:
    return path.suffix not in (".bin", ".pt", ".pth")


def _is_mapped(path: Path) -> bool:
    """The format that torch wrote before 1.6 can only be read whole."""
    return _is_safetensors(path) or zipfile.is_zipfile(path)


def _damaged(path: Path, error: Exception) -> OSError:
    reason = " ".join(str(error).split())[:200] or type(error).__name__
    return OSError(f"the shard {path} is truncated or damaged; download it again ({reason})")
