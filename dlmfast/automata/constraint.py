"""`Constraint`: what an answer must match."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..utils import limits
from ..utils.files import check_nesting, parse_json, too_deep
from ..utils.lru import LruCache
from .automaton import TokenAutomaton, too_large
from .vocabulary import Vocabulary, read_vocabulary

if TYPE_CHECKING:
    from .bound import BoundConstraint

# Each build may take MAX_CONSTRAINT_MEMORY, so only a few run at once.
_builders = threading.BoundedSemaphore(4)
_built: LruCache[bytes, Any] = LruCache(limits.MAX_CONSTRAINT_CACHE)


class Constraint:
    """Makes every answer a full match of exactly one of these. docs/constraints.md has the details.

    `regex` has the syntax of Python's `re`. `json_schema` is a dict, JSON text or a pydantic model. `choices` is a
    list of strings. Building takes up to some seconds, and is cached. One constraint serves any number of requests.
    """

    def __init__(
        self,
        tokenizer: Any,
        regex: str | None = None,
        json_schema: Any = None,
        choices: Sequence[str] | None = None,
    ) -> None:
        self._kind, self._source = _read_source(regex, json_schema, choices)
        vocabulary = read_vocabulary(tokenizer)
        self._eos_id = vocabulary.eos_id
        self._key = hashlib.sha256(vocabulary.digest + f"{self._kind}{self._source}".encode()).digest()
        self._automaton: TokenAutomaton = _built.get(self._key) or self._build(vocabulary)

    @property
    def source(self) -> dict[str, Any]:
        """The argument that was given, by name, as plain JSON values."""
        return {self._kind: json.loads(self._source)}

    def bind(
        self,
        *,
        gen_length: int,
        block_length: int,
        vocab: int | None,
        mask_id: int,
        end_ids: Iterable[int] = (),
        banned_ids: Iterable[int] = (),
    ) -> BoundConstraint:
        """The engine's view of this constraint for one request. ValueError if the request can have no valid answer."""
        from .bound import BoundConstraint

        ends = tuple(sorted(set(end_ids))) or (() if self._eos_id is None else (self._eos_id,))
        settings = (gen_length, min(block_length, gen_length), vocab, ends, tuple(sorted({mask_id, *banned_ids})))
        key = hashlib.sha256(self._key + repr(settings).encode()).digest()
        bound = _built.get(key)
        if bound is None:
            bound = BoundConstraint(self._automaton, *settings)
            _keep(key, bound)
        return bound

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constraint) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"Constraint({self._kind}={self.source[self._kind]!r})"

    def _build(self, vocabulary: Vocabulary) -> TokenAutomaton:
        for module in ("outlines_core", "jsonschema"):
            if importlib.util.find_spec(module) is None:
                raise ValueError(f"constraints need {module}: pip install 'dlmfast[constraints]'")
        with _builders:
            # Another thread may have built it while this one waited.
            automaton = _built.get(self._key) or _compile(self._kind, self._source, vocabulary)
            _keep(self._key, automaton)
        return automaton


def _keep(key: bytes, automaton: TokenAutomaton | BoundConstraint) -> None:
    # Each is charged a megabyte beside its arrays, so that the number of entries is bounded too.
    _built.add(key, automaton, automaton.nbytes + (1 << 20))


def _read_source(regex: Any, json_schema: Any, choices: Any) -> tuple[str, str]:
    """The name of the one argument that was given, and its value as JSON."""
    arguments = {"regex": regex, "json_schema": json_schema, "choices": choices}
    given = [name for name, value in arguments.items() if value is not None]
    if len(given) != 1:
        raise ValueError(f"give exactly one of regex, json_schema and choices, not {' and '.join(given) or 'none'}")
    kind = given[0]
    value = {"regex": _read_regex, "json_schema": _read_schema, "choices": _read_choices}[kind](arguments[kind])
    try:
        source = json.dumps(value, allow_nan=False)
    except RecursionError:
        raise too_deep(f"the {kind}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"the {kind} is not JSON: {error}") from error
    if len(source) > limits.MAX_TEXT_LENGTH:
        raise ValueError(f"the {kind} has {len(source):,} characters, above the limit of {limits.MAX_TEXT_LENGTH:,}")
    check_nesting(value, f"the {kind}")
    return kind, source


def _read_regex(regex: Any) -> str:
    if not isinstance(regex, str):
        raise ValueError(f"regex must be a string, not {type(regex).__name__}")
    return regex


def _read_schema(schema: Any) -> Any:
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    elif isinstance(schema, str | bytes):
        schema = parse_json(schema, "the json_schema")
    if not isinstance(schema, Mapping | bool):
        raise ValueError(f"json_schema must be a dict, its JSON text or a pydantic model, not {type(schema).__name__}")
    return schema


def _read_choices(choices: Any) -> list[str]:
    if isinstance(choices, str | bytes) or not isinstance(choices, Iterable):
        raise ValueError(f"choices must be a list of strings, not {type(choices).__name__}")
    choices = list(choices)
    if not choices:
        raise ValueError("choices is empty, so it matches nothing")
    for choice in choices:
        if not isinstance(choice, str):
            raise ValueError(f"choices must be a list of strings, but it holds {choice!r:.60}")
    return choices


def _compile(kind: str, source: str, vocabulary: Vocabulary) -> TokenAutomaton:
    """Runs compiler.py in a child process, which sets its own limits on processor time and memory."""
    program = "import sys; sys.path[:] = sys.argv[1:]; from dlmfast.automata.compiler import main; main()"
    child = subprocess.run(
        [sys.executable, "-c", program, *map(str, sys.path)],
        input=pickle.dumps((kind, source, vocabulary)),
        capture_output=True,
        # numpy's BLAS reserves memory for each thread that it starts, which would count against the limit.
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
    )
    errors = child.stderr.decode(errors="replace").strip()
    if child.returncode == -signal.SIGXCPU:
        raise too_large(kind, f"building it passed the time limit of {limits.MAX_CONSTRAINT_SECONDS} s")
    if child.returncode and ("MemoryError" in errors or "memory allocation" in errors):
        raise too_large(kind, f"building it passed the memory limit of {limits.MAX_CONSTRAINT_MEMORY >> 20} MB")
    if child.returncode:
        cause = errors.splitlines()[-1] if errors else f"status {child.returncode}"
        raise ValueError(f"the automaton of the {kind} could not be built: {cause:.200}")
    reply = pickle.loads(child.stdout)
    if isinstance(reply, str):
        raise ValueError(" ".join(reply.splitlines()))
    return reply
