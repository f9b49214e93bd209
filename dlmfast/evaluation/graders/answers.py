"""Reads the number that a model's text gives as its answer."""

from __future__ import annotations

import re

from .arithmetic import NUMBER, calculate, find_numbers, plain_math
from .markup import CORRECTION, Mark, marks, sentences

_LEAD_IN = re.compile(r"(?i)^(?:[\s,:`\"'_]|(?:about|approximately|exactly|therefore|thus|clearly|simply)\b)+")
# Digits, signs and LaTeX commands, up to the first word. A lone letter directly after a digit is a variable.
_FORMULA = re.compile(r"(?:\d[eE][-+]?\d|(?<=\d)[iknxyz]\b|\\[A-Za-z]+|or(?= \d)|[^A-Za-z!])*")
_EXPLANATION = re.compile(r"(?im)^\W{0,4}(?:explanation|reason(?:ing)?|check|note|verification)\b")
_REASON = re.compile(r"(?i)\b(?:because|since)\b")
_REMARK = re.compile(r"(?<=[\w.]) +\([^()]*\)")
# Inside a box: a factorial, arithmetic with a variable, a formula that was cut off, or two values.
_NO_SINGLE_NUMBER = re.compile(r"\d!|\b[a-z] ?[-+*^] ?\d|\d ?[-+*^] ?[a-z]\b|[-+*/^] *$|\(\)|\d +(?:and|or|to) +-?\d")
# Words that lead to a result inside a sentence, and words that open a concluding sentence.
_RESULT = re.compile(r"(?i)\b(?:is|are|be|makes?|gives?|gets?|equals?|leaves?|earns?|costs?|so|total|totals)\b")
_CONCLUSION = re.compile(r"(?i)\W*(?:so|therefore|thus|hence|then|finally|in total)\b")
# Signs that a reply works towards its answer, or weighs several.
_WORKING = re.compile(r"(?i)=|\b(?:so|therefore|thus|hence|then|first|total|but|not|or|maybe|than)\b|n't")


def final_number(text: str) -> str | None:
    """The value of the marked answer, or else the text's last number.

    A marked formula that has no exact value, such as `2\\pi`, is returned as text, and so equals no number.
    """
    if marked := marked_number(text):
        return marked
    text = re.sub(r"\b\d+\^(?:\{-?\d+\}|\d+)", lambda power: calculate(power[0]) or power[0], plain_math(text))
    return next(reversed(find_numbers(text)), None)


def marked_number(text: str) -> str | None:
    return next(filter(None, map(_read_mark, marks(text))), None)


def opening_number(text: str, question: str) -> str | None:
    """The first number that is not the question's, in a reply that states its answer first and then adds remarks."""
    head = _REASON.split(_EXPLANATION.split(plain_math(text), maxsplit=1)[0], maxsplit=1)[0]
    if _WORKING.search(head) or CORRECTION.search(text):
        return None
    given = set(find_numbers(plain_math(question)))
    return next((number for number in find_numbers(head) if number not in given), None)


def _read_mark(mark: Mark) -> str | None:
    text = _EXPLANATION.split(plain_math(mark.text), maxsplit=1)[0]
    if re.search(r"(?m)^[ \t]*2[.)] ", text):  # the numbers of a list's items are no answers
        text = re.sub(r"(?m)^[ \t]*\d{1,2}[.)] ", "", text)
    every = sentences(text)
    numbered = [sentence for sentence in every if find_numbers(sentence)]
    if not numbered:
        return None
    if mark.kind == "box" and _NO_SINGLE_NUMBER.search(text.rpartition("=")[2].replace("**", "")):
        return text
    first = numbered[0]
    later = every[every.index(first) + 1 :]
    if len(numbered) > 1 and _opens_working(mark, first, later):
        return find_numbers(numbered[-1])[-1]
    return _read_sentence(first, mark)


def _opens_working(mark: Mark, first: str, later: list[str]) -> bool:
    """Whether a mark's first sentence is a step on the way, as in "Answer: 16 - 7 = 9 eggs. So she makes 18."."""
    if any(map(CORRECTION.search, later)):
        return True
    first = _LEAD_IN.sub("", first.replace("**", ""))
    number = NUMBER.match(first)
    rest = first[number.end() :] if number else first
    if number and not re.search(r"\w", rest):
        return False
    if any(map(_CONCLUSION.match, later)):
        return True
    if mark.final and not mark.is_explicit:
        return False
    if mark.kind == "statement":
        return "=" in first or not (number or first.startswith("that "))
    # After "Answer:" a number may have a unit, but a longer sentence is the start of a solution.
    return not (number and re.fullmatch(r"[ ]*[^\W\d]+(?: [^\W\d]+)??(?: (?:per|a|each|in) \w+)?\W*", rest))


def _read_sentence(sentence: str, mark: Mark) -> str | None:
    result = _result_part(sentence)
    if not (numbers := find_numbers(result)):
        return None
    formula = _FORMULA.match(result)[0]  # type: ignore[index]  # it matches the empty string too
    # A sentence that opens with words has its answer last. So has "Answer: 9 eggs at $2 make $18".
    goes_on = "".join(_RESULT.split(result[len(formula) :], maxsplit=1)[1:]) if mark.kind != "statement" else ""
    return numbers[-1] if find_numbers(goes_on) or not find_numbers(formula) else _read_formula(formula)


def _result_part(sentence: str) -> str:
    """The part of a sentence that states its result: without remarks and reasons, and after the last equals sign."""
    if "=" not in sentence and len(bold := re.findall(r"(?<![\w)])\*\*([^*]*\d[^*]*)\*\*", sentence)) == 1:
        sentence = bold[0]
    sentence = re.sub(r"(?<![\d)])\*\*|\*\*(?![\d(])", "", sentence)  # between numbers, ** is a power
    if find_numbers(without_remarks := _REMARK.sub("", sentence)):
        sentence = without_remarks
    claim = _REASON.split(sentence, maxsplit=1)[0]
    if re.search(r"\d(?: [A-Za-z]+)?\W*$", claim[-100:]):
        sentence = claim
    # "9 eggs times 2" becomes "9 * 2".
    sentence = re.sub(r" times (?=\d)", " * ", re.sub(r" plus (?=\d)", " + ", sentence))
    sentence = re.sub(r"(?<=\d) +[A-Za-z]{2,} *(?=[*+] *\d)", "", sentence)
    return _LEAD_IN.sub("", next((side for side in reversed(sentence.split("=")) if find_numbers(side)), ""))


def _read_formula(formula: str) -> str:
    formula = re.sub(r"(?<=\d) (?=\d{3}\b)", "", formula).strip("[]<> ")
    if "\\" not in formula:
        formula = re.sub(r"(?<=[\d)}])[^\w)}]+$", "", formula)  # closing punctuation
    if (value := calculate(formula)) is not None:
        return value
    numbers = find_numbers(formula)
    is_symbolic = re.search(r"[A-Za-z^\u03c0\u221a]", formula)  # a variable, a LaTeX command, a power, pi or a root
    return numbers[0] if len(numbers) == 1 and not is_symbolic else formula
