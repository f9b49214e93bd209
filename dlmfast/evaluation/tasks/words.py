"""Questions in words, with a short answer: GSM8K, and a user's own file."""

from __future__ import annotations

import re
import unicodedata

from ..graders import answers
from ..tables import Columns, Record, brief
from .base import Hub, Paper, Question, Task, Verdict

_COLUMNS = Columns(
    {
        "question": ("question", "problem", "prompt", "input", "query"),
        "answer": ("answer", "gold_answer", "target", "output", "solution"),
    }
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
        if (number := answers.as_number(written)) is None:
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
        correct = answer == question.gold
        if not self.as_paper:
            return Verdict(answer, correct)
        strict = re.search(r"#### (-?[\d.,]+)", text, re.ASCII)
        matches = strict is not None and _as_string(strict[1]) == question.gold
        return Verdict(answer, correct, {"flexible-extract": correct, "strict-match": matches})


class OwnQuestions(Task):
    """The question is sent as it stands. A numeric answer is compared as a number, and any other as text."""

    name = "qa"
    columns = _COLUMNS

    def read(self, record: Record) -> Question:
        written = _gold(record)
        number = answers.as_number(written)
        details = {"numeric": number is not None}
        return Question(self.wording(record, "question"), number or written, self.wording(record, "answer"), details)

    def extract(self, question: Question, text: str) -> str | None:
        if question.details["numeric"]:
            return answers.final_number(text)
        return _as_words(next(answers.marked(text), text)) or None

    def check(self, question: Question, text: str, answer: str | None) -> Verdict:
        gold = question.gold if question.details["numeric"] else _as_words(question.gold)
        return Verdict(answer, gold in (answer, _as_words(text)))


def _gold(record: Record) -> str:
    whole = record.text("answer").strip()
    written = whole.rpartition("####")[2].strip()
    if not written:
        raise record.error("nothing follows the answer's '####'")
    if record.decimal_comma and written == whole and re.fullmatch(r"-?\d+,\d+", written):
        raise record.error(
            f"in a file with semicolons the answer {written!r} may have a decimal comma or a thousands separator; "
            "write a decimal point, and no separator"
        )
    if re.fullmatch(r"-?\d[.,]\d+E\+(1[1-9]|[2-9]\d|\d{3})", written):
        raise record.error(f"a spreadsheet has rounded the answer to {written}; format the column as text")
    return written


def _as_string(number: str) -> str:
    return re.sub(r"[,$]", "", number).removesuffix(".")


def _as_words(text: str) -> str:
    text = re.sub(r"\\text(?:bf)?\{([^{}]*)\}", r"\1", unicodedata.normalize("NFKC", text))
    text = " ".join(text.casefold().split())
    return text.strip("*`\"' ").rstrip(".!*`\"' ") or text
