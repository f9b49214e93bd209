"""The script behind `MathWorker`: one JSON call a line on stdin, one JSON reply a line on stdout."""

from __future__ import annotations

import contextlib
import json
import resource
import signal
import sys
from typing import Any
from unittest import mock

MEMORY = 4 << 30
# A decimal may be rounded, but never to fewer than four digits.
ROUNDING = 1e-3


def _parse(text: str) -> list[Any]:
    import math_verify

    return math_verify.parse(text, parsing_timeout=None)


def extract(text: str) -> str | None:
    """The answer that the `paper` protocol shows."""
    return next((str(each) for each in reversed(_parse(text))), None)


def formula(text: str) -> str | None:
    """The LaTeX of the expression that math-verify would compare.

    `extract` gives its first match, even when that did not parse and a later match is compared in its place.
    """
    import sympy

    parsed = _parse(text)
    if len(parsed) == 2 and _parse(f"\\boxed{{{parsed[1]}}}")[:1] != parsed[:1]:
        return str(sympy.latex(parsed[0]))
    return str(parsed[-1]) if parsed else None


def verify(gold: str, text: str, places: int = 6) -> bool:
    import math_verify

    return bool(math_verify.verify(_parse(gold), _parse(text), float_rounding=places, timeout_seconds=None))


def equal(gold: str, text: str, places: int) -> bool:
    """`verify`, but values that differ are unequal however small the difference. math-verify drops one under 1e-15."""
    from math_verify import grader

    # Every value in a tuple, set, interval, matrix or equation goes through this one function.
    close = grader.sympy_numeric_eq

    def same(first: Any, second: Any, *precisions: int) -> bool:
        return close(first, second, *precisions) and not _differ(first, second)

    with mock.patch.object(grader, "sympy_numeric_eq", same):
        return verify(gold, text, places)


def _differ(first: Any, second: Any) -> bool:
    """Whether two values certainly differ. A difference that cancels to as many digits as SymPy tries is none."""
    import sympy

    pair = sympy.Tuple(first, second)
    # A matrix has been compared entry by entry. An unevaluated factor is a percent sign, which may be left out.
    if first.is_Matrix or second.is_Matrix or pair.has(sympy.UnevaluatedExpr):
        return False
    decimals = {each: sympy.Rational(str(each)) for each in pair.atoms(sympy.Float)}
    symbols = sorted(pair.free_symbols, key=str)
    anywhere = {symbol: sympy.Rational(17 + 6 * rank, 13) for rank, symbol in enumerate(symbols)}
    first, second = (each.xreplace(decimals).subs(anywhere).doit() for each in pair)
    try:
        gap = abs((first - second).evalf(strict=True, maxn=500))
    except sympy.PrecisionExhausted:
        return False
    allowed = ROUNDING * abs(first.evalf()) if decimals else 0
    return bool((gap - allowed).is_positive)


def cancels(first: str, second: str) -> bool:
    """Minerva's test: both parse, and their difference simplifies to 0."""
    import sympy
    from sympy.parsing.latex import parse_latex

    try:
        return bool(sympy.simplify(parse_latex(first) - parse_latex(second)) == 0)
    except Exception:  # the paper's rule counts whatever SymPy cannot handle as wrong
        return False


def main() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    try:
        # The first call builds the parser's tables, which must not count against an answer's time.
        verify(r"$\frac{1}{2}$", "$0.5$")
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=replies, flush=True)
        return
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    # With no handler the alarm ends the process, even inside C code, and even when the parent is gone.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    print("ready", file=replies, flush=True)
    functions: dict[str, Any] = {each.__name__: each for each in (extract, formula, verify, equal, cancels)}
    for line in sys.stdin:
        name, arguments, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        reply = functions[name](*arguments)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
