"""Reads numbers and arithmetic exactly, and gives equal values one spelling."""

from __future__ import annotations

import ast
import math
import operator
import re
import unicodedata
from decimal import Context, Decimal, Inexact
from fractions import Fraction
from typing import Any

OPERATIONS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A minus sign after a digit or a bracket is a subtraction or a range.
NUMBER = re.compile(
    rf"(?P<minus>(?<![\w)])-)?(?<!\d)(?P<top>{_DIGITS})(?:[eE](?P<power>[-+]?\d{{1,3}})\b|/(?P<bottom>\d+)(?!\.\d))?",
    re.ASCII,
)
# Python refuses to print an integer of more than 4,300 digits.
_LONGEST = 2000
_UNITS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_WORDS = {word: value for value, word in enumerate(f"{_UNITS} seventeen eighteen nineteen".split())}
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_WORDS |= {word: 10 * value for value, word in enumerate(_TENS, 2)}
_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_NUMBER_WORDS = re.compile(rf"(?i)\b(?:({'|'.join(_TENS)})[- ])?({'|'.join(_WORDS)})\b", re.ASCII)


def as_number(text: str) -> str | None:
    """The value of a text that is one number and nothing else, such as a gold answer."""
    found = NUMBER.fullmatch(_without_number_markup(text).strip().removeprefix("+"))
    return _value_of(found) if found else None


def find_numbers(text: str) -> list[str]:
    """The value of each number in a text that `plain_math` has been applied to. No digit is rounded."""
    return [number for found in NUMBER.finditer(text) if (number := _value_of(found)) is not None]


def plain_math(text: str) -> str:
    """Rewrites LaTeX and Unicode arithmetic in ASCII, a mixed number as one fraction, and drops units' exponents."""
    text = re.sub(r"[\u00bc-\u00be\u2150-\u215e]", lambda found: f" {unicodedata.normalize('NFKC', found[0])}", text)
    for pattern, plain in (
        (r"\\(?:text\w*|math\w+|mbox|boxed|underline)\s*\{([^{}]*)\}", r"\1"),
        (r"\^\s*\{?\\circ\}?|\\left|\\right|\\(?:displaystyle|bf|rm|textdollar)\b|\\?%|\u00b0", ""),
        (r"(?<=[A-Za-z])(?:\^\{?\d\}?|[\u00b2\u00b3])", ""),
        (r"\\[dt]?frac\s*(?:(\d)|\{([^{}]*)\})\s*(?:(\d)|\{([^{}]*)\})", r"\\frac{\1\2}{\3\4}"),
        (r"(?<=\d) ?\\over ?(?=\d)", "/"),
        (r"<<[^<>\n]*>>", ""),  # GSM8K's notes for a calculator, which models copy from the shots
        (r"(/|\^|\\div|\u00f7) ?(\\frac\{\d+\}\{\d+\})", r"\1(\2)"),
        (r"\b(?i:negative) (?=\d)", "-"),
        (r"(?<=\d)(?:\\[,; ])?(?=\\[dt]?frac\{\d+\}\{\d+\})", " "),
        (r"\u2044", "/"),
        (r"\\times|\\cdot|[\u00d7\u00b7]|(?<=\d) ?x ?(?=\d)", "*"),
        (r"\\div|\u00f7", "/"),
        (r"\\approx|\u2248", "="),
        (r"\u2013(?=\d)", "-"),
        (r"\u00b2", "^2"),
        (r"\u00b3", "^3"),
        (r"(?<=\d):00\b", ""),
        (r"(?<=\d),(?=(?:\d\d,){1,9}\d{3}\b)", ""),  # Indian digit groups, as in 1,00,000
    ):
        text = re.sub(pattern, plain, text)
    text = re.sub(r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}", r"((\1)/(\2))", _without_number_markup(text))
    text = re.sub(r"\\[,;:! ()\[\]]|\\q?quad|~", " ", text)
    return re.sub(r"(?<![\d.,/])(\d{1,9}) {1,3}(\d{1,9})/(\d{1,9})\b(?!\.\d)", _mixed_number, text, flags=re.ASCII)


def scaled(number: str, text: str) -> str | None:
    """The number times the word that follows it in a text from `plain_math`, as in "3 million"; else None."""
    for found in re.finditer(rf"(?<![\d.,])([\d.,]{{1,20}}) {{1,3}}({'|'.join(_SCALES)})\b", text):
        if as_number(found[1]) == number:
            return _spell(Fraction(number) * _SCALES[found[2]])
    return None


def words_as_digits(text: str) -> str:
    """Rewrites the number words up to ninety-nine."""
    return _NUMBER_WORDS.sub(lambda found: str(sum(_WORDS[word.lower()] for word in found.groups() if word)), text)


def calculate(formula: str) -> str | None:
    """The exact value of arithmetic from `plain_math`; None if it is no arithmetic, or its value is irrational."""
    if len(formula) > _LONGEST:
        return None
    # Numbers are passed as strings, since Python would read them as floats.
    source = re.sub(rf"(?:{_DIGITS})(?:[eE][-+]?\d{{1,3}}\b)?", lambda found: f"'{found[0]}' ", formula)
    source = source.replace("\\sqrt", "sqrt").replace("^", "**").replace("{", "(").replace("}", ")")
    source = re.sub(r"(' |\))\(", r"\1*(", source)  # 2(9) is a product
    if re.search(r"'\s+'", source):
        return None
    try:
        return _spell(_evaluate(ast.parse(source.strip(), mode="eval").body))
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
        return None


def _evaluate(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(str(digits)):
            return Fraction(digits.replace(",", ""))
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
            return _evaluate(operand) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.BinOp(left, ast.Pow(), right):
            base, power = _evaluate(left), _evaluate(right)
            if power.denominator == 1 and abs(power) * len(str(base)) <= _LONGEST:
                return base ** int(power)
        case ast.BinOp(left, sign, right) if type(sign) in OPERATIONS:
            return OPERATIONS[type(sign)](_evaluate(left), _evaluate(right))
        case ast.Call(ast.Name("sqrt"), [argument]):
            square = _evaluate(argument)
            if (root := Fraction(math.isqrt(square.numerator), math.isqrt(square.denominator))) ** 2 == square:
                return root
    raise ValueError("not exact arithmetic")


def _mixed_number(found: re.Match[str]) -> str:
    whole, top, bottom = map(int, found.groups())
    return f"{whole * bottom + top}/{bottom}" if top < bottom else found[0]


def _without_number_markup(text: str) -> str:
    text = re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", text.replace("\N{MINUS SIGN}", "-"))
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\! ?|\\,|[\u00a0\u202f\u2009])(?=\d{3})", ",", text)
    return re.sub(r"\\?[$€£]", "", text)


def _value_of(found: re.Match[str]) -> str | None:
    if len(found[0]) > _LONGEST or (found["bottom"] and not int(found["bottom"])):
        return None
    value = Fraction(found["top"].replace(",", "")) * Fraction(10) ** int(found["power"] or 0)
    return _spell(value / int(found["bottom"] or 1) * (-1 if found["minus"] else 1))


def _spell(value: Fraction) -> str:
    """An integer, else a finite decimal, else a reduced fraction."""
    if value.denominator == 1:
        return str(value)
    try:
        return f"{Context(prec=_LONGEST, traps=[Inexact]).divide(Decimal(value.numerator), value.denominator):f}"
    except Inexact:
        return str(value)
