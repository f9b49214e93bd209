"""The automata of JSON's syntax: on one line, with at most one space between its parts."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import string
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from . import characters, dfa, regex
from .dfa import NO_LIMIT, Dfa
from .numbers import Bound, numbers
from .regex import whole_text

Member = tuple[Dfa, ...]  # an item, or a name, a colon and a value
QUOTE = dfa.texts([b'"'])
# A bound is counted in states while they are no more than this, since a step's confidence is exact only then.
STRING_STATES, MEMBERS_STATES = 500, 2_000
# A bound on the number of members is never lowered below this.
ALWAYS_ALLOWED = 10
# Of the states of several layouts together.
MOST_SUBSETS = 5_000


def spell(value: Any) -> bytes:
    # A lone surrogate becomes its \u escape.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")


def values(listed: Iterable[Any]) -> Dfa:
    return _texts(tuple(map(spell, listed)))


@functools.cache
def _texts(options: tuple[bytes, ...]) -> Dfa:
    """The same object each time, so that cases can share a member."""
    return dfa.minimise(dfa.texts(options)) if len(options) > 1 else dfa.texts(options)


@functools.cache
def character() -> Dfa:
    """In any spelling but a pair of surrogates."""
    escapes = whole_text(r"\\(/|u([0-9a-cefA-CEF][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2})")
    return dfa.minimise(dfa.union([characters.in_json(characters.ALL), escapes]))


@functools.cache
def quoted(inside: tuple[Dfa, ...] = (), least: int = 0, most: int | None = None) -> Dfa:
    """The strings of `least` to `most` characters whose inside matches all of these automata."""
    if most is not None:
        inside += (regex.counting(character(), most),)
    if least or not inside:
        inside += (dfa.repeat(character(), least),)
    text = dfa.minimise(functools.reduce(dfa.intersect, inside))
    if text.counted and len(text) * (int(text.limit.min()) + 1) <= STRING_STATES:
        text = dfa.count_in_states(Dfa.of(text.table, text.final), text.counts, int(text.limit.min()))
    return dfa.minimise(dfa.concatenate(QUOTE, text, QUOTE))


def plain_strings() -> Dfa:
    """Each value in one spelling only."""
    return quoted((regex.json_string(""),))


def member(names: Dfa, value: Dfa) -> Member:
    return names, whole_text(" ?: ?"), value


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """The members of an array or an object, as an automaton whose symbols are members."""

    start: Hashable
    moves: Callable[[Any], Iterable[tuple[Member, Any]]]  # the members that may follow, each with the next state
    may_end: Callable[[Any], bool]


def united(layouts: list[Layout]) -> Layout:
    """Of layouts whose only cycles are loops on one state. A union over bytes would walk every shared member anew."""
    states: list[tuple[bool, dict[Member, int]]] = []
    numbers: dict[Any, int] = {}

    @functools.cache
    def number(subset: frozenset[tuple[int, Any]]) -> int:
        onward: dict[Member, set[tuple[int, Any]]] = {}
        for index, state in subset:
            for one, target in layouts[index].moves(state):
                onward.setdefault(one, set()).add((index, target))
        moves = {one: -1 if targets == subset else number(frozenset(targets)) for one, targets in onward.items()}
        may_end = any(layouts[index].may_end(state) for index, state in subset)
        own = numbers.setdefault((may_end, frozenset(moves.items())), len(states))
        if own == len(states):
            states.append((may_end, {one: own if target < 0 else target for one, target in moves.items()}))
        if number.cache_info().currsize > MOST_SUBSETS:
            raise dfa.TooLarge.states()
        return own

    start = number(frozenset(enumerate(layout.start for layout in layouts)))
    return Layout(start, lambda state: states[state][1].items(), lambda state: states[state][0])


def bracketed(brackets: str, layout: Layout, budget: int, sizes: tuple[int, int | None] = (0, None)) -> Dfa:
    """The layout sees to the least of the `sizes`. The most is lowered if it takes much of the state `budget`."""
    (least, most), start, moves, may_end = sizes, layout.start, layout.moves, layout.may_end
    nfa, space, comma = dfa.Nfa(budget), whole_text(" ?"), whole_text(", ?")
    if most is not None:
        comma = dataclasses.replace(comma, counts=np.arange(len(comma)) == comma.table[0, ord(",")])
    closing = nfa.add([dfa.texts([brackets[1].encode()])], nfa.END)
    pending: list[tuple[Any, int]] = []

    @functools.cache
    def after(state: Any) -> int:
        pending.append((state, junction := nfa.junction(*[closing] * may_end(state))))
        return nfa.add([space], junction)

    @functools.cache
    def before(one: Member, state: Any) -> int:
        return nfa.add(one, after(state))

    first = nfa.junction(*[closing] * may_end(start), *itertools.starmap(before, moves(start) if most != 0 else ()))
    for state, junction in pending:  # the list grows as states are found
        if onward := list(itertools.starmap(before, moves(state))):
            nfa.links[junction].append(nfa.add([comma], nfa.junction(*onward)))
    whole = nfa.determinise(nfa.add([dfa.texts([brackets[0].encode()]), space], first))
    if not most or whole.empty:
        return whole

    commas = whole.counts & (whole.limit == NO_LIMIT)
    if len(whole) * most > MEMBERS_STATES and not whole.counted and most > 1:
        inside = (np.arange(len(whole)) > 0) & ~whole.final
        return dataclasses.replace(whole, limit=np.where(inside, min(most, NO_LIMIT) - 1, whole.limit))
    # There is only one counter, and the members need it.
    most = min(most, max(least, ALWAYS_ALLOWED, budget // (4 * len(whole)), MEMBERS_STATES // len(whole)))
    return dfa.minimise(dfa.count_in_states(whole, commas, most - 1))


@functools.cache
def any_value(levels: int) -> Dfa:
    """With up to this many levels of arrays and objects."""
    options = [quoted(), numbers(), values([True, False, None])]
    if levels:
        options.append(bracketed("[]", _any_number_of((any_value(levels - 1),)), NO_LIMIT))
        options.append(bracketed("{}", _any_number_of(member(quoted(), any_value(levels - 1))), NO_LIMIT))
    return dfa.union(options)


def _any_number_of(one: Member) -> Layout:
    return Layout(0, lambda _: [(one, 0)], lambda _: True)


@functools.cache
def distinct(language: Dfa) -> list[Dfa]:
    """Parts of a language that share no value: strings by their initial, and numbers by their size and first digit."""
    parts = []
    if language.table[0, ord('"')] >= 0:
        parts += _by_initial()
    if (language.table[0, list(b"-0123456789")] >= 0).any():
        edges = [None, 0, *(digit * 10**power for power in range(4) for digit in range(1, 10)), 10**4, None]
        for low, high in itertools.pairwise(edges):
            parts.append(numbers(() if low is None else (Bound(low),), () if high is None else (Bound(high, True),)))
    parts += [_starting([first]) for first in (b"t", b"f", b"n", b"[", b"{")]
    return [dfa.minimise(part) for part in (dfa.intersect(language, each) for each in parts) if not part.empty]


@functools.cache
def _by_initial() -> list[Dfa]:
    """Beyond ASCII, a range of first bytes stands for an initial. An escape could spell any, so none may start."""
    signs = [each.encode() for each in string.punctuation + " " if each != "\\"]
    letters = [[each.encode(), each.upper().encode()] for each in string.digits + string.ascii_lowercase]
    leads = [0xC2, 0xD0, 0xD1, 0xD2, *range(0xE3, 0xEB), 0xF5]
    groups = [signs, *letters, *([bytes([byte]) for byte in range(*ends)] for ends in itertools.pairwise(leads))]
    return [_starting([b'"' + initial for initial in group]) for group in groups]


def _starting(beginnings: list[bytes]) -> Dfa:
    return dfa.concatenate(dfa.texts(beginnings), Dfa.of(np.zeros((1, 256), np.int32), [True]))
