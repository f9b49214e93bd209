"""What a task is: how its rows are read, how its prompts are built, and how an answer is judged."""

from __future__ import annotations

import dataclasses
import os
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ...utils.checks import one_of, real
from ..graders import GraderError, arithmetic, markup, selectable
from ..tables import Columns, Record, brief
from ..template import Template

PROTOCOLS = ("corrected", "paper")
QUESTION_NAMES = ("question", "problem", "prompt", "input", "query")
# Stored with each result. Raise it when a change to the `corrected` graders can change a verdict.
GRADER_VERSION = 2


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
    """The options that a task is built with: how rows are read, prompts are worded and answers are judged."""

    protocol: str = "corrected"
    run_code: bool = False
    sandbox: bool = True
    timeout: float | None = None
    question_column: str | None = None
    answer_column: str | None = None
    choices_column: str | None = None
    template: str | os.PathLike[str] | None = None
    grader: str | selectable.UserGrader | None = None


@dataclass(frozen=True)
class Hub:
    """A data set on the Hugging Face hub, with the files of its questions and of its shots."""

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
    columns: Columns  # an instance's columns follow the column flags and the template
    question_field: ClassVar[str] = "question"  # the fields of `columns` that the column flags rename
    answer_field: ClassVar[str] = "answer"
    runs_code: ClassVar[bool] = False
    instruction: ClassVar[str] = ""  # `corrected` puts it before the question
    paper: ClassVar[Paper | None] = None
    hub: ClassVar[Hub | None] = None
    generates: ClassVar[bool] = False
    random_shots: ClassVar[bool] = False
    # The ids of a data set that has all its splits in one file: its test split, and its shots in order.
    test_ids: ClassVar[range] = range(0)
    shot_ids: ClassVar[Sequence[int]] = ()

    def __init__(self, grading: Grading) -> None:
        self.check_options(grading)
        self.grading, self.as_paper = grading, grading.protocol == "paper"
        self.sandbox_level: str | None = None
        self.grader_name, self.user_grader = selectable.resolve(grading.grader)
        self.grader_version = 1 if self.as_paper else GRADER_VERSION
        self.template = None if grading.template is None else Template(grading.template)
        self.columns = self._columns(grading, self.template)

    @classmethod
    def check_options(cls, grading: Grading) -> None:
        one_of("protocol", grading.protocol, PROTOCOLS)
        if grading.timeout is not None:
            real("grader_timeout", grading.timeout, least=0.001, most=86400)
        if grading.protocol == "paper" and cls.paper is None:
            raise ValueError(f"the paper has no protocol for the task {cls.name}; use the corrected one")
        if grading.protocol == "paper" and (grading.template is not None or grading.grader is not None):
            raise ValueError("the paper protocol fixes the prompt and the grader; drop --template and --grader")
        if cls.runs_code and grading.grader is not None:
            raise ValueError(f"the task {cls.name} is graded by its tests, and takes no --grader")
        selectable.resolve(grading.grader)
        cls._columns(grading, None if grading.template is None else Template(grading.template))

    @classmethod
    def _columns(cls, grading: Grading, template: Template | None) -> Columns:
        columns = cls.columns
        for option, name in (
            ("question_column", cls.question_field),
            ("answer_column", cls.answer_field),
            ("choices_column", "choices"),
        ):
            if (column := getattr(grading, option)) is None:
                continue
            if not isinstance(column, str) or not column.strip():
                raise ValueError(f"{option} must be the name of a column, not {column!r}")
            if name not in columns.names:
                raise ValueError(f"the task {cls.name} takes no {option}")
            columns = columns.renamed(name, column)
        if template is None:
            return columns
        if "choices" in template.names and "choices" not in columns.names:
            raise ValueError("{choices} in a template needs the task choice")
        if (answer := columns.names[cls.answer_field][0]) in template.columns or "answer" in template.columns:
            raise ValueError(f"the template would show the model the answer; remove {{{answer}}} from it")
        required = {**columns.required, **{f"{{{name}}}": (name,) for name in template.columns}}
        if "question" not in template.names and grading.question_column is None:
            required[cls.question_field] += tuple(template.columns)
        return Columns(required, columns.optional)

    def read(self, record: Record) -> Question:
        raise NotImplementedError

    def read_all(self, records: Iterable[Record]) -> Iterator[Question]:
        return (self.with_columns(self.read(record), record) for record in records)

    def with_columns(self, question: Question, record: Record) -> Question:
        """Adds the row's cells that the template names, and checks that the chosen grader can use the row."""
        if self.grader_name == "number" and arithmetic.as_number(question.gold) is None:
            raise record.error(f"--grader number needs numbers, and the answer {brief(question.gold)} is not one")
        if self.template is None or not self.template.columns:
            return question
        cells = {name: record.optional(f"{{{name}}}").strip() for name in self.template.columns}
        return dataclasses.replace(question, details=question.details | {"columns": cells})

    def generate(self, rng: random.Random) -> Question:
        raise NotImplementedError

    def body(self, question: Question) -> str:
        """The question as `corrected` shows it."""
        return question.text

    def choices(self, question: Question) -> str:
        """The options of a multiple-choice question, one a line."""
        raise NotImplementedError

    def fill_template(self, question: Question) -> str:
        assert self.template
        values = {"question": self.body(question)}
        if "choices" in self.template.names:
            values = {"question": question.text, "choices": self.choices(question)}
        return self.template.fill(question.details.get("columns", {}) | values)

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
            if self.user_grader is not None:
                answer = self.extract(question, text)
                correct = selectable.call_user_grader(str(self.grader_name), self.user_grader, text, question.gold)
                return Verdict(answer, correct)
            if not (self.as_paper or self.runs_code):
                text = markup.before_next_question(text, question.text)
            if self.grader_name is not None:
                return Verdict(*selectable.built_in_verdict(self.grader_name, text, question.gold))
            answer = self.extract(question, text)
            return self.check(question, text, answer)
        except GraderError as error:
            return Verdict(answer, False, error=error.as_dict())

    def wording(self, record: Record, name: str) -> str:
        """The paper's prompts keep a question's stray spaces."""
        return record.text(name) if self.as_paper else record.text(name).strip()
