"""Reads a finite-state transducer from OpenFst text, and prepares its arcs for the search.

Outputs are strings with one character for each symbol: a byte, or END. The end of the input is read as the label END,
which leads to the one state FINAL and writes END, so it needs no case of its own anywhere else.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Collection
from typing import NamedTuple

from ..utils.files import StrPath, read_text
from ..utils.limits import MAX_TRANSDUCER_LENGTH

END = 256
SYMBOLS = 257
FINAL = -1
# Output moves towards the start by at most this many symbols, so that a long chain of states stays cheap.
_LONGEST_PUSH = 64


class Arc(NamedTuple):
    source: int
    target: int
    label: int | None  # the input: a byte, END, or None for an arc that reads nothing
    output: str


class Transducer(NamedTuple):
    name: str  # for error messages
    start: int
    arcs: list[Arc]
    first_output: str = ""  # written before anything is read


def identity() -> Transducer:
    return Transducer("the identity", 0, [*(Arc(0, 0, byte, chr(byte)) for byte in range(256)), _final_arc(0)])


def read_transducer(path: StrPath) -> Transducer:
    start, arcs = None, []
    for number, line in enumerate(read_text(path, MAX_TRANSDUCER_LENGTH).split("\n"), 1):
        if fields := line.split():
            try:
                arcs += _parse(fields)
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
            start = int(fields[0]) if start is None else start
    if start is None:
        raise ValueError(f"{path} is empty; a transducer needs arcs and a final state")
    return Transducer(str(path), start, arcs)


def _parse(fields: list[str]) -> list[Arc]:
    if len(fields) not in (1, 2, 4, 5):
        raise ValueError(f"expected `source target input output` or a final state, but found {len(fields)} fields")
    weight = _weight(fields.pop()) if len(fields) in (2, 5) else 0
    source, *rest = map(_number, fields)
    if weight == math.inf:  # how OpenFst prints a state that has no arcs and is not final
        return []
    if weight != 0:
        raise ValueError(f"the weight is {weight:g}, and weighted transducers are not supported; remove the weights")
    if not rest:
        return [_final_arc(source)]
    target, label, output = rest
    if max(label, output) > 255:
        raise ValueError(f"label {max(label, output)} is not a byte; build the transducer over bytes, not characters")
    return [Arc(source, target, label or None, chr(output) if output else "")]


def _number(field: str) -> int:
    if not (field.isascii() and field.isdigit() and len(field) < 20):
        raise ValueError(f"states and labels are whole numbers, not {field!r:.40}; print without symbol tables")
    return int(field)


def _weight(field: str) -> float:
    try:
        return float(field)
    except ValueError:
        raise ValueError(f"the last field must be a weight, not {field!r:.40}") from None


def _final_arc(state: int) -> Arc:
    return Arc(state, FINAL, END, chr(END))


def trim_and_push(transducer: Transducer, labels: Collection[int]) -> Transducer:
    """The same function on inputs made of `labels`, without dead ends, and writing each symbol once it is certain.

    The second step is known as label pushing. After it, a mere delay of the output costs the search nothing.
    """
    arcs = [arc for arc in transducer.arcs if arc.label is None or arc.label in labels]
    certain = _certain_outputs(arcs)
    if transducer.start not in certain:
        raise ValueError(f"{transducer.name} accepts no text that the vocabulary can spell; has it a final state?")
    pushed = [
        Arc(source, target, label, (output + certain[target])[len(certain[source]) :])
        for source, target, label, output in arcs
        if target in certain
    ]
    return Transducer(transducer.name, transducer.start, pushed, certain[transducer.start])


def _certain_outputs(arcs: list[Arc]) -> dict[int, str]:
    """For each state that can reach FINAL, what the outputs of all its paths there begin with."""
    incoming = defaultdict(set)
    for arc in arcs:
        incoming[arc.target].add((arc.source, arc.output))
    certain, changed = {FINAL: ""}, deque([FINAL])
    while changed:
        state = changed.popleft()
        for source, output in incoming[state]:
            text = (output + certain[state])[:_LONGEST_PUSH]
            if source not in certain or not text.startswith(certain[source]):
                certain[source] = common_prefix([certain.get(source, text), text])
                changed.append(source)
    return certain


def common_prefix(texts: Collection[str]) -> str:
    first, last = min(texts), max(texts)
    if last.startswith(first):
        return first
    return next(first[:index] for index, symbol in enumerate(first) if symbol != last[index])


def first_symbols(arcs: list[Arc]) -> dict[int, int]:
    """For each state, the symbols that its output can begin with, as the bits of an integer."""
    first: dict[int, int] = defaultdict(int)
    silent = defaultdict(set)
    for arc in arcs:
        if arc.output:
            first[arc.source] |= 1 << ord(arc.output[0])
        else:
            silent[arc.target].add(arc.source)
    changed = deque(first)
    while changed:
        state = changed.popleft()
        for source in silent[state]:
            if first[state] & ~first[source]:
                first[source] |= first[state]
                changed.append(source)
    return first
