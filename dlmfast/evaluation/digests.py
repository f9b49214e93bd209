"""Digests of a checkpoint's files and of a loaded model, which tell whether a stored result came from the same one."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ..loading.locate import ADAPTER_CONFIG, ADAPTER_FILES, TOKENIZER_FILES, WEIGHT_FILES, Location, present, shards_of
from .content import Content, digest, of_code

_CHUNK = 1 << 20  # small enough to stay in the processor's cache between the read and the hash
_READERS = 8
_THREADS_FROM = 1 << 28  # bytes. Each thread reserves address space, which a small job under `ulimit -v` may lack
_SAMPLE = 1 << 16


def weight_files(folder: Path) -> list[Path]:
    return [shard for first in present(folder, WEIGHT_FILES)[:1] for shard in shards_of(first)]


def of_checkpoint(found: Location) -> dict[str, str | None]:
    """Of the files that `load` reads. A trainer's logs and optimizer state may change without changing the model."""
    configs = present(found.folder, ["config.json", "generation_config.json"])
    tokenizer = present(found.tokenizer, TOKENIZER_FILES)
    if not present(found.tokenizer, ["tokenizer.json"]):  # a masked LM may have an older kind of vocabulary
        tokenizer += [*present(found.tokenizer, ["vocab.txt"]), *sorted(found.tokenizer.glob("*.model"))]
    adapter = present(found.adapter, [ADAPTER_CONFIG, *ADAPTER_FILES]) if found.adapter else []
    return {
        "model_digest": of_files([*configs, *weight_files(found.folder)]),
        "tokenizer_digest": of_files(tokenizer),
        "adapter_digest": of_files(adapter) if adapter else None,
    }


def of_files(paths: Sequence[Path]) -> str:
    """Of the files' names and every byte in them, wherever their folder is."""

    def chunks(path: Path) -> Iterator[Any]:
        yield path.name
        buffer = memoryview(bytearray(_CHUNK))
        with path.open("rb", buffering=0) as file:
            while count := file.readinto(buffer):
                yield buffer[:count]

    if sum(path.stat().st_size for path in paths) < _THREADS_FROM:
        return digest(digest(chunks(path)) for path in paths)
    with ThreadPoolExecutor(_READERS) as readers:
        return digest(readers.map(digest, map(chunks, paths)))


def of_model(model: Any) -> str:
    """Of a loaded model's config and every weight."""
    if not hasattr(model, "named_modules"):
        return of_code(model)
    config = getattr(getattr(model, "config", None), "__dict__", {})
    parts = [Content().of({key: value for key, value in sorted(config.items()) if not key.startswith("_")})]
    # Module by module, because a whole state_dict would hold an unpacked copy of every packed weight at once.
    for name, module in model.named_modules():
        tensors: dict[str, Any] = {}
        module._save_to_state_dict(tensors, f"{name}.", False)
        parts.append(Content().of(tensors))
    return digest(parts)


def of_tokenizer(tokenizer: Any) -> str:
    if hasattr(tokenizer, "backend_tokenizer"):
        # Each call of a tokenizer overwrites its padding and truncation.
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    else:
        rules = [sorted(tokenizer.get_vocab().items()), list(getattr(tokenizer, "bpe_ranks", ()))]
    return digest([json.dumps([rules, tokenizer.chat_template, tokenizer.special_tokens_map], default=str)])


def sampled_of_folder(folder: Path) -> str:
    """Of the two ends of each file. It matches a model with results that have no other digest."""
    state = hashlib.sha256()
    kinds = (".json", ".safetensors", ".bin", ".jinja")
    for path in sorted(path for path in folder.iterdir() if path.suffix in kinds and path.is_file()):
        with path.open("rb") as file:
            state.update(file.read(_SAMPLE))
            file.seek(max(path.stat().st_size - _SAMPLE, 0))
            state.update(file.read())
    return state.hexdigest()[:16]


def sampled_of_model(model: Any) -> str:
    """The same for a loaded model: of the first values of each weight."""
    state = hashlib.sha256(type(model).__name__.encode())
    for tensor in model.parameters() if hasattr(model, "parameters") else ():
        # A weight that is packed for oneDNN cannot be sliced. For any other, to_dense does nothing.
        state.update(repr((tensor.dtype, tensor.shape, tensor.to_dense().flatten()[:16].tolist())).encode())
    return state.hexdigest()[:16]
