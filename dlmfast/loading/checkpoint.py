"""A checkpoint's tensors, with its adapter's, checked against its config."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch

from ..models.adapter import Adapter
from ..models.architecture import Architecture, read_architecture
from ..models.families import FAMILIES
from ..models.layouts import adapter_names, is_unused, split_peft, unstack_experts
from ..models.origin import Origin
from ..models.weights import Weights
from .locate import ADAPTER_CONFIG, ADAPTER_FILES, WEIGHT_FILES, Location, read_object
from .tensor_files import StoredTensor, list_tensors

# What trainers save in order to resume, which is no part of the model.
_TRAINING_STATE = (
    *("training_args", "optimizer", "scheduler", "scaler", "sampler", "rng_state"),
    *("pytorch_model_fsdp", "checkpoint-"),
)


class Checkpoint(Weights):
    """Every file's header is checked before the model is built. `config` is corrected to say what is stored."""

    def __init__(
        self,
        config: dict[str, Any],
        location: Location,
        tokenizer_size: int,
        device: torch.device,
        dtype: torch.dtype | None,
        quantize: str | None,
    ) -> None:
        self.config, self.device, self.quantize = dict(config), device, quantize
        self.arch = read_architecture(config)
        self.adapter: Adapter | None
        self.adapter, read = _read_adapter(location.adapter) if location.adapter else (None, set())
        self.stored = _list_base(location.folder, self.arch)
        paths = {tensor.path for tensor in self.stored.values()}
        self.origin = Origin(_BaseFiles(location.folder.absolute(), self.arch, _stamps(paths)).tensors)
        if embedding := self.stored.get(f"{self.arch.name('embedding')}.weight"):
            self._settle_head(embedding)
            self.stored |= cast(dict[str, StoredTensor], self.adapter.whole if self.adapter else {})
            self._settle_vocabulary(tokenizer_size)
        self.arch = read_architecture(self.config)
        self.shapes = self.arch.shapes()
        self._check(location.folder)
        _warn_of_unread_weights(location, read | paths)
        if self.adapter:
            self.origin.adapted |= self.adapter.merges_into() | (self.adapter.whole.keys() & self.shapes.keys())
        assert embedding is not None
        self.dtype = dtype or embedding.dtype

    def tensor(self, name: str) -> torch.Tensor:
        tensor = self.stored[name].read()
        return self.adapter.merged(name, tensor) if self.adapter else tensor

    def _settle_head(self, embedding: StoredTensor) -> None:
        """Trainers often leave a config saying "tied" when the head no longer is the embedding."""
        if not self.arch.tied_head:
            return
        modules = self.arch.name("embedding"), self.arch.name("head")
        head = self.stored.pop(f"{modules[1]}.weight", None)
        if head is not None and head.equals(embedding):
            head = None
        if head is not None and FAMILIES[self.arch.family].always_tied:
            warnings.warn(
                f"the stored {modules[1]} is not used, since the config ties it to the embedding", stacklevel=4
            )
            head = None
        self.origin.tied_head = head is None
        if head is None and self.adapter and any(map(self.adapter.touches, modules)):
            head = cast(StoredTensor, self.adapter.tie_head(*modules) or embedding)
            self.origin.adapted.add(f"{modules[1]}.weight")
        if head is not None:
            self.stored[f"{modules[1]}.weight"] = head
            self.config[FAMILIES[self.arch.family].keys["tied_head"][0]] = False

    def _settle_vocabulary(self, tokenizer_size: int) -> None:
        """After resize_token_embeddings, the config of an adapter's base, or one of LLaDA's two keys, is stale."""
        shape = self.stored[f"{self.arch.name('embedding')}.weight"].shape
        rows = shape[0] if shape else 0
        # Resizing to the tokenizer can also shrink a matrix, since the original has spare rows.
        if rows != self.arch.vocab and rows >= min(self.arch.vocab, tokenizer_size):
            self.config |= dict.fromkeys(FAMILIES[self.arch.family].keys["vocab"], rows)

    def _check(self, folder: Path) -> None:
        for name, tensor in self.stored.items():
            if tensor.shape != self.shapes.get(name) and not is_unused(name, tensor, self.shapes):
                expected = f"shape {list(self.shapes[name])}" if name in self.shapes else "no such tensor"
                advice = "; merge a PEFT model before saving it whole" if name.startswith("base_model.") else ""
                raise ValueError(
                    f"{tensor.path} holds {tensor.key[:200]!r} with shape {list(tensor.shape)}, "
                    f"but the config implies {expected}{advice}"
                )
        if missing := [name for name in self.shapes if name not in self.stored]:
            raise ValueError(f"the checkpoint in {folder} lacks {len(missing)} tensors, the first being {missing[0]}")
        if self.adapter:
            self.adapter.check(self.shapes, self.arch.name("embedding"))


@dataclass(frozen=True)
class _BaseFiles:
    """Holds no file open, so that a model that keeps it can be copied, and costs no memory."""

    folder: Path
    arch: Architecture
    stamps: dict[Path, tuple[int, int]]

    def tensors(self) -> dict[str, StoredTensor]:
        if not all(path.is_file() for path in self.stamps) or _stamps(set(self.stamps)) != self.stamps:
            raise ValueError(f"the files in {self.folder} have changed since the model was loaded")
        tensors = _list_base(self.folder, self.arch)
        if any(tensor.path not in self.stamps for tensor in tensors.values()):
            raise ValueError(f"other weights have been saved to {self.folder} since the model was loaded")
        return tensors


def _stamps(paths: set[Path]) -> dict[Path, tuple[int, int]]:
    return {path.absolute(): (path.stat().st_size, path.stat().st_mtime_ns) for path in paths}


def _list_base(folder: Path, arch: Architecture) -> dict[str, StoredTensor]:
    stored = list_tensors(folder, WEIGHT_FILES)
    unstack_experts(arch, stored)
    embedding, head = (f"{arch.name(role)}.weight" for role in ("embedding", "head"))
    if arch.tied_head and head in stored:
        # Of two tied tensors, safetensors' save_model and accelerate keep one, which may be the head.
        stored.setdefault(embedding, stored[head])
    return stored


def _read_adapter(folder: Path) -> tuple[Adapter, set[Path]]:
    """The adapter, and the files of its tensors."""
    config, stored = read_object(folder / ADAPTER_CONFIG), list_tensors(folder, ADAPTER_FILES)
    if len(names := adapter_names(stored)) > 1:
        raise ValueError(f"{folder} holds the adapters {', '.join(names)} in one file, and only one can be merged")
    adapter = Adapter(f"the adapter in {folder}", config, split_peft(stored, next(iter(names), None)))
    return adapter, {tensor.path for tensor in stored.values()}


def _warn_of_unread_weights(location: Location, read: set[Path]) -> None:
    read = {path.resolve() for path in read}
    for folder in {location.folder, location.adapter or location.folder}:
        files = [path for path in folder.iterdir() if path.suffix in (".safetensors", ".bin", ".pt", ".pth")]
        adapters = [path.parent for path in folder.glob(f"*/{ADAPTER_CONFIG}")]
        unread = [path.name for path in files if path.resolve() not in read]
        unread += [f"{path.name}/" for path in adapters if not any(path.resolve() == each.parent for each in read)]
        if unread := sorted(name for name in unread if not name.startswith(_TRAINING_STATE)):
            warnings.warn(f"{folder} holds other weights, which are not read: {', '.join(unread[:5])}", stacklevel=4)
