"""Countdown: reach a target with + - * /, using each given number once.

Dream's files end the input with the target, and store a chain of equations. d1's store the target alone.
"""

from __future__ import annotations

import ast
import random
import re
import string
from fractions import Fraction

from ..graders import markup
from ..graders.arithmetic import OPERATIONS, as_number
from ..tables import Columns, Record, brief
from .base import Paper, Question, Task, Verdict

LARGEST = 100  # of a generated puzzle's numbers and target
_ARITHMETIC = re.compile(r"[\d)]\s*[-+*/]")
_SPELLINGS = {
    r"\\\\(?![a-z])": ",",
    r"\\(?:boxed|text)\s*\{([^{}]*)\}": r"\1",
    r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}": r"((\1)/(\2))",
    r"\\times|\\cdot|[\u00d7\u00b7]|(?<=[\d )])x(?=[\d (])": "*",
    r"\\div|\u00f7": "/",
    r"[\u2212\u2013]": "-",
    r"\\left|\\right|\\[()\[\],; ]|[$`]|```\w*|^\s*\*\*|\*\*(?=\W*$| ?=)": "",
    r"(?m)^ *\d[.)] (?=[\d(])": "",  # the number of a list's item
    r"\b(?:and|then)\b": ",",
    r"[\[{]": "(",
    r"[\]}]": ")",
}


class Countdown(Task):
    name = "countdown"
    columns = Columns(
        {"input": ("input", "question", "numbers", "nums"), "output": ("output", "answer", "target")},
    )
    question_field, answer_field = "input", "output"
    instruction = (
        "Combine the numbers with +, -, * and / to reach the target, using each number exactly once. "
        "Put the final expression in \\boxed{}.\n\n"
    )
    paper = Paper(
        "Question: {}\nSolution:",
        shots=3,
        stops=("Question:",),
        system=True,
        source="eval/tasks/countdown/utils.py of github.com/monash-yann/dllm-research",
    )
    generates = True

    def read(self, record: Record) -> Question:
        value, output = record.fields["input"], record.text("output").strip()
        written = ",".join(map(str, value)) if isinstance(value, list) else record.text("input")
        items = re.split(r"[\s,;]+", written.strip("[]() \t\r\n"))
        if len(items) < 2 or not all(re.fullmatch(r"[0-9]{1,9}", item) for item in items):
            raise record.error(f"the input {brief(written)} is not a list of whole numbers, such as 3,5,7")
        numbers = list(map(int, items))
        if re.fullmatch(r"-?\d+", target := as_number(output) or ""):
            if self.as_paper:
                raise record.error(
                    "the paper's grader compares with a stored chain of equations, and this row has only a target; "
                    "use the corrected protocol"
                )
            return _question(numbers, int(target), "", "")
        # A shot reasons first, and then states its chain.
        chain = _stated(output) or output
        if not reaches(_formula(chain), numbers[:-1], numbers[-1]):
            raise record.error(
                f"the output {brief(output)} is neither a target, nor equations that make the input's last number "
                "from the others"
            )
        return _question(numbers[:-1], numbers[-1], chain, output)

    def generate(self, rng: random.Random) -> Question:
        while True:
            # Only `random()` is promised to give the same stream in every Python release.
            numbers = [1 + int(rng.random() * LARGEST) for _ in range(3)]
            value, steps = Fraction(numbers[0]), []
            for number in numbers[1:]:
                sign, operation = list(zip("+-*/", OPERATIONS.values(), strict=True))[int(rng.random() * 4)]
                steps.append((f"{value}{sign}{number}", value := operation(value, number)))
            if value <= LARGEST and all(result > 0 and result.denominator == 1 for _, result in steps):
                chain = ",".join(f"{left}={result}" for left, result in steps)
                shuffled = sorted(numbers, key=lambda _: rng.random())
                return _question(shuffled, int(value), chain, f"The answer is: {chain}")

    def body(self, question: Question) -> str:
        return f"Numbers: {', '.join(map(str, question.details['numbers']))}\nTarget: {question.details['target']}"

    def extract(self, question: Question, text: str) -> str | None:
        if self.as_paper:
            return _stated(text)
        marks = markup.marks(text, prefer_box=True)
        # The first mark with arithmetic wins, since another may hold only the target.
        for mark in marks:
            if (formula := _formula(_passage(text, mark))) and _ARITHMETIC.search(formula):
                opens_working = mark.kind == "label" and not mark.final
                return (opens_working and _closing_steps(mark.text, question)) or formula
        if boxes := [mark for mark in marks if mark.kind == "box"]:
            return _formula(boxes[0].text)
        last = next(filter(None, map(_formula, [text, *reversed(text.splitlines())])), None)
        return _closing_steps(text, question) or last

    def check(self, question: Question, text: str, answer: str | None) -> Verdict:
        if self.as_paper:
            return Verdict(answer, answer == question.gold)
        if _stated(text) == question.gold and question.solution and not markup.CORRECTION.search(text):
            # The stored chain is right, even if the text goes on to check one of its steps.
            return Verdict(question.gold, True)
        return Verdict(answer, reaches(answer, question.details["numbers"], question.details["target"]))


def reaches(formula: str | None, numbers: list[int], target: int) -> bool:
    """Whether one expression, or a chain of equations, uses up the numbers and leaves the target. Exact."""
    left = [Fraction(number) for number in numbers]
    try:
        for step in (formula or "").split(","):
            sides = [ast.parse(side, mode="eval").body for side in step.split("=")]
            # Only the side with the arithmetic uses up numbers. The other sides state its value.
            work = next((side for side in sides if isinstance(side, ast.BinOp)), sides[0])
            value = _value(work, left)
            if any(_value(side, None) != value for side in sides):
                return False
            left.append(value)
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
        return False
    return left == [target]


def _value(node: ast.expr, left: list[Fraction] | None) -> Fraction:
    """Takes each number that it meets out of `left`, and raises ValueError for one that is not there."""
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATIONS:
        return OPERATIONS[type(node.op)](_value(node.left, left), _value(node.right, left))
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        # A negative result of an earlier step is one number.
        if left is not None and (whole := -_value(node.operand, None)) in left and whole < 0:
            left.remove(whole)
            return whole
        return -_value(node.operand, left)
    if not isinstance(node, ast.Constant):
        raise ValueError("not arithmetic")
    number = Fraction(str(node.value))
    if left is not None:
        left.remove(number)
    return number


def _closing_steps(text: str, question: Question) -> str | None:
    """The last arithmetic of a worked solution, with the steps before it that it needs, if they solve the puzzle."""
    numbers, target = question.details["numbers"], question.details["target"]
    formulas = map(_formula, markup.sentences(text[-2000:]))
    steps = [formula for formula in formulas if formula and _ARITHMETIC.search(formula)]
    chains = (",".join(steps[-count:]) for count in range(1, min(len(numbers), len(steps) + 1)))
    return next((chain for chain in chains if reaches(chain, numbers, target)), None)


def _passage(text: str, mark: markup.Mark) -> str:
    """The part of the text that a mark points at."""
    if mark.kind == "box" and mark.text.isdigit():  # as in "3 * 5 + 7 = \boxed{22}"
        before = text[: mark.start].rpartition("\n")[2]
        return f"{before}{mark.text}}}" if re.search(r"=\s*\\boxed\{$", before) else mark.text
    if mark.is_explicit:
        return mark.text
    # A chain may go on over further lines, up to a blank line or a line with words.
    return re.split(r"\n(?=[ \t]*\n|[^\n]*?(?<![\\A-Za-z])[A-Za-z]{2})", mark.text, maxsplit=1)[0]


def _formula(span: str) -> str | None:
    """The span as plain arithmetic with commas between steps; of a sentence, the arithmetic in it."""
    if len(span) > 2000:
        return None
    for pattern, plain in _SPELLINGS.items():
        span = re.sub(pattern, plain, span)
    runs = re.findall(r"[-(\d][-+*/()=,;.\d\s]*", span, re.ASCII)
    run = next((run for run in reversed(runs) if _ARITHMETIC.search(run)), span if runs == [span] else "")
    # Spaces go only beside signs: "1 2" must not become 12.
    steps = [re.sub(r"\s*([-+*/()=])\s*", r"\1", step).strip(". \t\r") for step in re.split(r"[,;\n]", run)]
    formula = ",".join(filter(None, steps))
    # The paper's system message shows the answer in brackets, and models copy them.
    return (formula[1:-1] if re.fullmatch(r"\([^()]*=[^()]*\)", formula) else formula) or None


def _stated(text: str) -> str | None:
    """The answer as the paper reads it."""
    found = re.search(r"(?i)The answer is:\s*(.*)", text)
    return (found[1].strip().strip(string.punctuation) or None) if found else None


def _question(numbers: list[int], target: int, chain: str, solution: str) -> Question:
    text = ",".join(map(str, [*numbers, target]))
    return Question(text, chain or str(target), solution, {"numbers": numbers, "target": target})
