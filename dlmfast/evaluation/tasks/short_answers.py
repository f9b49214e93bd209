"""Questions in words, with a short answer: GSM8K, and a user's own file."""

from __future__ import annotations

import re
import warnings

from ..graders import answers, arithmetic, words
from ..tables import Columns, Record, brief
from .base import QUESTION_NAMES, Hub, Paper, Question, Task, Verdict

_COLUMNS = Columns({"question": QUESTION_NAMES, "answer": ("answer", "gold_answer", "target", "output", "solution")})
# A number that only a locale with a decimal comma writes: 3,5 or 1.250,5 or 1 250,5 or 1.250.000 or 1.250.
_LOCAL_NUMBER = re.compile(
    r"[-+\u2212$€£ ]*(?:(?:\d{1,3}(?:[.'\u2019\s]\d{3})+|\d*),\d+(?:[eE][-+]?\d+)?"
    r"|[1-9]\d{0,2}(?:(?:\.\d{3}){2,}|\.\d\d0))\s?[%$€£]?"
)


class Gsm8k(Task):
    name = "gsm8k"
    columns = _COLUMNS
    instruction = "Solve this problem step by step, and put the final number in \\boxed{}.\n\n"
    paper = Paper("Question: {}\nAnswer:", shots=4, stops=("Question:", "</s>", "<|im_end|>"))
    hub = Hub("openai/gsm8k", "main/test-00000-of-00001.parquet", "main/train-00000-of-00001.parquet")
    random_shots = True

    def read(self, record: Record) -> Question:
        written = _gold(record)
        if (number := arithmetic.as_number(written)) is None:
            raise record.error(
                f"the answer {brief(written)} is not a number, and does not end in '#### NUMBER'; "
                "for answers in words use the task qa"
            )
        gold = _as_string(written) if self.as_paper else number
        return Question(self.wording(record, "question"), gold, self.wording(record, "answer"))

    def extract(self, question: Question, text: str) -> str | None:
        if not self.as_paper:
            return answers.final_number(text)
        # lm-eval's flexible-extract: the last run of digits and of the signs that may stand among them.
        runs = re.findall(r"-?[$\d.,]{2,}|-?\d+", text, re.ASCII)
        return _as_string(runs[-1]) if runs else None

    def check(self, question: Question, text: str, answer: str | None) -> Verdict:
        if not self.as_paper:
            return Verdict(answer, answers.equals(text, answer, question.gold))
        correct = answer == question.gold
        strict = re.search(r"#### (-?[\d.,]+)", text, re.ASCII)
        matches = strict is not None and _as_string(strict[1]) == question.gold
        return Verdict(answer, correct, {"flexible-extract": correct, "strict-match": matches})


class Qa(Task):
    """A user's own questions, sent as they stand. A numeric answer is compared as a number, and any other as words."""

    name = "qa"
    columns = _COLUMNS

    def read(self, record: Record) -> Question:
        as_text = self.grader_name not in (None, "number")
        written = _gold(record, as_text)
        number = arithmetic.as_number(written)
        gold = written if as_text else number or written
        details = {"numeric": number is not None}
        return Question(self.wording(record, "question"), gold, self.wording(record, "answer"), details)

    def extract(self, question: Question, text: str) -> str | None:
        if question.details["numeric"]:
            return answers.final_number(text)
        return words.normalize(words.stated_answer(text)) or None

    def check(self, question: Question, text: str, answer: str | None) -> Verdict:
        gold = question.gold
        if not question.details["numeric"]:
            exact = words.normalize(gold) in (answer, words.normalize(text))
            return Verdict(answer, exact or words.asserts(words.stated_answer(text, whole_reply=True), gold))
        answer = answers.chatty_number(text, question.text, gold)
        return Verdict(answer, answers.equals(text, answer, gold))


def _gold(record: Record, as_text: bool = False) -> str:
    whole = record.text("answer").strip()
    written = whole.rpartition("####")[2].strip()
    if not written:
        raise record.error("nothing follows the answer's '####'")
    if record.decimal_comma and written == whole and not as_text:
        if _LOCAL_NUMBER.fullmatch(written):
            raise record.error(
                f"in a file with semicolons the answer {written!r} may have a decimal comma or a thousands separator; "
                "write a decimal point, no separator, and no zero after the last decimal"
            )
        if re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", written):
            warnings.warn(f"{record.where}: the point in {written} is read as a decimal point", stacklevel=2)
    if re.fullmatch(r"-?\d[.,]\d+E\+(1[1-9]|[2-9]\d|\d{3})", written):
        raise record.error(f"a spreadsheet has rounded the answer to {written}; format the column as text")
    return written


def _as_string(number: str) -> str:
    """A number as lm-eval compares it."""
    return re.sub(r"[,$]", "", number).removesuffix(".")
