"""A checkpoint's tensors, with its adapter's, checked against its config."""

from __future__ import annotations

import dataclasses
import itertools
import warnings
from pathlib import Path
from typing import Any

import torch

from ..models.architecture import read_architecture
from ..models.families import FAMILIES
from ..models.weights import Weights
from .adapter import Adapter
from .locate import ADAPTER_CONFIG, WEIGHT_FILES, Location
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
        self.adapter = Adapter(location.adapter) if location.adapter else None
        self.stored = list_tensors(location.folder, WEIGHT_FILES)
        read = {tensor.path for tensor in self.stored.values()} | (self.adapter.files if self.adapter else set())
        self._unstack_experts()
        embedding_name, head_name = (f"{self.arch.name(role)}.weight" for role in ("embedding", "head"))
        if self.arch.tied_head and head_name in self.stored:
            # Of two tied tensors, safetensors' save_model and accelerate keep one, which may be the head.
            self.stored.setdefault(embedding_name, self.stored[head_name])
        if embedding := self.stored.get(embedding_name):
            self._settle_head(embedding)
            self.stored |= self.adapter.whole if self.adapter else {}
            self._settle_vocabulary(tokenizer_size)
        self.arch = read_architecture(self.config)
        self.shapes = self.arch.shapes()
        self._check(location.folder)
        _warn_of_unread_weights(location, read)
        assert embedding is not None
        self.dtype = dtype or embedding.dtype

    def tensor(self, name: str) -> torch.Tensor:
        tensor = self.stored[name].read()
        return self.adapter.merged(name, tensor) if self.adapter else tensor

    def _unstack_experts(self) -> None:
        """dFactory, which fine-tunes LLaDA2.0, saves each projection of a layer's experts as one tensor."""
        if (mixture := self.arch.mixture) is None:
            return
        for layer, role in itertools.product(range(self.arch.layers), ("expert_gate", "expert_up", "expert_down")):
            name = self.arch.name(role, layer).replace(".experts.0.", ".experts.")
            if name in self.stored and self.stored[name].shape[:1] == (mixture.experts,):
                stack = self.stored.pop(name)
                for expert in range(mixture.experts):
                    entry = dataclasses.replace(stack, shape=stack.shape[1:], index=expert)
                    self.stored[f"{self.arch.name(role, layer, expert)}.weight"] = entry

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
        if head is None and self.adapter and any(map(self.adapter.touches, modules)):
            head = self.adapter.tied_head(*modules, embedding)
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
            # LLaDA2.0's class saves empty matrices for a shared expert that its config turns off.
            if tensor.shape != self.shapes.get(name) and (name in self.shapes or 0 not in tensor.shape):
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


def _warn_of_unread_weights(location: Location, read: set[Path]) -> None:
    read = {path.resolve() for path in read}
    for folder in {location.folder, location.adapter or location.folder}:
        files = [path for path in folder.iterdir() if path.suffix in (".safetensors", ".bin", ".pt", ".pth")]
        adapters = [path.parent for path in folder.glob(f"*/{ADAPTER_CONFIG}")]
        unread = [path.name for path in files if path.resolve() not in read]
        unread += [f"{path.name}/" for path in adapters if not any(path.resolve() == each.parent for each in read)]
        if unread := sorted(name for name in unread if not name.startswith(_TRAINING_STATE)):
            warnings.warn(f"{folder} holds other weights, which are not read: {', '.join(unread[:5])}", stacklevel=4)
