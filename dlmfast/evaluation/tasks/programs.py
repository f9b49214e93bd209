"""HumanEval and MBPP."""

from __future__ import annotations

import ast
import re
import textwrap
import warnings
from collections.abc import Collection

from ..graders.sandbox import Sandbox
from ..tables import Columns, Record, brief
from .base import Grading, Hub, Paper, Question, Task, Verdict, cut


class _Programs(Task):
    def __init__(self, grading: Grading) -> None:
        super().__init__(grading)
        if not grading.run_code:
            raise ValueError(
                f"grading {self.name} runs code that a model wrote; to allow that, pass --run-code (run_code=True)"
            )
        self.sandbox = Sandbox(grading.sandbox, grading.timeout or (3 if self.as_paper else 10))
        self.sandbox_level = self.sandbox.level

    def parts(self, question: Question, code: str) -> list[str]:
        raise NotImplementedError

    def extract(self, question: Question, text: str) -> str | None:
        code = text if self.as_paper else _code(text, question.details["names"])
        return code if code.strip() else None

    def check(self, question: Question, text: str, answer: str | None) -> Verdict:
        failure = "there is no code" if answer is None else self.sandbox.run(self.parts(question, answer))
        return Verdict(answer, failure is None, failure=failure)

    def same(self, first: str, second: str) -> bool:
        return first.split() == second.split()


class HumanEval(_Programs):
    name = "humaneval"
    columns = Columns(
        {"prompt": ("prompt",), "test": ("test",), "entry_point": ("entry_point",)},
        {"canonical_solution": ("canonical_solution",)},
    )
    instruction = "Complete this Python function. Answer with the whole function in one fenced code block.\n\n"
    paper = Paper("{}", shots=0, stops=("\nclass", "\ndef", "\n#", "\nif", "\nprint"), gap="", chat=False)
    hub = Hub("openai/openai_humaneval", "openai_humaneval/test-00000-of-00001.parquet")

    def read(self, record: Record) -> Question:
        prompt, entry, gold = record.text("prompt"), record.text("entry_point").strip(), "canonical_solution"
        if not entry.isidentifier():
            raise record.error(f"the entry_point {brief(entry)} is not a function's name")
        if not _is_python(record.text("test")):
            raise record.error("the test is not valid Python")
        body = record.optional(gold)
        solution = body if self.as_paper or not body else _fenced(prompt + body)
        return Question(prompt, body, solution, {"names": [entry], "test": f"{record.text('test')}\ncheck({entry})"})

    def body(self, question: Question) -> str:
        return _fenced(question.text)

    def parts(self, question: Question, code: str) -> list[str]:
        prompt, test = question.text, question.details["test"]
        if self.as_paper:
            return [f"{prompt}{code}\n{test}"]
        if _defines(code, question.details["names"]):
            # The prompt still runs first, for its imports and its helper functions.
            return [prompt if _is_python(prompt) else "", code, test]
        return [prompt + (code if code.lstrip("\r\n")[0].isspace() else textwrap.indent(code, "    ")), test]


class Mbpp(_Programs):
    name = "mbpp"
    columns = Columns(
        {"text": ("text", "prompt"), "test_list": ("test_list",)},
        {"code": ("code",), "task_id": ("task_id",), "setup": ("test_setup_code", "test_imports")},
    )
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
        tests = question.details["tests"]
        if self.as_paper:
            return ["\n".join([code, *tests[:3]])]
        return [code, question.details["setup"], "\n".join(tests)]


def _code(text: str, names: Collection[str]) -> str:
    """The last block that defines what the tests call; else the text's opening, if that is code; else the first."""
    text = cut(text, ["[DONE]"]).removeprefix("[BEGIN]")
    # Split at the fences, so that a block whose closing fence did not fit still counts.
    pieces = re.split(r"```[\w+ ]*\r?(?:\n|\Z)", text)
    opening, blocks = pieces[0], pieces[1::2]
    whole = [code for block in (opening, *blocks) if _defines(code := textwrap.dedent(block), names)]
    # Prose may name the function too, so an opening counts only when no block does.
    if whole:
        return whole[-1]
    continues = re.match(r"(?:[ \t]*\r?\n)*(?: {2}|\t)\s*\S", opening)
    return opening if continues or not blocks else blocks[0]


def _defines(code: str, names: Collection[str]) -> bool:
    return any(name in names for name in re.findall(r"(?m)^(?:def|class)\s+(\w+)", code))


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
        if not isinstance(statement, str) or not _is_python(statement):
            raise record.error(f"{name} holds {brief(str(statement))}, which is not valid Python")
    return list(value)


def _is_python(code: str) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of escapes such as "\d", which the data sets have
            ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True
