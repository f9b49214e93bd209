"""Regexes for the two things that outlines-core leaves out or gets wrong: bounds on numbers, and string formats."""

from __future__ import annotations

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from .regex import either

BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
# A number with bounds is written without an exponent, and with at most this many decimals.
DECIMALS = 6

_YEAR = "(000[1-9]|00[1-9][0-9]|0[1-9][0-9]{2}|[1-9][0-9]{3})"
_MULTIPLE_OF_4 = "(0[48]|[2468][048]|[13579][26])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]{{1,6}})?(Z|[+-]{_MINUTE})"
_HOST = r"([a-z0-9]([a-z0-9-]*[a-z0-9])?\.)+[a-z]{2,12}"
_URI_CHARACTER = "([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-F]{2})"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_URI = f"https?://{_HOST}(:[1-9][0-9]{{0,3}})?(/{_URI_CHARACTER}*(#{_URI_CHARACTER}*)?)?"
_HEX = "[0-9a-f]{1,4}"
_IPV6 = f"({_HEX}(:{_HEX}){{7}}|({_HEX}(:{_HEX}){{0,3}})?::({_HEX}(:{_HEX}){{0,2}})?)"
# RFC 3339 lets a duration skip no unit between two that it names.
_COUNT = "[0-9]{1,4}"
_DAYS = f"({_COUNT}Y({_COUNT}M({_COUNT}D)?)?|{_COUNT}M({_COUNT}D)?|{_COUNT}D)"
_HOURS = f"T({_COUNT}H({_COUNT}M({_COUNT}S)?)?|{_COUNT}M({_COUNT}S)?|{_COUNT}S)"

# In Python's syntax. Each matches only valid values, and all the usual ones.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|{_COUNT}W)",
    "uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "uuid4": "[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}",
    "email": rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_HOST}",
    "uri": _URI,
    "uri-reference": _URI,
    "hostname": r"([a-z0-9]([a-z0-9-]{0,40}[a-z0-9])?\.){1,4}[a-z]{2,12}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": _IPV6,
}
# OpenAPI's and pydantic's formats that say what a value is for, and restrict nothing.
DESCRIPTIVE_FORMATS = ("float", "double", "password", "binary", "path")
# OpenAPI's formats of integers, as the bounds that they stand for.
INTEGER_FORMATS = {f"int{bits}": {"minimum": -(2 ** (bits - 1)), "maximum": 2 ** (bits - 1) - 1} for bits in (32, 64)}


def bounded_number(schema: dict[str, Any], integer: bool) -> str | None:
    """The numbers within the schema's BOUNDS; None if there is none."""
    options: list[str] = []
    for decimals in range(1 if integer else DECIMALS + 1):
        # In units of the last decimal, the numbers are a range of integers.
        bound = {name: Fraction(str(schema[name])) * 10**decimals for name in BOUNDS if name in schema}
        low: float = -math.inf
        high: float = math.inf
        if "minimum" in bound:
            low = math.ceil(bound["minimum"])
        if "exclusiveMinimum" in bound:
            low = max(low, math.floor(bound["exclusiveMinimum"]) + 1)
        if "maximum" in bound:
            high = math.floor(bound["maximum"])
        if "exclusiveMaximum" in bound:
            high = min(high, math.ceil(bound["exclusiveMaximum"]) - 1)
        options += _unsigned(max(low, 0), high, decimals)
        options += [f"-{each}" for each in _unsigned(max(-high, 1), -low, decimals)]
    return either(options)


def _unsigned(low: float, high: float, decimals: int) -> Iterator[str]:
    """Regexes for the integers from `low` to `high`, with a point before their last `decimals` digits."""
    if high == math.inf:
        width = max(len(str(low)), decimals + 1)
        yield f"[1-9][0-9]{{{width - decimals},}}" + (rf"\.[0-9]{{{decimals}}}" if decimals else "")
        high = 10**width - 1
    while low <= high:
        # The longest run from `low` in which the last digits take every value.
        digits, free = list(str(low).zfill(decimals + 1)), 0
        while free < len(digits) and digits[-1 - free] == "0" and low + 10 ** (free + 1) - 1 <= high:
            digits[-1 - free] = "[0-9]"
            free += 1
        if decimals:
            digits.insert(-decimals, r"\.")
        yield "".join(digits)
        low += 10**free
