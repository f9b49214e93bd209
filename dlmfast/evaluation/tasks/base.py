"""What a task is: how its rows are read, how its prompts are built, and how an answer is judged."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ..graders import GraderError
from ..tables import Columns, Record

PROTOCOLS = ("corrected", "paper")


@dataclass(frozen=True)
class Question:
    text: str
    gold: str
    solution: str = ""  # the answer in full, as a shot shows it
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Verdict:
    answer: str | None
    correct: bool
    scores: dict[str, bool] = field(default_factory=dict)  # where the paper's protocol has two graders, both
    failure: str | None = None  # how a program failed
    error: dict[str, str] | None = None


@dataclass(frozen=True)
class Grading:
    protocol: str = "corrected"
    run_code: bool = False
    sandbox: bool = True
    timeout: float | None = None


@dataclass(frozen=True)
class Hub:
    repository: str
    test: str
    shots: str | None = None


@dataclass(frozen=True)
class Paper:
    """The DiCo authors' protocol for one task."""

    form: str  # a question's prompt
    shots: int
    stops: tuple[str, ...]
    gap: str = " "  # between a shot's prompt and its answer
    system: bool = False
    chat: bool = True
    source: str = ""  # where the authors publish the shots that are not in the data set


class Task:
    name: ClassVar[str]
    columns: ClassVar[Columns]
    instruction: ClassVar[str] = ""  # `corrected` puts it before the question
    paper: ClassVar[Paper | None] = None
    hub: ClassVar[Hub | None] = None
    generates: ClassVar[bool] = False
    random_shots: ClassVar[bool] = False
    # The ids of a data set that has all its splits in one file: its test split, and its shots in order.
    test_ids: ClassVar[range] = range(0)
    shot_ids: ClassVar[Sequence[int]] = ()

    def __init__(self, grading: Grading) -> None:
        self.grading, self.as_paper = grading, grading.protocol == "paper"
        self.sandbox_level: str | None = None

    def read(self, record: Record) -> Question:
        raise NotImplementedError

    def generate(self, rng: random.Random) -> Question:
        raise NotImplementedError

    def body(self, question: Question) -> str:
        """The question as `corrected` shows it."""
        return question.text

    def paper_prompt(self, question: Question) -> str:
        assert self.paper
        return self.paper.form.format(question.text)

    def extract(self, question: Question, text: str) -> str | None:
        """The answer that a text gives, or None. Votes are taken on these."""
        raise NotImplementedError

    def check(self, question: Question, text: str, answer: str | None) -> Verdict:
        return Verdict(answer, answer == question.gold)

    def same(self, first: str, second: str) -> bool:
        """Whether two answers are one, in a vote."""
        return first == second

    def close(self) -> None:
        """Ends the task's worker, if it has one."""

    def judge(self, question: Question, text: str) -> Verdict:
        answer = None
        try:
            answer = self.extract(question, text)
            return self.check(question, text, answer)
        except GraderError as error:
            return Verdict(answer, False, error={"kind": error.kind, "message": str(error)})

    def wording(self, record: Record, name: str) -> str:
        """The paper's prompts keep a question's stray spaces."""
        return record.text(name) if self.as_paper else record.text(name).strip()


def cut(text: str, stops: Sequence[str]) -> str:
    """The text before the earliest stop string."""
    return text[: min((at for stop in stops if stop and (at := text.find(stop)) >= 0), default=len(text))]
