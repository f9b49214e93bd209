"""Exact lookahead: a pass also scores drafts of later states, and a step that reaches one of them is free."""

from __future__ import annotations

from .runner import ModelRunner, State
from .sequence import Sequence, SequenceOutput


class Lookahead:
    def __init__(self, drafts: int | str, runner: ModelRunner) -> None:
        if drafts:
            raise ValueError("lookahead is not implemented")

    def propose(self, sequences: list[Sequence]) -> list[list[State]]:
        return [[State(each, each.tokens, each.masked, each.draws())] for each in sequences]

    def advance(self, sequence: Sequence, states: list[State], outputs: list[SequenceOutput]) -> None:
        sequence.count_pass()
        sequence.advance(outputs[0])
