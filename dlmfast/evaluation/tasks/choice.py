"""A user's own multiple-choice questions."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from ..graders import words
from ..graders.words import LETTERS
from ..tables import Columns, Record, brief
from .base import QUESTION_NAMES, Question, Task

_PREFIXES = ("option_", "option", "choice_", "choice", "answer_")
_LETTERED = {letter: tuple(prefix + letter.lower() for prefix in ("", *_PREFIXES)) for letter in LETTERS}
_NUMBERED = {str(number): tuple(f"{prefix}{number}" for prefix in _PREFIXES) for number in range(len(LETTERS) + 1)}
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ANSWER_NAMES = ("answer", "answerkey", "answer_key", "correct_answer", "correct", "label", "target", "answer_index")


class MultipleChoice(Task):
    name = "choice"
    columns = Columns(
        {"question": QUESTION_NAMES, "answer": _ANSWER_NAMES},
        {"choices": ("choices", "options"), **_LETTERED, **_NUMBERED},
    )
    instruction = "Answer this multiple-choice question. Put the letter of the right option in \\boxed{}.\n\n"

    def read_all(self, records: Iterable[Record]) -> Iterator[Question]:
        """A row's answer may be a label, an option's text or an index. The whole file shows which it is."""
        rows = [(record, _options(record)) for record in map(_flattened, records)]
        readings = [_readings(record, options) for record, options in rows]
        shared = [way for way in ("label", "text", "index") if all(way in reading for reading in readings)]
        if shared == ["index"] and all(reading["index"] for reading in readings):
            warnings.warn(
                f"{rows[0][0].where}: the answers are read as places counted from 0, but none is 0; "
                "if they count from 1, write them as letters",
                stacklevel=2,
            )
        for (record, options), reading in zip(rows, readings, strict=True):
            ways = shared or list(reading)
            if "label" not in ways and len({reading[way] for way in ways}) > 1:
                raise record.error(
                    f"the answer {brief(record.text('answer'))} may be an option's text or its place; write its letter"
                )
            letter = LETTERS[reading[ways[0]]]
            details = {"options": list(options.values()), "in_question": not _own_options(record)}
            question = Question(self.wording(record, "question"), letter, f"\\boxed{{{letter}}}", details)
            yield self.with_columns(question, record)

    def read(self, record: Record) -> Question:
        return next(self.read_all([record]))

    def choices(self, question: Question) -> str:
        options = [] if question.details["in_question"] else question.details["options"]
        return "\n".join(f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False))

    def body(self, question: Question) -> str:
        return f"{question.text}\n{self.choices(question)}".rstrip()

    def extract(self, question: Question, text: str) -> str | None:
        return words.chosen_letter(text, question.details["options"])


def _flattened(record: Record) -> Record:
    """The original files of ARC and CommonsenseQA keep the stem and the choices inside the question."""
    question = record.fields.get("question")
    if not (isinstance(question, dict) and "stem" in question):
        return record
    return Record(record.where, record.fields | {"question": question["stem"], "choices": question.get("choices")})


def _own_options(record: Record) -> dict[str, str]:
    if record.fields.get("choices") not in (None, ""):
        return _listed_options(record)
    labels = LETTERS if "A" in record.fields else list(_NUMBERED)["0" not in record.fields :]
    options = {label: record.optional(label).strip() for label in labels}
    while options and not next(reversed(options.values())):
        options.popitem()
    return options


def _options_in_question(record: Record) -> dict[str, str]:
    """The options that follow "A)", "(a)" or "A.", and then the other letters in order."""
    # The letters are at the odd places, each before its text.
    pieces = re.split(r"(?<!\S)[(\[]?([A-Z](?=[.:)\]])|[a-z](?=[.)]\s|\))).", record.text("question"))
    options: dict[str, str] = {}
    for label, text in zip(pieces[1::2], pieces[2::2], strict=True):
        if label.upper() == "A" and len(options) < 2:
            options = {}
        if label.upper() == LETTERS[len(options) : len(options) + 1]:
            options[label.upper()] = text.strip().partition("\n")[0].strip(" ,;")
    if len(options) < 2:
        raise record.error("the row has no options; give a column 'choices' with a list, or columns A, B, C, ...")
    return options


def _options(record: Record) -> dict[str, str]:
    """The options by the labels that the file gives them."""
    if not (options := _own_options(record)):
        return _options_in_question(record)
    if not 2 <= len(options) <= len(LETTERS):
        raise record.error(f"a question needs 2 to {len(LETTERS)} options, and this one has {len(options)}")
    if empty := [label for label, option in options.items() if not option]:
        raise record.error(f"option {empty[0]} is empty")
    # Options that carry their own letters, as in "A) Paris", would get a second one in the prompt.
    bare = [
        re.match(rf"(?s)\(?{letter}[.):] *(\S.*)", text)
        for letter, text in zip(LETTERS, options.values(), strict=False)
    ]
    return dict(zip(options, (found[1] for found in bare if found), strict=True)) if all(bare) else options


def _listed_options(record: Record) -> dict[str, str]:
    value: Any = record.fields["choices"]
    if isinstance(value, str):
        value = _parse_cell(record, value.strip())
    if isinstance(value, list) and all(isinstance(option, dict) and "text" in option for option in value):
        value = {key: [option.get(key) for option in value] for key in ("label", "text")}
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # as in ARC and CommonsenseQA
        labels, value = value.get("label"), value["text"]
        if isinstance(labels, list) and len(set(map(str, labels))) == len(value) == len(labels):
            value = dict(zip(labels, value, strict=True))
    if isinstance(value, list):
        # Places past Z still get a label, so that the row is refused for its length.
        value = {LETTERS[place : place + 1] or place: option for place, option in enumerate(value)}
    if not isinstance(value, dict):
        raise record.error(f"the choices {brief(str(value))} are not a list")
    cells = Record(record.where, {f"option {label}": option for label, option in value.items()})
    return {str(label).upper(): cells.optional(f"option {label}").strip() for label in value}


def _parse_cell(record: Record, cell: str) -> Any:
    """A CSV cell holds the options as a JSON or Python list, or with a line break, "|" or ";" between them."""
    if not cell.startswith(("[", "{")):
        return next((cell.split(separator) for separator in "\n|;" if separator in cell), cell)
    try:
        return record.parse_json(cell)
    except ValueError:
        pass
    try:
        # pandas saves an array without commas, and Python would join its strings.
        return ast.literal_eval(re.sub(rf"({_STRING})(\s+(?=['\"]))?", lambda s: s[1] + "," * bool(s[2]), cell))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise record.error(f"the choices {brief(cell)} are not a list") from None


def _readings(record: Record, options: dict[str, str]) -> dict[str, int]:
    """The place of the right option under each way of reading the row's answer that fits it."""
    written = record.text("answer").strip()
    labels, texts = list(options), list(options.values())
    readings = {}
    label = written.strip("().: ").upper().removeprefix("OPTION ")
    if (found := re.fullmatch(r"(?s)\(?([A-Z])[.):] *(\S.*)", written)) and options.get(found[1]) == found[2]:
        label = found[1]
    if label in labels or label in list(LETTERS[: len(labels)]):
        readings["label"] = labels.index(label) if label in labels else LETTERS.index(label)
    same = [text for text in texts if text == written or words.normalize(text) == words.normalize(written)]
    if written in same or len(same) == 1:
        readings["text"] = texts.index(written if written in same else same[0])
    if (found := re.fullmatch(r"([0-9]{1,2})(?:\.0)?", written)) and int(found[1]) < len(labels):
        readings["index"] = int(found[1])
    if not readings:
        raise record.error(
            f"the answer {brief(written)} is not a letter from A to {LETTERS[len(labels) - 1]}, an option's text, or "
            "an option's place counted from 0"
        )
    return readings
