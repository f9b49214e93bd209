"""`Constraint`: what an answer must match."""

from __future__ import annotations

import hashlib
import json
import warnings
from collections import ChainMap
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from . import builds
from .automaton import Built
from .grammar import Grammar, from_arguments, to_json
from .vocabulary import read_vocabulary

if TYPE_CHECKING:
    from .bound import BoundConstraint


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
        wait(self._start(tokenizer, from_arguments(regex, json_schema, choices)))

    def _start(self, tokenizer: Any, grammar: Grammar) -> Future[Constraint]:
        vocabulary = read_vocabulary(tokenizer)
        self._source, self._vocabulary = to_json(grammar), vocabulary
        self._key = hashlib.sha256(vocabulary.digest + self._source.encode()).digest()
        return builds.start(self._key, self._source, vocabulary, self._finish)

    def _finish(self, built: Built) -> Constraint:
        self._automaton, self._warnings = built
        return self

    def matches(self, text: str) -> bool:
        """Whether an answer could be exactly this text, if `gen_length` is long enough."""
        if not isinstance(text, str):
            raise ValueError(f"text must be a string, not {type(text).__name__}")
        vocabulary, spelled = self._vocabulary, text.encode(errors="surrogatepass")
        named = {spelling: token for token, spelling in vocabulary.special if token in self._automaton.special_ids}
        spellings = [b" " + spelled] if vocabulary.drops_first_space else []
        spellings += [] if spellings and text.startswith(" ") else [spelled]
        ids = ChainMap(vocabulary.ids, named) if named else vocabulary.ids
        return any(self._automaton.spells(each, ids, vocabulary.longest) for each in spellings)

    @property
    def source(self) -> Grammar:
        """The argument that was given, by name, as plain JSON values."""
        return json.loads(self._source)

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

        eos_id = self._vocabulary.eos_id
        ends = tuple(sorted(set(end_ids))) or (() if eos_id is None else (eos_id,))
        settings = (gen_length, min(block_length, gen_length), vocab, ends, tuple(sorted({mask_id, *banned_ids})))
        key = hashlib.sha256(self._key + repr(settings).encode()).digest()
        bound = builds.cache.get(key)
        if bound is None:
            bound = BoundConstraint(self._automaton, *settings)
            builds.keep(key, bound)
        return bound

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constraint) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        ((kind, value),) = self.source.items()
        return f"Constraint({kind}={value!r})"


def start_build(tokenizer: Any, grammar: Grammar) -> Future[Constraint]:
    """Never waits for a builder. The future is done at once if the constraint, or its refusal, is in the cache.

    A build ends when all of its futures are cancelled.
    """
    return Constraint.__new__(Constraint)._start(tokenizer, grammar)


def wait(future: Future[Constraint]) -> Constraint:
    """Also gives the constraint's warnings. An interrupt ends the build."""
    try:
        constraint = future.result()
    finally:
        future.cancel()
    for message in constraint._warnings:
        warnings.warn(message, stacklevel=3)
    return constraint
