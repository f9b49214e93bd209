"""From a model's name to the local folders that hold its weights, adapter and tokenizer."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .. import bundled
from ..models.families import FAMILIES, FAMILY_KEY, family_of, refuse_unsupported
from ..utils.files import read_json
from ..utils.limits import MAX_DOCUMENT_LENGTH, MAX_TEXT_LENGTH

# Each list is in order of preference.
WEIGHT_FILES = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
]
ADAPTER_FILES = ["adapter_model.safetensors", "adapter_model.bin"]
ADAPTER_CONFIG = "adapter_config.json"
VOCABULARY_FILES = ["tokenizer.json", "vocab.json", "merges.txt"]
TOKENIZER_FILES = [
    *(*VOCABULARY_FILES, "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json"),
]
# On the hub `*` also matches a slash. No pattern begins with it, so a trainer's checkpoint-N/ folders are skipped.
_SMALL_FILES = ["config.json", "generation_config.json", *TOKENIZER_FILES, ADAPTER_CONFIG, ADAPTER_FILES[0]]
_SAFETENSORS = [*WEIGHT_FILES[:2], "model-*-of-*.safetensors"]


class Location(NamedTuple):
    folder: Path  # the base weights
    adapter: Path | None
    tokenizer: Path


def read_name(argument: str, name: Any) -> str:
    """A folder or a name on the hub."""
    if not isinstance(name, str | os.PathLike) or not str(name):
        raise ValueError(f"{argument} must be a folder or a name on the hub, not {name!r}")
    source = str(bundled.FOLDER) if name == "bundled" else os.path.expanduser(name)
    if os.path.exists(source) and not os.path.isdir(source):
        raise NotADirectoryError(f"{source} is a file; give the folder that holds it")
    return source


def read_object(path: Path, limit: int = MAX_TEXT_LENGTH) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing")
    if not isinstance(content := read_json(path, limit), dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content


def read_config(name: Any, revision: str | None = None, family: str | None = None) -> tuple[dict[str, Any], str | None]:
    """The config, and the name of its family, or None. Nothing else is downloaded, so a refusal is quick."""
    config, names = _config_and_names(read_name("the model", name), revision)
    if family is not None:
        config[FAMILY_KEY] = family
    refuse_unsupported(config, *names)
    found = family_of(config, *names)
    if found is not None and FAMILIES[found].variant:  # the config alone would not tell it
        config[FAMILY_KEY] = found
    return config, found


def locate(name: Any, revision: str | None = None, adapter: Any = None, tokenizer: Any = None) -> Location:
    """Downloads what is on the hub, but never a Python file. It reads no tensor."""
    folders = [_fetch(read_name("the model", name), revision)]
    if _is_adapter(folders[0]) and not present(folders[0], WEIGHT_FILES):
        folders.append(_fetch(*_base_of(folders[0])))
    adapters = [folder for folder in folders if _is_adapter(folder)]
    if adapter is not None:
        folders.insert(0, _fetch(read_name("adapter", adapter), None, weights=False))
        adapters.append(folders[0])
    if len({folder.resolve() for folder in adapters}) > 1:
        raise ValueError(f"there are two adapters, in {adapters[0]} and in {adapters[1]}, and only one can be merged")
    if tokenizer is None:
        # A fine-tune that added tokens saves its tokenizer with its adapter.
        own = next((folder for folder in folders if present(folder, VOCABULARY_FILES)), folders[-1])
        for path in present(folders[0], TOKENIZER_FILES)[:1] if own != folders[0] else ():
            warnings.warn(f"{path} is not read: with no vocabulary beside it, {own}'s tokenizer is used", stacklevel=3)
    else:
        own = fetch_tokenizer(tokenizer)
    return Location(folders[-1], next(iter(adapters), None), own)


def fetch_tokenizer(name: Any) -> Path:
    source = read_name("tokenizer", name)
    return Path(source) if os.path.isdir(source) else _download(source, None, TOKENIZER_FILES)


def present(folder: Path, names: Sequence[str]) -> list[Path]:
    # lexists, so that a broken link is reported, and not passed over.
    return [folder / name for name in names if os.path.lexists(folder / name)]


def shards_of(path: Path) -> list[Path]:
    """The files that an index lists; any other file stands for itself."""
    if not path.name.endswith(".index.json"):
        return [path]
    names = read_object(path, MAX_DOCUMENT_LENGTH).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise ValueError(f"{path} has no weight_map from tensor names to file names")
    if outside := [name for name in names.values() if Path(name).name != name]:
        raise ValueError(f"{path} names a shard outside its folder: {outside[0]!r}")
    return [path.parent / name for name in sorted(set(names.values()))]


def _config_and_names(source: str, revision: str | None) -> tuple[dict[str, Any], list[str]]:
    try:
        return read_object(_file(source, revision, "config.json")), _names(source)
    except OSError as error:
        try:
            adapter = _file(source, revision, ADAPTER_CONFIG).parent
        except OSError:
            if saved := next(Path(source).glob("checkpoint-*"), None):
                raise FileNotFoundError(f"{error}; name one of the trainer's folders, such as {saved}") from None
            raise error from None
    base, base_revision = _base_of(adapter)
    return read_object(_file(base, base_revision, "config.json")), _names(source) + _names(base)


def _is_adapter(folder: Path) -> bool:
    return bool(present(folder, [ADAPTER_CONFIG, *ADAPTER_FILES]))


def _is_path(name: str) -> bool:
    """Whether the name cannot be one on the hub."""
    return name.startswith((".", "/", "~")) or name.count("/") > 1


def _base_of(adapter: Path) -> tuple[str, str | None]:
    """The name and revision of the model that an adapter was trained on."""
    config = read_object(adapter / ADAPTER_CONFIG)
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    advice = f"name the base model, and pass adapter={str(adapter)!r} (--adapter)"
    if not base or not isinstance(base, str):
        raise ValueError(f"{adapter} holds only an adapter, which does not name its base model; {advice}")
    for folder in (os.path.expanduser(base), os.path.join(adapter, base)):
        if os.path.isdir(folder):
            return folder, None
    if _is_path(base):
        raise FileNotFoundError(f"{adapter} holds only an adapter, and its base model {base!r} is not there; {advice}")
    return read_name("the base model", base), revision


def _names(source: str) -> list[str]:
    path = Path(os.path.abspath(source))
    # A trainer's checkpoint-N/ and the hub cache's snapshots/HASH/ lie under the folder that has the model's name.
    levels = 2 if path.parent.name == "snapshots" else int(path.name.startswith("checkpoint-"))
    return [*path.parts[: -levels - 2 : -1], path.resolve().name]


def _file(source: str, revision: str | None, name: str) -> Path:
    local = os.path.isdir(source)
    path = Path(source, name) if local else _from_hub("hf_hub_download", source, filename=name, revision=revision)
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing")
    return path


def _fetch(source: str, revision: str | None, weights: bool = True) -> Path:
    if os.path.isdir(source):
        return Path(source)
    folder = _download(source, revision, _SMALL_FILES + _SAFETENSORS if weights else _SMALL_FILES)
    # Repositories often hold their weights in both formats, so pickles are fetched only where nothing else is.
    if _is_adapter(folder) and not present(folder, ADAPTER_FILES):
        _download(source, revision, ADAPTER_FILES)
    if not weights:
        return folder
    if not present(folder, WEIGHT_FILES):
        _download(source, revision, WEIGHT_FILES)
    for first in present(folder, WEIGHT_FILES)[:1]:
        if missing := [shard.name for shard in shards_of(first) if not shard.exists()]:
            _download(source, revision, missing)
    return folder


def _download(source: str, revision: str | None, patterns: list[str]) -> Path:
    return _from_hub("snapshot_download", source, allow_patterns=patterns, revision=revision)


def _from_hub(function: str, source: str, **options: Any) -> Path:
    import huggingface_hub

    if _is_path(source):
        raise FileNotFoundError(f"{source!r} is not a folder")
    try:
        return Path(getattr(huggingface_hub, function)(source, **options))
    except Exception as error:  # the hub's error classes, and its HTTP library, vary between releases
        reason = " ".join(str(error).split())
        raise OSError(f"{source!r} is not a folder, and could not be fetched from the hub: {reason}") from error
