"""The model under evaluation. It is loaded only when a question needs it, and once for a whole sweep."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import bundled
from ..loading.locate import Location, locate, read_config
from ..loading.tokenizer import load_tokenizer, read_template
from ..models.architecture import read_decoding
from ..models.families import FAMILIES, Decoding
from ..options import LoadConfig
from ..utils.checks import one_of
from . import digests
from .config import DTYPES, dtype_name

_STORED_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class Source:
    """`model` is None or "bundled", a folder, a name on the hub, or a loaded (model, tokenizer)."""

    def __init__(self, model: Any, loading: LoadConfig | None = None) -> None:
        self.loading = loading or LoadConfig()
        self.loaded: tuple[Any, Any] | None = None
        self.before_loading: Callable[[], object] = lambda: None
        self._failure: str | None = None
        self._given = isinstance(model, tuple | list) and len(model) == 2
        if self._given:
            if named := [name for name, value in vars(self.loading).items() if value != getattr(LoadConfig, name)]:
                raise ValueError(f"this model is loaded already, so {' and '.join(named)} cannot be chosen")
            if not hasattr(model[1], "get_vocab"):
                raise ValueError(
                    f"the second of (model, tokenizer) must be a tokenizer, not a {type(model[1]).__name__}"
                )
            self.loaded = (model[0], model[1])
            self.location = str(getattr(model[1], "name_or_path", "") or type(model[0]).__name__)
        elif model is None or isinstance(model, str | os.PathLike):
            self.location = str(bundled.FOLDER) if model in (None, bundled.NAME) else os.path.expanduser(model)
        else:
            raise ValueError(f"model must be a folder, a name on the hub or (model, tokenizer), not a {type(model)}")
        one_of("dtype", dtype_name(self.loading.dtype), DTYPES)
        self.is_bundled = Path(self.location).resolve() == bundled.FOLDER.resolve()
        self.name = bundled.NAME if self.is_bundled else self.location

    def get(self) -> tuple[Any, Any]:
        if self._failure is not None:  # a sweep's later runs would only wait for the same error
            raise OSError(self._failure)
        if self.loaded is None:
            from ..loading.api import load

            self.before_loading()
            try:
                self.loaded = load(self.location, **vars(self.loading))
            except Exception as error:
                self._failure = str(error)
                raise
        return self.loaded

    @functools.cached_property
    def family(self) -> tuple[str | None, Decoding]:
        """The family's name, and how it is decoded by default. Only the model's config is read."""
        if self._given:
            import torch

            from ..models.info import describe

            info = describe(self.get()[0], torch.device("cpu"))
            return info.family, info.decoding
        config, name = read_config(self.location, self.loading.revision, self.loading.family)
        return name, read_decoding(config, name) if name else Decoding()

    @functools.cached_property
    def template(self) -> str | None:
        """The chat template that the user has named."""
        return read_template(self.loading.chat_template)

    @functools.cached_property
    def template_defaults(self) -> dict[str, Any]:
        """Those of the family's variables that the model's chat template reads."""
        name = self.family[0]
        if name is None or not (defaults := FAMILIES[name].template_defaults):
            return {}
        tokenizer = self.loaded[1] if self.loaded else load_tokenizer(self._folders.tokenizer, self.template)
        return {key: value for key, value in defaults.items() if key in str(tokenizer.chat_template)}

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """The model's part of a run's config. It names content and not paths, so that folders may move."""
        try:
            identity = {"family": self.family[0], **(self._of_pair() if self._given else self._of_files())}
        except (ValueError, OSError):
            self.get()  # `load` knows best what is wrong with a checkpoint, and its error is remembered
            raise
        return identity | {"dtype": dtype_name(self.loading.dtype)}

    def stored_dtype(self) -> str:
        """What dtype="auto" stands for, if the checkpoint's headers tell; else "auto"."""
        from safetensors import SafetensorError, safe_open

        kinds = set()
        for path in [] if self._given else digests.weight_files(self._folders.folder):
            try:
                with safe_open(path, "numpy") as file:
                    kinds |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
            except SafetensorError:  # weights in another format
                continue
        floats = [_STORED_DTYPES[kind] for kind in kinds if kind in _STORED_DTYPES]
        return floats[0] if len(floats) == 1 else "auto"

    def _of_pair(self) -> dict[str, Any]:
        from ..models.info import unwrap

        model, tokenizer = self.get()
        return {
            "model_digest": digests.of_model(unwrap(model)),
            "tokenizer_digest": digests.of_tokenizer(tokenizer),
            "adapter_digest": None,  # an adapter is part of a loaded model's weights
            "sampled_digest": digests.sampled_of_model(model),
            "quantize": getattr(unwrap(model), "quantize", None),
        }

    def _of_files(self) -> dict[str, Any]:
        folder, revision = Path(self.location), self.loading.revision
        on_hub = f"{self.location}@{revision}" if revision else self.location
        return digests.of_checkpoint(self._folders) | {
            "sampled_digest": digests.sampled_of_folder(folder) if folder.is_dir() else on_hub,
            "quantize": self.loading.quantize,
        }

    @functools.cached_property
    def _folders(self) -> Location:
        return locate(self.location, self.loading.revision, self.loading.adapter, self.loading.tokenizer)
