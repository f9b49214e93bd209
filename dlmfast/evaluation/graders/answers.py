"""Reads the number that a model's text gives as its answer."""

from __future__ import annotations

import re

from .arithmetic import NUMBER, calculate, find_numbers, plain_math, scaled, words_as_digits
from .markup import CORRECTION, Mark, marks, sentences

_LEAD_IN = re.compile(r"(?i)^(?:[\s,:`\"'_]|(?:about|approximately|exactly|therefore|thus|clearly|simply)\b)+")
# Digits, signs and LaTeX commands, up to the first word or pause. A lone letter directly after a digit is a variable.
_FORMULA = re.compile(r"(?:\d[eE][-+]?\d|(?<=\d)[abiknxyz]\b|\\[A-Za-z]+|or(?= \d)|(?!: )[^A-Za-z!;\u2014])*")
_EXPLANATION = re.compile(r"(?im)^\W{0,4}(?:explanation|reason(?:ing)?|check|note|verification)\b")
_REASON = re.compile(r"(?i)\b(?:because|since)\b")
_REMARK = re.compile(r"(?<=[\w.]) +\([^()]*\)")
# Inside a box: a factorial, arithmetic with a variable, an inequality, a formula that was cut off, or two values.
_NO_SINGLE_NUMBER = re.compile(
    r"\d!|\b[a-z] ?[-+*^] ?\d|\d ?[-+*^] ?[a-z]\b|/\(?[abnxyz]\b|\w ?[<>] ?-?\d|[-+*/^] *$|\(\)"
    r"|\d +(?:and|or|to) +-?\d|\d +hours? +(?:and )?\d"
)
_DENIED = re.compile(r"(?i)(?:\bnot|n't) (?:be )?\**-?\d[\d.,/]*(?<=\d)")
_HEDGE = re.compile(r"\d(?: [a-z]+)? or -?\d")
# Words that lead to a result inside a sentence, and words that open a concluding sentence.
_RESULT = re.compile(r"(?i)\b(?:is|are|be|makes?|gives?|gets?|equals?|leaves?|earns?|costs?|so|total|totals)\b")
_CONCLUSION = re.compile(r"(?i)\W*(?:so|therefore|thus|hence|then|finally|in total)\b")
_ENDS_IN_RESULT = re.compile(r"(?i)(?:=|\b(?:makes?|earns?|gives?|gets?|that is|total is|total of)) +\**-?[\d.,/]+\D*$")
# Signs that a reply works towards its answer, or weighs several.
_WORKING = re.compile(r"(?i)=|^first\b|\b(?:so|therefore|thus|hence|then|total|but|maybe)\b")


def final_number(text: str) -> str | None:
    """The value of the marked answer, or else the text's last number.

    A marked formula that has no exact value, such as `2\\pi`, is returned as text, and so equals no number.
    """
    if marked := marked_number(text):
        return marked
    text = re.sub(r"\b\d+\^(?:\{-?\d+\}|\d+)", lambda power: calculate(power[0]) or power[0], _claims(text))
    return next(reversed(find_numbers(text)), None)


def marked_number(text: str) -> str | None:
    return next(filter(None, map(_read_mark, marks(text))), None)


def equals(text: str, number: str | None, gold: str | None) -> bool:
    """Whether the text's `number` is the gold one. "3 million" is also 3, since a question may ask for millions."""
    return number is not None and gold in (number, scaled(number, _claims(text)) or number)


def chatty_number(text: str, question: str, gold: str) -> str | None:
    """As `final_number`, but an unmarked reply may also state the gold number first, and then add remarks."""
    if marked := marked_number(text):
        return marked
    # "One" is often a pronoun, so it counts only where `final_number` finds nothing else.
    claims = _claims(words_as_digits(re.sub(r"(?i)(?<![-\w])one\b", "", text)))
    head = _REASON.split(_EXPLANATION.split(claims, maxsplit=1)[0], maxsplit=1)[0]
    numbered = [sentence for sentence in sentences(head) if find_numbers(sentence)]
    if len(numbered) == 1 and "=" not in head and _HEDGE.search(head):
        return None
    if not numbered or CORRECTION.search(text) or _opens_chatty_working(numbered):
        return final_number(text)
    stated = numbered[0].rpartition("=")[2].strip()
    # A number from the question is only repeated, unless it is the subject: "12 is the larger".
    repeated = gold in find_numbers(plain_math(question)) and not stated.startswith(f"{gold} is ")
    return gold if gold in find_numbers(stated) and not repeated else final_number(text)


def opens_working(mark: Mark) -> bool:
    """Whether a mark's first sentence is a step on the way, as in "Answer: 16 - 7 = 9 eggs. So she makes 18."."""
    every = _sentences_of(mark)
    numbered = [sentence for sentence in every if find_numbers(sentence)]
    if len(numbered) < 2:
        return False
    later = every[every.index(numbered[0]) + 1 :]
    if any(map(CORRECTION.search, later)):
        return True
    first = _LEAD_IN.sub("", numbered[0].replace("**", ""))
    number = NUMBER.match(first)
    rest = first[number.end() :] if number else first
    if number and not re.search(r"\w", rest):
        return False
    goes_on = any(map(_CONCLUSION.match, later)) or bool(_ENDS_IN_RESULT.search(numbered[-1][-200:]))
    if mark.final and not mark.is_explicit:
        return goes_on and ("=" in first or not number)
    if mark.kind == "statement":
        return goes_on if "=" in first or first.startswith("that ") else not number
    # After "Answer:" a number may have a unit, but a longer sentence is the start of a solution.
    has_unit = number and re.fullmatch(r"[ ]*[^\W\d]+(?: [^\W\d]+)??(?: (?:per|a|each|in) \w+)?\W*", rest)
    return goes_on or not has_unit


def _opens_chatty_working(numbered: list[str]) -> bool:
    first = numbered[0].rpartition("=")[2]
    is_step = len(numbered) > 1 and ("=" in numbered[0] or _ENDS_IN_RESULT.search(numbered[-1][-200:]))
    return bool(is_step or _WORKING.search(" ".join([first, *numbered[1:]])))


def _claims(text: str) -> str:
    """The text in plain arithmetic, without the numbers that it denies. Words count only if it has no digits."""
    text = plain_math(text)
    return _DENIED.sub("", text if re.search(r"\d", text) else words_as_digits(text))


def _sentences_of(mark: Mark) -> list[str]:
    text = _EXPLANATION.split(plain_math(mark.text), maxsplit=1)[0]
    if re.search(r"(?m)^[ \t]*2[.)] ", text):  # the numbers of a list's items are no answers
        text = re.sub(r"(?m)^[ \t]*\d{1,2}[.)] ", "", text)
    return sentences(text)


def _read_mark(mark: Mark) -> str | None:
    every = _sentences_of(mark)
    if not (numbered := [sentence for sentence in every if find_numbers(sentence)]):
        return None
    text = " ".join(every)
    if mark.kind == "box" and _NO_SINGLE_NUMBER.search(text.rpartition("=")[2].replace("**", "")):
        return text
    return find_numbers(numbered[-1])[-1] if opens_working(mark) else _read_sentence(numbered[0], mark)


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
