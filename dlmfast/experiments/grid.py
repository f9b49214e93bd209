"""Reads a sweep file, and expands it into runs. Every mistake in it is found here, before any model loads."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import json
import math
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ..evaluation.settings import FILES, Settings, policy_name
from ..evaluation.source import BUNDLED
from ..evaluation.tables import read_text
from ..evaluation.tasks import TASKS
from ..evaluation.voting import read_strategy
from ..utils.checks import one_of

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT_VERSION = 1
MOST_RUNS = 10_000
_DTYPES = ("auto", "float32", "bfloat16", "float16", "float64", "fp32", "bf16", "fp16")
_LOADING = {"model": BUNDLED, "dtype": "auto", "revision": None}
# Whether a model's code may run is for the person at the keyboard to say, and not for a file.
_FLAGS_ONLY = {"run_code": "--run-code", "sandbox": "--no-sandbox", "device": "--device"}
_DEFAULTS = _LOADING | {f.name: f.default for f in dataclasses.fields(Settings) if f.name not in _FLAGS_ONLY}

Axes = dict[str, list[Any]]


@dataclass
class Entry:
    """One run of a sweep."""

    values: dict[str, Any]  # what differs from the defaults, as the file or the command line spells it
    settings: Settings
    model: str
    ablations: set[str] = field(default_factory=set)  # "" stands for the main tables

    @property
    def loading(self) -> tuple[str, str, str | None]:
        return self.model, self.values.get("dtype", "auto"), self.values.get("revision")

    @property
    def folder(self) -> str:
        """Depends on this run alone, so that the grid may grow around it."""
        digest = hashlib.sha256(json.dumps(self.values, sort_keys=True).encode()).hexdigest()[:8]
        parts = (self.settings.task, Path(self.values.get("model", BUNDLED)).name, policy_name(self.settings.policy))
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
    try:
        products = _products(document, overrides)
        if (count := sum(math.prod(map(len, axes.values())) for _, axes in products)) > MOST_RUNS:
            raise ValueError(
                f"the grid has {count:,} runs, and the limit is {MOST_RUNS:,}; split it into several files"
            )
        named = {model for _, axes in products for model in axes.get("model", [BUNDLED]) if isinstance(model, str)}
        for name in overrides.models:
            one_of("model to replace", name, sorted(named))
        entries: dict[str, Entry] = {}
        for ablation, axes in products:
            for combination in itertools.product(*axes.values()):
                entry = _entry(dict(zip(axes, combination, strict=True)), Path(path).expanduser().parent, overrides)
                entries.setdefault(entry.folder, entry).ablations.add(ablation)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    order = list(dict.fromkeys(entry.loading for entry in entries.values()))
    return sorted(entries.values(), key=lambda entry: order.index(entry.loading))


def read_value(text: str) -> Any:
    """A value from the command line: TOML if it is that, else the text itself."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        # PyYAML would let the later one win, and half of a grid would vanish.
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _document(path: str) -> dict[str, Any]:
    text, kind = read_text(path), Path(path).suffix.lower()
    if kind not in (".toml", ".yaml", ".yml"):
        raise ValueError(f"{path}: a sweep file's name must end in .toml, .yaml or .yml")
    try:
        document = tomllib.loads(text) if kind == ".toml" else yaml.load(text, _Loader)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not valid {'TOML' if kind == '.toml' else 'YAML'}: {error}") from None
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
        one_of(what, key, [*_DEFAULTS, *sections])
        if key not in sections:
            values = _listed(key, value)
            if key in ("policy", "strategy"):
                values = [text for each in values for text in _spelled(key, each)]
            if any(isinstance(each, dict | list) for each in values):
                raise ValueError(f"{key} must be a value, or a flat list of values")
            axes[key] = [_File(each) if from_file and isinstance(each, str) else each for each in values]
    return axes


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
    if (count := math.prod(map(len, lists.values()))) > MOST_RUNS:
        raise ValueError(f"the {key} {name} has {count:,} combinations, and the limit is {MOST_RUNS:,} runs")
    pairs = [[f"{parameter}={each}" for each in values] for parameter, values in lists.items()]
    return [f"{name}:{','.join(chosen)}".removesuffix(":") for chosen in itertools.product(*pairs)]


def _entry(values: dict[str, Any], base: Path, overrides: Overrides) -> Entry:
    # TOML has no null, and a list needs a way to say "without".
    values = {key: None if value == "none" and _DEFAULTS[key] is None else value for key, value in values.items()}
    loading: dict[str, Any] = {key: values.get(key, default) for key, default in _LOADING.items()}
    for key, value in loading.items():
        if value != _LOADING[key] and not (isinstance(value, str) and value):
            raise ValueError(f"{key} must be text, not {value!r}")
    one_of("dtype", loading["dtype"], _DTYPES)
    model = loading["model"] = overrides.models.get(loading["model"], loading["model"])
    if isinstance(model, _File) and model != BUNDLED and (base / model).is_dir():
        model = str(base / model)

    given = {key: value for key, value in values.items() if key not in _LOADING}
    paths: dict[str, Any] = {
        key: str(base / Path(given[key]).expanduser()) for key in FILES if isinstance(given.get(key), _File)
    }
    settings = Settings(**given | paths)
    strategy = read_strategy(settings.strategy)
    parameters = ",".join(f"{key}={value}" for key, value in strategy.parameters.items())
    spelled = {key: given[key] if key in FILES else getattr(settings, key) for key in given} | loading
    spelled |= {"policy": policy_name(settings.policy), "strategy": f"{strategy.name}:{parameters}".removesuffix(":")}
    return Entry({key: value for key, value in spelled.items() if value != _DEFAULTS[key]}, settings, str(model))
