"""Builds a constraint's automaton. It runs in a process of its own, whose time and memory can be limited."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import json
import math
import os
import pickle
import resource
import select
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from ..utils import limits
from . import characters, dfa, drafts, regex
from .automaton import Built, TokenAutomaton, from_bytes
from .depth import DEPTHS, Depth, estimate
from .dfa import Dfa, TooLarge
from .grammar import Grammar, kind_of, too_large
from .schema import Writer
from .vocabulary import Vocabulary

T = TypeVar("T")


def main(lifeline: int) -> None:
    """Reads `build`'s arguments from stdin, and writes its result or the reason for a refusal to stdout."""
    caps = {
        resource.RLIMIT_CPU: limits.MAX_CONSTRAINT_SECONDS,
        resource.RLIMIT_AS: limits.MAX_CONSTRAINT_MEMORY,
        resource.RLIMIT_CORE: 0,
    }
    for which, cap in caps.items():
        with contextlib.suppress(ValueError):  # the limit is lower already, or macOS does not offer it
            resource.setrlimit(which, (cap, resource.getrlimit(which)[1]))
    os.nice(5)  # so that builds leave most of the processor to a server's engine
    # The signals that end this process may have been ignored or blocked by the parent.
    for ending in (signal.SIGXCPU, signal.SIGIO):
        signal.signal(ending, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [ending])
    # Only the parent holds the other end of this pipe. However the parent ends, that closes and SIGIO arrives.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    watcher = select.poll()
    watcher.register(lifeline)
    if watcher.poll(0):
        return
    source, vocabulary = pickle.load(sys.stdin.buffer)
    grammar = json.loads(source)
    sys.setrecursionlimit(5_000)  # each level of a schema takes about ten calls
    reply: Built | str
    try:
        reply = build(grammar, vocabulary)
    except RecursionError:
        reply = f"the {kind_of(grammar)} is nested too deeply"
    except ValueError as error:
        reply = str(error)
    pickle.dump(reply, sys.stdout.buffer)


def build(grammar: Grammar, vocabulary: Vocabulary) -> Built:
    def over_tokens(language: Dfa) -> TokenAutomaton:
        if vocabulary.drops_first_space:
            language = _skip_first_space(language)
        named = {} if "json_schema" in grammar else _named_tokens(language.table, vocabulary)
        automaton = from_bytes(language, [named.get(index, token) for index, token in enumerate(vocabulary.tokens)])
        return dataclasses.replace(automaton, special_ids=frozenset(named))

    automaton, warnings = fit(grammar, over_tokens)
    if 0 not in automaton.allowances()[1]:
        raise ValueError(f"the {kind_of(grammar)} matches nothing that this tokenizer's tokens can spell")
    return Built(automaton, tuple(warnings))


def fit(grammar: Grammar, finish: Callable[[Dfa], T]) -> tuple[T, list[str]]:
    """What `finish` makes of the grammar's automaton, at the greatest depth that is not too large; and warnings."""
    translator = _Translator(grammar)
    error, failed = TooLarge.states(), math.inf
    for depth in DEPTHS if translator.schemas else DEPTHS[-1:]:
        # A build takes far longer than an estimate, so a depth is tried only if it promises to differ from the last.
        expected = sum(estimate(schema, depth) for schema in translator.schemas.values())
        last_chance = depth is DEPTHS[-1] and failed == math.inf
        if not last_chance and expected > depth.states * min(1, 0.7 * failed):
            continue
        try:
            language, warnings = translator.translate(depth)
            return finish(language), warnings
        except TooLarge as raised:
            error, failed = raised.with_traceback(None), expected / depth.states
    raise ValueError(too_large(grammar, str(error)))


class _Translator:
    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self.warnings: list[str] = []
        self.schemas: dict[str, drafts.Schema] = {}  # by their JSON, since parallel calls name each tool's twice
        for name, kind, value in _leaves(grammar):
            if kind == "json_schema" and (key := json.dumps(value)) not in self.schemas:
                with _naming(name):
                    self.schemas[key], warnings = drafts.read(value)
                self.warnings += [name + warning for warning in warnings]

    def translate(self, depth: Depth) -> tuple[Dfa, list[str]]:
        writer = Writer(depth)
        language = self.automaton(self.grammar, writer)
        if len(language) > depth.states:
            raise TooLarge(f"it has {len(language):,} states, above the limit of {depth.states:,}")
        pruning = f"the json_schema is so large that answers nest only {depth.nesting} levels deep"
        return language, self.warnings + [pruning] * writer.pruned

    def automaton(self, grammar: Grammar, writer: Writer, name: str = "") -> Dfa:
        ((kind, value),) = grammar.items()
        if kind == "named":
            return self.automaton(value[1], writer, f"{name}{value[0]}: ")
        if kind in ("sequence", "either", "repeat"):
            parts = [self.automaton(part, writer, name) for part in ([value] if kind == "repeat" else value)]
            whole = dfa.union(parts) if kind == "either" else dfa.concatenate(*parts)
            return dfa.minimise(dfa.repeat(whole) if kind == "repeat" else whole)
        with _naming(name):
            if kind == "json_schema":
                return dfa.minimise(writer.whole(self.schemas[json.dumps(value)]))
            return _of_text(kind, value)


def _of_text(kind: str, value: Any) -> Dfa:
    if kind == "choices":
        return dfa.minimise(dfa.texts(map(characters.encode, value)))
    if kind == "until":
        tagged = dfa.concatenate(regex.whole_text("(?s).*"), dfa.texts([characters.encode(value)]))
        return dfa.minimise(dfa.trim(Dfa.of(np.where(tagged.final[:, None], -1, tagged.table), tagged.final)))
    if regex.whole_text(value).empty:
        raise ValueError(f"the regex {value!r:.80} matches nothing: its language is empty")
    return regex.whole_text(value)


def _leaves(grammar: Grammar, name: str = "") -> Iterator[tuple[str, str, Any]]:
    ((kind, value),) = grammar.items()
    if kind == "named":
        yield from _leaves(value[1], f"{name}{value[0]}: ")
    elif kind in ("sequence", "either", "repeat"):
        for part in [value] if kind == "repeat" else value:
            yield from _leaves(part, name)
    else:
        yield name, kind, value


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name}{error}") from error


def _named_tokens(table: np.ndarray, vocabulary: Vocabulary) -> dict[int, bytes]:
    """The special tokens that the automaton spells out: at each step, no other byte would do as well."""

    def is_named(spelling: bytes) -> bool:
        states = np.arange(len(table))
        for byte in spelling:
            if byte not in alone:
                alone[byte] = (table[:, byte] >= 0) & ((table == table[:, byte, None]).sum(axis=1) == 1)
            states = table[states[alone[byte][states]], byte]
        return len(states) > 0

    alone: dict[int, np.ndarray] = {}
    return {index: spelling for index, spelling in vocabulary.special if is_named(spelling)}


def _skip_first_space(language: Dfa) -> Dfa:
    """Adds a new start, from which a space leads to the old one."""
    rows = np.append(0, np.arange(len(language)))
    table = (language.table + (language.table >= 0))[rows]
    table[0, ord(" ")] = 1
    return Dfa(table, language.final[rows], language.limit[rows], language.counts[rows])
