"""The digest of a Python value with its code, such as a user's policy or grader.

A pickle would not do: it stores classes and functions by name only, and its bytes differ between processes.
"""

from __future__ import annotations

import ast
import importlib.util
import sys
import sysconfig
import types
import warnings
from collections.abc import Iterable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

import xxhash

from .upgrade import released_name

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# By module: its spec, which a reload replaces, and its source when it was first digested.
_FIRST_SEEN: dict[str, tuple[ModuleSpec, str]] = {}


def digest(chunks: Iterable[Any]) -> str:
    """Of strings and buffers. It guards against mistakes and not forgery, so a hash as fast as memory serves."""
    state = xxhash.xxh3_64()
    for chunk in chunks:
        state.update(chunk.encode(errors="backslashreplace") + b"\0" if isinstance(chunk, str) else chunk)
    return state.hexdigest()


def of_code(value: Any, named: bool = False) -> str:
    """Of an object or a function: its data, and the source of the user's modules behind it.

    A value that the user `named` as "module.Class" was made from that source alone, so its classes and modules are not
    searched for values that were set later.
    """
    content = Content(later_values=not named)
    # Its own module counts even if it is installed, since an upgrade may change it.
    spec = _spec(getattr(value, "__module__", None))
    return digest([*content.sources(spec), content.of(value)])


class Content:
    def __init__(self, later_values: bool = True) -> None:
        self._later_values = later_values
        self._known: dict[int, tuple[Any, str]] = {}  # by id: the value, which keeps its id in use, and its digest
        self._modules: set[str] = set()

    def of(self, value: Any) -> str:
        if value is None or isinstance(value, str | bytes | int | float | complex):
            return repr(int(value) if isinstance(value, float) and value.is_integer() else value)
        if id(value) not in self._known:
            self._known[id(value)] = value, "a cycle"
            self._known[id(value)] = value, digest(self._chunks(value))
        return self._known[id(value)][1]

    def sources(self, spec: ModuleSpec | None) -> Iterator[str]:
        """A module's source without its comments, and that of all the user's modules that it imports."""
        if spec is None or spec.name in self._modules or not _has_source(spec):
            return
        self._modules.add(spec.name)
        try:
            tree = ast.parse(Path(str(spec.origin)).read_bytes())
        except SyntaxError as error:
            raise ValueError(f"{spec.origin}, line {error.lineno}: {error.msg}") from None
        yield (source := ast.unparse(tree))
        # Python keeps running a module as it was imported, so that result must not pass for one of the edited file.
        if _FIRST_SEEN.get(spec.name, (None,))[0] is not spec:
            _FIRST_SEEN[spec.name] = spec, source
        elif (imported := _FIRST_SEEN[spec.name][1]) != source:
            warnings.warn(f"{spec.origin} changed after it was imported, so its old code runs; reload it", stacklevel=2)
            yield imported
        for name in _imports(tree):
            yield from self.sources(_users_module(name, spec.parent))

    def _chunks(self, value: Any) -> Iterator[Any]:
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(value, torch.Tensor):
            yield f"{value.dtype} {tuple(value.shape)}"
            yield value.detach().to_dense().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        elif type(value) in (list, tuple):
            yield from ["sequence", *map(self.of, value)]
        elif isinstance(value, set | frozenset):
            yield from ["set", *sorted(map(self.of, value))]
        elif isinstance(value, Mapping):
            yield from ["mapping", *map(self.of, value.items())]
        elif isinstance(value, types.ModuleType):
            yield released_name(value.__name__)
            yield from self.sources(_users_module(value.__name__, None))
        elif isinstance(value, type | types.FunctionType):
            yield from self._definition(value)
        elif isinstance(value, types.CodeType):
            yield self.of([value.co_code, value.co_consts, value.co_names])
        elif isinstance(value, staticmethod | classmethod | types.MethodType):
            yield self.of([value.__func__, getattr(value, "__self__", None)])
        elif isinstance(value, property):
            yield self.of(value.fget)
        else:
            yield self.of([type(value), _state(value)])

    def _definition(self, value: Any) -> Iterator[str]:
        """Of a class or a function."""
        yield released_name(f"{value.__module__}.{value.__qualname__}")
        yield self.of([cell.cell_contents for cell in getattr(value, "__closure__", None) or ()])
        spec = _spec(value.__module__)
        if spec is not None and _is_library(spec):
            return
        yield from self.sources(spec)
        in_file = spec is not None and _has_source(spec)
        if isinstance(value, type):
            yield self.of(value.__bases__)
            if self._later_values or not in_file:
                members = vars(value).items()
                yield self.of({k: v for k, v in members if callable(v) or not k.startswith(("__", "_abc_"))})
            return
        if not in_file or "<" in value.__qualname__:  # a lambda or an inner function has no name of its own
            yield self.of([value.__code__, value.__defaults__, value.__kwdefaults__])
        used = {name: value.__globals__[name] for name in _names_in(value.__code__) if name in value.__globals__}
        if not in_file:
            yield self.of(used)
        elif self._later_values:  # the source covers the module, but a script may have set one of its constants
            yield self.of({name: each for name, each in used.items() if isinstance(each, str | int | float | tuple)})


def _state(value: Any) -> Any:
    """What pickle would store of an object."""
    try:
        reduced = value.__reduce_ex__(4)
    except (TypeError, ValueError, RuntimeError):  # a lock or an open file, which holds no settings
        return getattr(value, "__dict__", None)
    if isinstance(reduced, str):
        return reduced
    return [list(part) if isinstance(part, Iterator) else part for part in reduced[1:]]


def _names_in(code: types.CodeType) -> list[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def _imports(tree: ast.AST) -> Iterator[str]:
    """Every name that may be a module which the code imports, with leading dots if it is relative."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (base := "." * node.level + (node.module or ""))
            yield from (f"{base}{'.' if node.module else ''}{alias.name}" for alias in node.names)


def _users_module(name: str, package: str | None) -> ModuleSpec | None:
    try:
        name = importlib.util.resolve_name(name, package)
        # Finding a submodule imports its parents, so a library is ruled out by its top level first.
        top = importlib.util.find_spec(name.partition(".")[0])
        return None if top is None or _is_library(top) else importlib.util.find_spec(name)
    except (ImportError, ValueError, AttributeError):  # the name is not a module, but something inside one
        return None


def _spec(module: str | None) -> ModuleSpec | None:
    """None for a notebook and for the running script, whose other lines may change without changing a policy."""
    return None if module in (None, "__main__") else getattr(sys.modules.get(str(module)), "__spec__", None)


def _has_source(spec: ModuleSpec) -> bool:
    return str(spec.origin).endswith(".py") and Path(str(spec.origin)).is_file()


def _is_library(spec: ModuleSpec) -> bool:
    place = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    if spec.name.partition(".")[0] == "dlmfast" or place in ("built-in", "frozen"):
        return True
    return bool({"site-packages", "dist-packages"} & set(Path(place).parts)) or place.startswith(_STANDARD_LIBRARY)
