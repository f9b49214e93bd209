"""MATH-500."""

from __future__ import annotations

import importlib.metadata
import re

from .. import extras
from ..graders import GraderError, answers, arithmetic, markup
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
_UNIT = re.compile(r"\\?%$|(?<=\d) (?!sqrt|\w+illion)[a-z]{4,20}$")


class Math500(Task):
    name = "math500"
    columns = Columns({"problem": ("problem", "question")}, {"answer": ("answer",), "solution": ("solution",)})
    question_field = "problem"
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
        if not self.as_paper:
            # One ahead of the other tasks, whose stored verdicts stand: version 2 took tiny differences for none.
            self.grader_version += 1
        self.worker = MathWorker(grading.timeout or 10)

    def close(self) -> None:
        self.worker.close()

    def read(self, record: Record) -> Question:
        solution = record.optional("solution")
        gold = record.optional("answer").strip() or markup.last_box(solution)
        if not gold:
            raise record.error("the row has no answer, and no solution with a \\boxed{} answer")
        return Question(self.wording(record, "problem"), gold, solution if solution.strip() else _boxed(gold))

    def extract(self, question: Question, text: str) -> str | None:
        if self.as_paper:
            return self.worker.call("extract", text)
        for mark in markup.marks(text, prefer_box=True):
            if mark.kind == "box":
                return _with_listed_boxes(text, mark)
            passage = mark.passage
            is_answer = mark.final or mark.is_explicit
            rest = mark.text.partition(passage)[2]
            # "Answer:" may only open the solution, as in "Answer: 4 - 1 = 3. So we get 2."
            is_step = re.search(r"\d *=|^[A-Za-z]{2}\w*,? ", passage) or answers.opens_working(mark)
            if not is_answer and is_step and re.search(r"\d", rest):
                return self.worker.call("formula", text[mark.start :])
            if formula := _lone_formula(passage) or (is_answer and self.worker.call("formula", passage)):
                return formula
        return _lone_formula(text) or self.worker.call("formula", text)

    def check(self, question: Question, text: str, answer: str | None) -> Verdict:
        if not self.as_paper:
            return Verdict(answer, answer is not None and self._equal(question.gold, answer))
        verified = self.worker.call("verify", question.solution, text)
        # The authors' code appends "I hope it is correct." with no space, so a text that lacks those words fails.
        stated = re.search(
            r"Final Answer: The final answer is(.*?). I hope it is correct.", f"{text}I hope it is correct."
        )
        gold = _minerva(markup.last_box(question.solution) or question.gold)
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
        # math-verify takes a tiny number for 0, and the e of 1e-5 for Euler's.
        if re.search(r"10\^\{-|\de[-+]?\d+$", f"{gold} {answer}") and "\\frac" not in gold:
            values = [arithmetic.calculate(arithmetic.plain_math(each)) for each in (gold, answer)]
            if None not in values:
                return values[0] == values[1]
        # math-verify drops a number's base.
        bases = {found[1] for each in (gold, answer) if (found := re.fullmatch(r"\d+_\{?(\d+)\}?", each))}
        # Whether 10\% equals 10 depends on the ANTLR release, so units are settled here.
        pairs = dict.fromkeys([(gold, answer), (_UNIT.sub("", gold), _UNIT.sub("", answer))])
        places = _decimal_places(gold, answer)
        return len(bases) < 2 and any(self.worker.call("equal", *map(_boxed, pair), places) for pair in pairs)


def _decimal_places(gold: str, answer: str) -> int:
    """To how many places decimals must agree. math-verify's fixed 6 would make 0.0000671 equal 0.0000672.

    A long decimal may be a fraction or a root, correctly rounded. Any other decimal must be exact.
    """
    places = max(map(len, re.findall(r"\.(\d+)", f"{gold} {answer}")), default=0)
    rounded = not re.search(r"\.\d", gold) and places >= 6 and re.search(r"[1-9]\d{3}", answer.replace(".", ""))
    return places if rounded else places + 12


def _lone_formula(text: str) -> str | None:
    """A text that is one formula or one word, without delimiters. math-verify would read a bare 3\\sqrt{13} as 3."""
    text = text.strip().removesuffix(".").strip("* ")
    if delimited := re.fullmatch(r"(?s)(?:\$\$?|\\[(\[])(.*?)(?:\$\$?|\\[)\]])(?: (?!or )[a-z][^$\\=]*)?", text):
        text = delimited[1].strip()
    bare = re.sub(r"\\text\{[^{}]*\}|\\\\|\\\w+", "", text)
    return None if re.search(r"\n|(?<!\\)[$]|\\[(\[]|[A-Za-z]{2}:? | [A-Za-z]{3}", bare) else text or None


def _with_listed_boxes(text: str, last: markup.Mark) -> str:
    """Joins an answer of several values that has a box for each, as in "\\boxed{1} and \\boxed{-2}"."""
    values, end = [last.text], last.start
    for box in reversed([box for box in markup.boxes(text) if box.start < last.start]):
        gap = re.sub(r"\\text|\\q?quad|[\s$\\(){}\[\]]", "", text[box.start : end].replace(box.text, "", 1))
        if not re.fullmatch(r"(?:,|,?and|,?or)(?:\w{1,3}=)?boxed", gap):
            break
        values, end = [box.text, *values], box.start
    return ", ".join(dict.fromkeys(values))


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
