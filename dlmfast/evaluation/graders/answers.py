"""Finds the final answer in a model's text, and gives equal numbers one spelling."""

from __future__ import annotations

import re
from collections.abc import Iterator
from decimal import Context, Decimal, Inexact
from fractions import Fraction

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
# A minus sign after a digit or a bracket is a subtraction or a range.
_NUMBER = re.compile(
    rf"(?P<minus>(?<![\w)])-)?(?<!\d)(?P<top>{_DIGITS})(?:[eE](?P<power>[-+]?\d{{1,3}})\b|/(?P<bottom>\d+)(?!\.\d))?",
    re.ASCII,
)
# Python refuses to print an integer of more than 4,300 digits.
_LONGEST = 2000


def boxes(text: str) -> list[str]:
    """The content of each \\boxed{...} that is closed and not empty."""
    found = []
    opened: list[int] = []  # for each open brace, where its box begins; 0 if it is none
    for mark in re.finditer(r"\\(?:boxed|fbox)\s*\{|\\[\\{}]|[{}]", text):
        if mark[0] == "}" and opened:
            start = opened.pop()
            if start and (content := text[start : mark.start()].strip()):
                found.append(content)
        elif mark[0].endswith("{") and mark[0] != "\\{":
            opened.append(mark.end() if len(mark[0]) > 1 else 0)
    return found


def tagged(text: str) -> str | None:
    """What the last <answer> tag holds. An answer that ran out of room may lack the closing tag."""
    parts = [part.partition("</answer>")[0].strip() for part in text.split("<answer>")[1:]]
    return next(filter(None, reversed(parts)), None)


def marked(text: str) -> Iterator[str]:
    """The spans that the text marks as its answer, the plainest mark first."""
    yield from boxes(text)[-1:]
    # The first one: a base model goes on to questions of its own. "#### 1. Step" is a Markdown heading.
    if found := re.search(r"####[ \t]*(?!\d+[.)] +\S)([-$\d][^\n]*)", text):
        yield found[1]
    if (inside := tagged(text)) is not None:
        yield inside
    yield from re.findall(r"(?i)\banswer(?: is\b[*:]*|\**:\**)\s*([^\n]+)", text)[-1:]


def final_number(text: str) -> str | None:
    """The number in the marked answer, or else the text's last."""
    for span in marked(text):
        if found := numbers(span.rpartition("=")[2]):
            # A span that opens with words is a sentence, whose result comes last.
            sentence = re.match(r"\s*[A-Za-z]+[\s,']", span) and "=" not in span
            return found[-1] if sentence else found[0]
    return next(reversed(numbers(text)), None)


def numbers(text: str) -> list[str]:
    """Each number, spelled so that equal values are equal strings. No digit is rounded."""
    return [number for found in _NUMBER.finditer(_plain(text)) if (number := _spell(found)) is not None]


def as_number(text: str) -> str | None:
    """The same for a text that is one number and nothing else."""
    found = _NUMBER.fullmatch(_plain(text).strip().removeprefix("+"))
    return _spell(found) if found else None


def _plain(text: str) -> str:
    text = re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", text.replace("\N{MINUS SIGN}", "-"))
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u00a0\u202f\u2009])(?=\d{3})", ",", text)
    # The exponent of a unit, as in cm^2, is no answer.
    return re.sub(r"\\?[$€£]|(?<=[a-z}])\^\{?\d\}?", "", text)


def _spell(found: re.Match[str]) -> str | None:
    if len(found[0]) > _LONGEST or (found["bottom"] and not int(found["bottom"])):
        return None
    value = Fraction(found["top"].replace(",", "")) * Fraction(10) ** int(found["power"] or 0)
    value /= int(found["bottom"] or 1) * (-1 if found["minus"] else 1)
    if value.denominator == 1:
        return str(value)
    try:
        return f"{Context(prec=_LONGEST, traps=[Inexact]).divide(Decimal(value.numerator), value.denominator):f}"
    except Inexact:
        return str(value)
