"""MATH-500."""

from __future__ import annotations

import importlib.metadata
import re

from .. import extras
from ..graders import GraderError, answers
from ..graders.symbolic import MathWorker
from ..tables import Columns, Record
from .base import Grading, Hub, Paper, Question, Task, Verdict

# What Minerva's normalisation drops, in its order (Lewkowycz et al. 2022, appendix D).
_UNITS = (
    r"square ways integers dollars mph inches ft hours km units \ldots sue points feet minutes digits cents degrees "
    r"cm gm pounds meters meals edges students childrentickets multiples"
)
_TEXTS = ("s", ".", "\ns", "}^2", "}^3", "\n", "")
_MARKS = r'\mathrm{th} ^\circ ^{\circ} \; ,\! {,} " \dots'


class Math500(Task):
    name = "math500"
    columns = Columns({"problem": ("problem", "question")}, {"answer": ("answer",), "solution": ("solution",)})
    instruction = "Solve this problem step by step, and put the final answer in \\boxed{}.\n\n"
    paper = Paper(
        "Problem:\n{}\n\nSolution:",
        shots=4,
        stops=("Problem:",),
        source="eval/tasks/math-500/utils.py of github.com/JustTheice/DiCo",
    )
    hub = Hub("HuggingFaceH4/MATH-500", "test.jsonl")

    def __init__(self, grading: Grading) -> None:
        super().__init__(grading)
        extras.require("math_verify", "grading math500")
        if self.as_paper and not importlib.metadata.version("antlr4-python3-runtime").startswith("4.11"):
            raise ValueError(extras.missing("the paper's MATH grader", "antlr4-python3-runtime 4.11", "eval"))
        self.worker = MathWorker(grading.timeout or 10)

    def close(self) -> None:
        self.worker.close()

    def read(self, record: Record) -> Question:
        solution = record.optional("solution")
        gold = record.optional("answer").strip() or next(reversed(answers.boxes(solution)), "")
        if not gold:
            raise record.error("the row has no answer, and no solution with a \\boxed{} answer")
        return Question(self.wording(record, "problem"), gold, solution if solution.strip() else _boxed(gold))

    def extract(self, question: Question, text: str) -> str | None:
        if not self.as_paper:
            if found := answers.boxes(text):
                # Models that saw \boxed{{}} in a prompt template double the braces.
                doubled = found[-1].startswith("{") and answers.boxes(f"\\boxed{found[-1]}") == [
                    found[-1][1:-1].strip()
                ]
                return found[-1][1:-1].strip() if doubled else found[-1]
            text = (answers.tagged(text) or text).strip()
            # math-verify reads a bare 3\sqrt{13} as 3, so a lone formula is taken as it stands.
            if not re.search(r"\n|(?<!\\)[$]|\\[(\[]|\\boxed|[A-Za-z]{2}:? ", re.sub(r"\\text\{.*?\}|\\\w+", "", text)):
                return text or None
        return self.worker.call("extract", text)

    def check(self, question: Question, text: str, answer: str | None) -> Verdict:
        if not self.as_paper:
            return Verdict(answer, answer is not None and self._equal(question.gold, answer))
        verified = self.worker.call("verify", question.solution, text)
        # The closing words are appended with no space, so a text that stops short of them fails, as in the paper.
        stated = re.search(
            r"Final Answer: The final answer is(.*?). I hope it is correct.", f"{text}I hope it is correct."
        )
        gold = _minerva(next(reversed(answers.boxes(question.solution)), question.gold))
        try:
            exact = stated is not None and self.worker.call("cancels", _minerva(stated[1].strip()), gold)
        except GraderError as error:
            failed = {"kind": error.kind, "message": f"exact_match: {error}"}
            return Verdict(answer, verified, {"math_verify": verified, "exact_match": False}, error=failed)
        return Verdict(answer, verified, {"math_verify": verified, "exact_match": exact})

    def same(self, first: str, second: str) -> bool:
        try:
            return self._equal(first, second)
        except GraderError:
            return False

    def _equal(self, gold: str, answer: str) -> bool:
        if gold == answer:
            return True
        # math-verify drops a number's base.
        bases = {found[1] for each in (gold, answer) if (found := re.fullmatch(r"\d+_\{?(\d+)\}?", each))}
        # Whether 10\% equals 10 depends on the ANTLR release, so the sign is settled here.
        pairs = dict.fromkeys([(gold, answer), (gold.removesuffix("\\%"), answer.removesuffix("\\%"))])
        return len(bases) < 2 and any(self.worker.call("verify", *map(_boxed, pair)) for pair in pairs)


def _boxed(answer: str) -> str:
    return f"\\boxed{{{answer}}}"


def _minerva(answer: str) -> str:
    """An answer in the form that the paper's exact_match compares."""
    answer = answer.rpartition("=")[2].replace("an ", "").replace("a ", "").replace(".$", "$")
    answer = re.sub(r"\\[$ ]| ", "", answer).replace("mbox", "text")
    answer = re.sub(r",?\\text\{and\}", ",", answer).replace("\\text{m}", "\\text{}")
    texts = [f"\\text{{{inside}" + ("" if "^" in inside else "}") for inside in _TEXTS]
    for dropped in (*_UNITS.split(), *texts, *_MARKS.split()):
        answer = answer.replace(dropped, "")
    answer = re.sub(r".*?\$(.*?)\$.*", r"\1", answer)
    for wrapper in (r"text\{(.*?)", r"textbf\{(.*?)", r"overline\{(.*?)", r"boxed\{(.*)"):
        answer = re.sub(rf"\\{wrapper}\}}", r"\1", answer)
    answer = re.sub(r"sqrt([^{])", r"sqrt{\1}", re.sub(r"frac([^{])(.)", r"frac{\1}{\2}", answer)).replace("$", "")
    return answer.replace(",", "") if re.fullmatch(r"[\d,]*\d[\d,]*", answer) else answer
