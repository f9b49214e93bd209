"""Builds a constraint's automaton. It runs in a process of its own, because outlines-core cannot be interrupted."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import json
import os
import pickle
import resource
import select
import signal
import sys

import numpy as np
import outlines_core

from ..utils import limits
from . import regex
from .automaton import UNREACHABLE, TokenAutomaton, from_bytes, too_large
from .grammar import Grammar, kind_of
from .vocabulary import Vocabulary

# The tokens that outlines-core is given: each byte, the end token that it asks for, and "##".
END, OPENING = 256, 257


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
    reply: TokenAutomaton | str
    try:
        reply = build(grammar, vocabulary)
    except RecursionError:
        reply = f"the {kind_of(grammar)} is nested too deeply"
    except ValueError as error:
        reply = str(error)
    pickle.dump(reply, sys.stdout.buffer)


def build(grammar: Grammar, vocabulary: Vocabulary) -> TokenAutomaton:
    kind = kind_of(grammar)
    table, final = byte_automaton(kind, to_regex(grammar))
    if vocabulary.drops_first_space:
        table, final = _skip_first_space(table, final)
    named = {} if kind == "json_schema" else _named_tokens(table, vocabulary)
    automaton = from_bytes(table, final, [named.get(index, token) for index, token in enumerate(vocabulary.tokens)])
    _check_size(kind, automaton.edges.shape[1], "transitions", limits.MAX_CONSTRAINT_TRANSITIONS)
    if automaton.distances()[0] == UNREACHABLE:
        raise ValueError(f"the {kind} matches nothing that this tokenizer's tokens can spell")
    return dataclasses.replace(automaton, special_ids=frozenset(named))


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


def to_regex(grammar: Grammar) -> str:
    ((kind, value),) = grammar.items()
    if kind == "json_schema":
        from . import schema  # importing jsonschema takes longer than building most regexes

        return schema.to_regex(value)
    if kind == "named":
        try:
            return to_regex(value[1])
        except ValueError as error:
            raise ValueError(f"{value[0]}: {error}") from error
    if kind in ("sequence", "either"):
        return ("|" if kind == "either" else "").join(f"(?:{to_regex(part)})" for part in value)
    if kind == "repeat":
        return f"(?:{to_regex(value)})*"
    if kind == "until":
        first, *rest = map(regex.literal, value)
        if first in rest:
            raise ValueError(f"the closing tag {value!r:.60} repeats its first character, which is not supported")
        broken = [f"{''.join(rest[:i])}(?:[^{first}{each}][^{first}]*)?" for i, each in enumerate(rest)]
        return f"[^{first}]*" + (f"(?:{first}{regex.either(broken)})*" if rest else "") + regex.literal(value)
    pattern = regex.whole_text(value) if kind == "regex" else regex.either(map(regex.literal, value))
    if pattern is None:
        raise ValueError(f"the {kind} {value!r:.80} matches nothing: its language is empty")
    return pattern


def byte_automaton(kind: str, pattern: str) -> tuple[np.ndarray, np.ndarray]:
    """The next state [states, 256] or -1, and which states are final. State 0 is the start."""
    # outlines-core builds a searcher, which drops the alternatives of lower priority once one has matched. So `\z`
    # delays every match to the end, or `a|ab` would lose "ab". The empty alternative matches at once, which drops the
    # search for later starts and its many states. Our automaton starts after "##": a searcher reports a match one
    # byte late, so it takes two bytes to leave that empty match behind.
    alphabet = outlines_core.Vocabulary(END, {bytes([byte]): [byte] for byte in range(END)} | {b"##": [OPENING]})
    try:
        index = outlines_core.Index(rf"##(?:{pattern})\z|", alphabet)
    except ValueError as error:
        raise ValueError(f"the {kind} is too large or too deeply nested for outlines-core: {error!s:.100}") from error
    transitions = index.get_transitions()
    table = np.full((len(transitions), OPENING + 1), -1, np.int32)
    states = [transitions[index.get_initial_state()][OPENING]]
    number = {states[0]: 0}
    for row, state in enumerate(states):  # the list grows as states are found
        moves = transitions[state]
        for target in sorted(set(moves.values())):
            if target not in number:
                number[target] = len(states)
                states.append(target)
        table[row, list(moves)] = [number[target] for target in moves.values()]
    _check_size(kind, len(states), "states", limits.MAX_CONSTRAINT_STATES)
    return table[: len(states), :END], table[: len(states), END] >= 0


def _skip_first_space(table: np.ndarray, final: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Adds a new start, from which a space leads to the old one."""
    moved = np.where(table >= 0, table + 1, table)
    table = np.concatenate([moved[:1], moved])
    table[0, ord(" ")] = 1
    return table, np.concatenate([final[:1], final])


def _check_size(kind: str, count: int, unit: str, limit: int) -> None:
    if count > limit:
        raise too_large(kind, f"it has {count:,} {unit}, above the limit of {limit:,}")
