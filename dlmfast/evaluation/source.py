"""The model under evaluation. It is loaded only when a question needs it, and once for a whole sweep."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import bundled

BUNDLED = "bundled"
_SAMPLE = 1 << 16  # bytes read from each end of a file


class Source:
    """`model` is None or "bundled", a folder, a name on the hub, or a loaded (model, tokenizer)."""

    def __init__(self, model: Any, device: Any = "auto", dtype: Any = "auto", revision: str | None = None) -> None:
        self.device, self.dtype, self.revision = device, str(dtype).removeprefix("torch."), revision
        self.loaded: tuple[Any, Any] | None = None
        self.failure: str | None = None
        self.before_loading: Callable[[], object] = lambda: None
        self.given = isinstance(model, tuple | list) and len(model) == 2
        if self.given:
            if (device, dtype, revision) != ("auto", "auto", None):
                raise ValueError("device, dtype and revision are for loading, and this model is loaded already")
            self.loaded = (model[0], model[1])
            self.location = str(getattr(model[1], "name_or_path", "") or type(model[0]).__name__)
        elif model is None or isinstance(model, str | os.PathLike):
            self.location = str(bundled.FOLDER) if model in (None, BUNDLED) else os.path.expanduser(model)
        else:
            raise ValueError(f"model must be a folder, a name on the hub or (model, tokenizer), not a {type(model)}")
        self.is_bundled = Path(self.location).resolve() == bundled.FOLDER.resolve()
        self.name = BUNDLED if self.is_bundled else self.location

    def get(self) -> tuple[Any, Any]:
        if self.failure is not None:  # a sweep's later runs would only wait for the same error
            raise OSError(self.failure)
        if self.loaded is None:
            from ..loading.api import load

            self.before_loading()
            try:
                self.loaded = load(self.location, self.device, self.dtype, revision=self.revision)
            except Exception as error:
                self.failure = str(error)
                raise
        return self.loaded

    def identity(self) -> str:
        """Tells this model from another, and from its own folder after more training. A moved folder keeps it."""
        digest = hashlib.sha256()
        if self.given:
            model = self.get()[0]
            digest.update(type(model).__name__.encode())
            for tensor in model.parameters() if hasattr(model, "parameters") else ():
                # A weight that is packed for oneDNN cannot be sliced. For any other, to_dense does nothing.
                first = tensor.to_dense().flatten()[:16].tolist()
                digest.update(repr((tensor.dtype, tensor.shape, first)).encode())
        elif Path(self.location).is_dir():
            for path in sorted(Path(self.location).iterdir()):
                if path.suffix in (".json", ".safetensors", ".bin", ".jinja") and path.is_file():
                    with path.open("rb") as file:
                        digest.update(file.read(_SAMPLE))
                        file.seek(max(path.stat().st_size - _SAMPLE, 0))
                        digest.update(file.read())
        else:
            return f"{self.location}@{self.revision}" if self.revision else self.location
        return digest.hexdigest()[:16]
