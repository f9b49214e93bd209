"""Argument checks whose messages name the argument and its value."""

from __future__ import annotations

import difflib
import math
import operator
from collections.abc import Iterable
from typing import Any


def integer(name: str, value: Any, least: int = 0, most: int | None = 2**30) -> int:
    """Returns `value` as an int. numpy and torch integers pass; bools and floats do not."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or number < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
    if most is not None and number > most:
        raise ValueError(f"{name} must be at most {most}, not {value!r}")
    return number


def real(name: str, value: Any, least: float = 0, most: float = math.inf, ends: str = "[]") -> float:
    """Returns `value` as a float in an interval, whose `ends` are written as in mathematics: "[)" omits `most`."""
    try:
        number = math.nan if isinstance(value, bool | str) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    above = number >= least if ends[0] == "[" else number > least
    below = number <= most if ends[1] == "]" else number < most
    if not (above and below):
        raise ValueError(f"{name} must be a number in {ends[0]}{least:g}, {most:g}{ends[1]}, not {value!r}")
    return number


def unknown(what: str, value: Any, valid: Iterable[Any]) -> ValueError:
    """The error for a name that is not among `valid`, with the nearest one that is."""
    names = [str(name) for name in valid]
    nearest = difflib.get_close_matches(str(value).lower(), names, n=1)
    hint = f" (did you mean {nearest[0]!r}?)" if nearest else ""
    return ValueError(f"unknown {what} {value!r}{hint}; choose from: {', '.join(names)}")


def one_of(what: str, value: Any, valid: Iterable[Any]) -> None:
    choices = list(valid)
    if value not in choices:
        raise unknown(what, value, choices)


class OutsideVocabulary(ValueError):
    """An id that the model does not have."""


def token_id(name: str, value: Any, vocab: int | None) -> int:
    """Returns `value` as a token id. `vocab` is None while the vocabulary's size is not known."""
    number = integer(name, value, most=2**62)
    if vocab is not None and number >= vocab:
        raise OutsideVocabulary(f"{name} {number} is outside the vocabulary of {vocab} tokens")
    return number


# torch reports a failed allocation on the CPU as a plain RuntimeError, and the loader as an ImportError.
_NO_MEMORY = (
    "can't allocate memory",
    "cannot allocate memory",
    "bad_alloc",
    "out of memory",
    "failed to map segment",
    "can't start new thread",
)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed, on any device."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError | ImportError) and any(words in str(error).lower() for words in _NO_MEMORY)


def describe_error(error: BaseException) -> str | None:
    """One line for an error that bad input or a lack of memory explains. None for any other, which is a bug."""
    message = " ".join(str(error).split())
    if isinstance(error, ValueError | OSError):
        return message or type(error).__name__
    if is_out_of_memory(error):
        detail = f" ({message})" if message else ""
        advice = (
            "lower --batch-size or --gen-length, load with --quantize int8, or give a shorter prompt or a smaller input"
        )
        return message if message.startswith("out of memory") else f"out of memory: {advice}{detail}"
    if isinstance(error, RecursionError):
        return f"the input is nested too deeply ({message})"
    # A library may wrap the cause in an error of its own.
    return None if error.__cause__ is None or not is_out_of_memory(error.__cause__) else describe_error(error.__cause__)
