"""The graders that `--grader` chooses from: three built-in ones, or the user's own function."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

from ...utils.checks import unknown
from ...utils.imports import import_attribute
from . import GraderError, answers, arithmetic, words

BUILT_IN = ("exact", "contains", "number")
UserGrader = Callable[[str, str], Any]


def resolve(grader: str | UserGrader | None) -> tuple[str | None, UserGrader | None]:
    """The grader's name, and its function if it is the user's own."""
    if grader is None or (isinstance(grader, str) and grader in BUILT_IN):
        return grader, None
    if isinstance(grader, str) and "." in grader:
        name, function = grader, import_attribute("grader", grader)
    elif callable(grader):
        named: Any = grader if hasattr(grader, "__qualname__") else type(grader)
        name, function = f"{named.__module__}.{named.__qualname__}", grader
    else:
        raise unknown("grader", grader, [*BUILT_IN, "module.function"])
    if function is None:
        raise ValueError(f"unknown grader {name!r}: its module has no such function")
    try:
        inspect.signature(function).bind("text", "gold")
    except (TypeError, ValueError):
        raise ValueError(f"grader {name!r} must be a function that takes (text, gold) and returns a bool") from None
    return name, function


def built_in_verdict(name: str, text: str, gold: str) -> tuple[str | None, bool]:
    """The answer that the text gives, and whether it is right."""
    if name == "number":
        number = answers.final_number(text)
        return number, answers.equals(text, number, arithmetic.as_number(gold))
    answer = words.normalize(words.stated_answer(text)) or None
    if name == "contains":
        return answer, words.contains(text, gold)
    return answer, words.normalize(gold) in (answer, words.normalize(text))


def call_user_grader(name: str, function: UserGrader, text: str, gold: str) -> bool:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # stdout holds the results
            verdict = function(text, gold)
    except (Exception, SystemExit) as error:
        raise GraderError("grader", f"{name} raised {type(error).__name__}: {error}") from None
    # numpy's and torch's scalars have `item`. Any other value, such as "no" or 0.3, must not pass for being truthy.
    value = verdict.item() if getattr(verdict, "ndim", None) == 0 else verdict
    if not isinstance(value, int | float) or value not in (0, 1):
        raise GraderError("grader", f"{name} must return True or False, not {verdict!r:.80}")
    return bool(value)
