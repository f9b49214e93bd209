"""Reads a sweep file, and expands it into runs. Every mistake in it is found here, before any model loads."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import bundled
from ..evaluation.config import DTYPES, dtype_name
from ..evaluation.settings import DEFAULTS, Settings, is_file, policy_name
from ..evaluation.source import Source
from ..evaluation.tasks import TASKS
from ..evaluation.voting import read_strategy
from ..models.families import Decoding
from ..options import DEFAULT_POLICY, DecodeParams, EngineConfig, LoadConfig, options_of
from ..utils.checks import one_of
from ..utils.files import NestingError, parse_toml, read_toml, read_yaml
from ..utils.limits import MAX_RUNS

FORMAT_VERSION = 1
_OPTIONS = options_of(LoadConfig, DecodeParams, EngineConfig)
# Whether a model's code may run is for the person at the keyboard to say, and not for a file.
_FLAGS_ONLY = {"run_code": "--run-code", "sandbox": "--no-sandbox", "device": "--device"}
_DEFAULTS = {"model": bundled.NAME} | vars(LoadConfig()) | DEFAULTS
_KEYS = [key for key in _DEFAULTS if key not in _FLAGS_ONLY and (key not in _OPTIONS or _OPTIONS[key].kind.type)]
_FOLDERS = ("model", "adapter", "tokenizer")  # each is a folder, or else a name on the hub

Axes = dict[str, list[Any]]


@dataclass
class Entry:
    """One run of a sweep."""

    values: dict[str, Any]  # what differs from the defaults, with paths as the file or the command line spells them
    settings: Settings
    model: str
    loading: LoadConfig
    ablations: set[str] = field(default_factory=set)  # "" stands for the main tables

    def __post_init__(self) -> None:
        self.folder = self.folder_with({})

    def folder_with(self, changes: Mapping[str, Any]) -> str:
        """The folder of this run with some values changed. It depends on no other run, so a grid may grow."""
        values = _without_defaults(self.values | dict(changes))
        digest = hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:8]
        parts = (values["task"], Path(values.get("model", bundled.NAME)).name, values.get("policy", DEFAULT_POLICY))
        return "_".join([*(re.sub(r"[^A-Za-z0-9.]+", "-", part)[:48] for part in parts), digest])


@dataclass(frozen=True)
class Overrides:
    """The command line's changes to the file."""

    values: Mapping[str, Any] = field(default_factory=dict)  # by "key" or "task.key"
    models: Mapping[str, str] = field(default_factory=dict)  # where to find a model that the file names


class _File(str):
    """Text from the sweep file. If it is a path, it starts from that file's folder."""


def read_grid(path: str, overrides: Overrides) -> list[Entry]:
    """The runs, with those of one model together."""
    document = _document(path)
    _family.cache_clear()
    try:
        products = _products(document, overrides)
        if (count := sum(math.prod(map(len, axes.values())) for _, axes in products)) > MAX_RUNS:
            raise ValueError(f"the grid has {count:,} runs, and the limit is {MAX_RUNS:,}; split it into several files")
        named = {str(model) for _, axes in products for model in axes.get("model", [bundled.NAME])}
        for name in overrides.models:
            one_of("model to replace", name, sorted(named))
        entries: dict[str, Entry] = {}
        for ablation, axes in products:
            for combination in itertools.product(*axes.values()):
                entry = _entry(dict(zip(axes, combination, strict=True)), Path(path).expanduser().parent, overrides)
                entries.setdefault(entry.folder, entry).ablations.add(ablation)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    order = list(dict.fromkeys((entry.model, entry.loading) for entry in entries.values()))
    return sorted(entries.values(), key=lambda entry: order.index((entry.model, entry.loading)))


def read_value(text: str, where: str) -> Any:
    """A value from the command line: TOML if it is that, else the text itself."""
    try:
        return parse_toml(f"value = {text}", where)["value"]
    except NestingError:
        raise
    except ValueError:
        return text


def _document(path: str) -> dict[str, Any]:
    kind = Path(path.lower().removesuffix(".gz")).suffix
    if kind not in (".toml", ".yaml", ".yml"):
        raise ValueError(f"{path}: a sweep file's name must end in .toml, .yaml or .yml")
    document = read_toml(path) if kind == ".toml" else read_yaml(path)
    if not document:
        raise ValueError(f"{path}: the grid is empty; it needs at least a task")
    if not isinstance(document, dict):
        raise ValueError(f"{path} must hold keys with values, such as task and policy")
    if document.pop("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise ValueError(f"{path}: this release reads format_version {FORMAT_VERSION} only; upgrade dlmfast")
    return document


def _products(document: dict[str, Any], overrides: Overrides) -> list[tuple[str, Axes]]:
    """For each grid and each of its tasks: the ablation's name, and the lists to combine."""
    top = _axes(document, "key", ("grid", "per_task"))
    grids, per_task = document.get("grid", [{}]), document.get("per_task", {})
    grids = [grids] if isinstance(grids, dict) else grids
    if not isinstance(grids, list) or not grids:
        raise ValueError("grid must be a list of tables, and not an empty one")
    if not isinstance(per_task, dict):
        raise ValueError("per_task must hold a table for each task that it names")
    given: dict[str, dict[str, Any]] = {"": {}}
    for name, value in overrides.values.items():
        task, _, key = name.rpartition(".")
        given.setdefault(task, {})[key] = value
    for task in [*per_task, *filter(None, given)]:
        one_of("task", task, TASKS)
    in_file = {task: _axes(table, f"key of per_task.{task}") for task, table in per_task.items()}
    in_flags = {task: _axes(table, "key to set", from_file=False) for task, table in given.items()}
    if any("task" in axes for task, axes in [*in_file.items(), *in_flags.items()] if task):
        raise ValueError("a task's own settings cannot name a task")

    products = []
    for number, grid in enumerate(grids, 1):
        axes = top | _axes(grid, f"key of grid {number}", ("ablation",))
        if not isinstance(ablation := grid.get("ablation", ""), str):
            raise ValueError(f"the ablation of grid {number} must be a name")
        if "task" not in axes | in_flags[""]:
            raise ValueError(f"the grid is empty: it has no task; choose from: {', '.join(TASKS)}")
        for task in (axes | in_flags[""])["task"]:
            one_of("task", task, TASKS)
            merged = axes | in_file.get(task, {}) | in_flags[""] | in_flags.get(task, {})
            products.append((ablation, merged | {"task": [task]}))
    return products


def _axes(table: Any, what: str, sections: Sequence[str] = (), from_file: bool = True) -> Axes:
    if not isinstance(table, dict):
        raise ValueError(f"{what.removeprefix('key of ')} must be a table of keys with values")
    axes = {}
    for key, value in table.items():
        if key in _FLAGS_ONLY:
            raise ValueError(f"{key} is not a key of a sweep; pass {_FLAGS_ONLY[key]} on the command line")
        one_of(what, key, [*_KEYS, *sections])
        if key not in sections:
            values = _axis(key, value)
            axes[key] = [_File(each) if from_file and isinstance(each, str) else each for each in values]
    return axes


def _axis(key: str, value: Any) -> list[Any]:
    """The values that a key takes in turn."""
    if key in _OPTIONS and _OPTIONS[key].kind.type is list:
        # A list of token ids is one value, so an axis of them is a list of lists.
        is_axis = isinstance(value, list) and not all(isinstance(each, int) for each in value)
        return value if is_axis else [value]
    values = _listed(key, value)
    if key in ("policy", "strategy"):
        values = list(itertools.islice((text for each in values for text in _spelled(key, each)), MAX_RUNS + 1))
    if not all(isinstance(each, str | int | float | None) for each in values):
        raise ValueError(f"{key} must be text, a number, true or false, or a flat list of such values")
    if key == "policy" and None in values:
        raise ValueError("policy must be a name; for the model's default, leave the key out")
    return values


def _listed(key: str, value: Any) -> list[Any]:
    if value == []:
        raise ValueError(f"{key} is an empty list, so the grid is empty")
    return value if isinstance(value, list) else [value]


def _spelled(key: str, value: Any) -> list[Any]:
    """{name = "dico", seeds = [1, 2]} as "dico:seeds=1" and "dico:seeds=2"."""
    if not isinstance(value, dict):
        return [value]
    if not isinstance(name := value.get("name"), str):
        raise ValueError(f"a {key} that is written as a table needs a name")
    lists = {parameter: _listed(parameter, each) for parameter, each in value.items() if parameter != "name"}
    if any(isinstance(each, dict | list) for values in lists.values() for each in values):
        raise ValueError(f"each parameter of the {key} {name} must be a value, or a flat list of values")
    if (count := math.prod(map(len, lists.values()))) > MAX_RUNS:
        raise ValueError(f"the {key} {name} has {count:,} combinations, and the limit is {MAX_RUNS:,} runs")
    pairs = [[f"{parameter}={each}" for each in values] for parameter, values in lists.items()]
    return [f"{name}:{','.join(chosen)}".removesuffix(":") for chosen in itertools.product(*pairs)]


def _entry(values: dict[str, Any], base: Path, overrides: Overrides) -> Entry:
    # TOML has no null, and a list needs a way to say "without". For `cache`, "none" is a value of its own.
    unset = [key for key, value in values.items() if value == "none" and key not in ("cache", "policy")]
    values |= {key: _DEFAULTS[key] for key in unset if _DEFAULTS[key] in (None, ())}
    model = values.get("model", bundled.NAME)
    if not isinstance(model, str) or not model:
        raise ValueError(f"model must be text, not {model!r}")
    values |= {"model": overrides.models.get(model, model), "dtype": dtype_name(values.get("dtype", "auto"))}
    one_of("dtype", values["dtype"], DTYPES)

    located = {key: _located(key, value, base) for key, value in values.items()}
    loading = LoadConfig(**{key: value for key, value in located.items() if key in options_of(LoadConfig)})
    settings = Settings(**{key: value for key, value in located.items() if key in DEFAULTS})

    # Each value gets one spelling, since the folder's name is made from them.
    values |= {key: getattr(settings, key) for key in values if key in DEFAULTS and not is_file(key, values[key])}
    values["policy"] = policy_name(settings.policy or _family(located["model"], loading).policy)
    if settings.cache == "none" and _family(located["model"], loading).cache is None:
        values["cache"] = None
    strategy = read_strategy(settings.strategy)
    parameters = ",".join(f"{key}={value}" for key, value in strategy.parameters.items())
    values["strategy"] = f"{strategy.name}:{parameters}".removesuffix(":")
    return Entry(_without_defaults(values), settings, str(located["model"]), loading)


def _located(key: str, value: Any, base: Path) -> Any:
    """The value, with a path from the sweep file made relative to that file's folder."""
    if not isinstance(value, _File):
        return value
    is_folder = key in _FOLDERS and value not in ("", bundled.NAME) and (base / value).is_dir()
    is_template = key == "chat_template" and value != "chatml"
    return str(base / Path(value).expanduser()) if is_folder or is_template or is_file(key, value) else str(value)


@functools.cache
def _family(model: str, loading: LoadConfig) -> Decoding:
    # If the model's config cannot be read, its runs fail later with the cause, and the sweep's other runs go on.
    with contextlib.suppress(ValueError, OSError):
        return Source(model, loading).family[1]
    return Decoding()


def _without_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    defaults = _DEFAULTS | {"policy": DEFAULT_POLICY}
    return {key: value for key, value in values.items() if value != defaults[key]}
