"""The script behind `MathWorker`: one JSON call a line on stdin, one JSON reply a line on stdout."""

from __future__ import annotations

import contextlib
import json
import resource
import signal
import sys
from typing import Any

MEMORY = 4 << 30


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
    functions: dict[str, Any] = {"extract": extract, "formula": formula, "verify": verify, "cancels": cancels}
    for line in sys.stdin:
        name, arguments, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        reply = functions[name](*arguments)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
