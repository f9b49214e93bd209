"""HumanEval and MBPP."""

from __future__ import annotations

import ast
import re

from ...utils.text import before_stop
from ..graders import GraderError
from ..graders.python_code import defines, find_program, parse
from ..graders.sandbox import Sandbox
from ..tables import Columns, Record, brief
from .base import Grading, Hub, Paper, Question, Task, Verdict


class _Programs(Task):
    runs_code = True

    def __init__(self, grading: Grading) -> None:
        super().__init__(grading)
        if not grading.run_code:
            raise ValueError(
                f"grading {self.name} runs code that a model wrote; to allow that, pass --run-code (run_code=True)"
            )
        self.sandbox = Sandbox(grading.sandbox, grading.timeout or (3 if self.as_paper else 10))
        self.sandbox_level = self.sandbox.level

    def parts(self, question: Question, code: str) -> list[str]:
        """What runs under `corrected`, in order."""
        raise NotImplementedError

    def paper_program(self, question: Question, code: str) -> str:
        """What runs under `paper`."""
        raise NotImplementedError

    def signature(self, question: Question) -> str:
        """The code that an answer may continue."""
        return ""

    def extract(self, question: Question, text: str) -> str | None:
        code = text if self.as_paper else find_program(text, question.details["names"], self.signature(question))
        return code if code.strip() else None

    def check(self, question: Question, text: str, answer: str | None) -> Verdict:
        if answer is None:
            return Verdict(None, False, failure="there is no code")
        if self.as_paper:
            return self._run(answer, [self.paper_program(question, answer)])
        verdict = self._run(answer, self.parts(question, answer))
        # The paper's stop strings cut off a failing demonstration after a right function, so its reading is tried too.
        assert self.paper
        code = before_stop(text, self.paper.stops)
        if not verdict.correct and code.strip() not in ("", answer.strip()):
            program = self.paper_program(question, code)
            if parse(program) and (second := self._run(code, [program])).correct:
                return second
        return verdict

    def _run(self, code: str, parts: list[str]) -> Verdict:
        try:
            failure = self.sandbox.run(parts)
        except GraderError as error:
            return Verdict(code, False, error=error.as_dict())
        return Verdict(code, failure is None, failure=failure)

    def same(self, first: str, second: str) -> bool:
        return first.split() == second.split()


class HumanEval(_Programs):
    name = "humaneval"
    columns = Columns(
        {"prompt": ("prompt",), "test": ("test",), "entry_point": ("entry_point",)},
        {"canonical_solution": ("canonical_solution",)},
    )
    question_field, answer_field = "prompt", "canonical_solution"
    instruction = "Complete this Python function. Answer with the whole function in one fenced code block.\n\n"
    paper = Paper("{}", shots=0, stops=("\nclass", "\ndef", "\n#", "\nif", "\nprint"), gap="", chat=False)
    hub = Hub("openai/openai_humaneval", "openai_humaneval/test-00000-of-00001.parquet")

    def read(self, record: Record) -> Question:
        prompt, entry, gold = record.text("prompt"), record.text("entry_point").strip(), "canonical_solution"
        if not entry.isidentifier():
            raise record.error(f"the entry_point {brief(entry)} is not a function's name")
        if not parse(record.text("test")):
            raise record.error("the test is not valid Python")
        body = record.optional(gold)
        solution = body if self.as_paper or not body else _fenced(prompt + body)
        return Question(prompt, body, solution, {"names": [entry], "test": f"{record.text('test')}\ncheck({entry})"})

    def body(self, question: Question) -> str:
        return _fenced(question.text)

    def parts(self, question: Question, code: str) -> list[str]:
        prompt, test = question.text, question.details["test"]
        if defines(code, question.details["names"]):
            # The prompt still runs first, for its imports and its helper functions.
            return [prompt if parse(prompt) else "", code, test]
        return [self.signature(question) + code, test]

    def paper_program(self, question: Question, code: str) -> str:
        return f"{question.text}{code}\n{question.details['test']}"

    def signature(self, question: Question) -> str:
        return question.text if question.text.endswith("\n") else f"{question.text}\n"


class Mbpp(_Programs):
    name = "mbpp"
    columns = Columns(
        {"text": ("text", "prompt"), "test_list": ("test_list",)},
        {"code": ("code",), "task_id": ("task_id",), "setup": ("test_setup_code", "test_imports")},
    )
    question_field, answer_field = "text", "code"
    instruction = "Write Python code for this task. Answer with all of the code in one fenced code block.\n\n"
    paper = Paper(
        "You are an expert Python programmer, and here is your task: {} Your code should pass these tests:\n\n{}\n"
        "[BEGIN]\n",
        shots=3,
        stops=("[DONE]",),
        gap="",
    )
    hub = Hub("google-research-datasets/mbpp", "full/test-00000-of-00001.parquet", "full/prompt-00000-of-00001.parquet")
    test_ids = range(11, 511)
    shot_ids = (2, 3, 4, 1, 5, 6, 7, 8, 9, 10)

    def read(self, record: Record) -> Question:
        tests, code, number = _statements(record, "test_list"), record.optional("code"), record.optional("task_id")
        if not tests:
            raise record.error("test_list is empty, so any program would pass")
        details = {
            "tests": tests,
            "setup": "\n".join(_statements(record, "setup")),
            "names": sorted(set(re.findall(r"(\w+)\s*\(", " ".join(tests)))),
            "id": int(number) if re.fullmatch(r"\s*\d{1,9}\s*", number) else None,
        }
        solution = code and (f"{code}\n[DONE]" if self.as_paper else _fenced(code))
        return Question(self.wording(record, "text"), code, solution, details)

    def body(self, question: Question) -> str:
        return "\n".join([question.text, "It must pass these tests:", *question.details["tests"]])

    def paper_prompt(self, question: Question) -> str:
        assert self.paper
        return self.paper.form.format(question.text, "\n".join(question.details["tests"][:3]))

    def parts(self, question: Question, code: str) -> list[str]:
        return [code, question.details["setup"], "\n".join(question.details["tests"])]

    def paper_program(self, question: Question, code: str) -> str:
        return "\n".join([code, *question.details["tests"][: 3 if self.as_paper else None]])


def _fenced(code: str) -> str:
    return f"```python\n{code.strip()}\n```"


def _statements(record: Record, name: str) -> list[str]:
    """A list of statements. A CSV cell holds it as a JSON or Python list, or as lines of code."""
    value = record.fields.get(name)
    if not isinstance(value, list):
        cell = record.optional(name).strip()
        try:
            value = ast.literal_eval(cell) if cell.startswith("[") else [cell] if cell else []
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            raise record.error(f"{name} is not a list of strings: {brief(cell)}") from None
    for statement in value:
        if not isinstance(statement, str) or not parse(statement):
            raise record.error(f"{name} holds {brief(str(statement))}, which is not valid Python")
    return list(value)
