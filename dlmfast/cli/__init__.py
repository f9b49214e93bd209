"""The `dlmfast` command. Each subcommand is a module here with `add_arguments(parser)` and `run(arguments) -> int`.

Those modules import torch inside `run` only, so that `--help` and a mistyped flag answer at once.
"""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from .. import __version__
from ..sampling import policies
from ..utils.checks import describe_error
from ..utils.text import printable

# Command: (module, summary).
COMMANDS = {
    "demo": ("demo", "watch a model solve a Sudoku, then compare four policies"),
    "generate": ("generate", "generate text, or fill in masks"),
    "chat": ("chat", "chat with a model in the terminal"),
    "serve": ("serve", "serve a model over an OpenAI-compatible HTTP API"),
    "eval": ("evaluate", "measure accuracy and speed on a task"),
    "grade": ("grade", "grade stored outputs, without a model"),
    "sweep": ("sweep", "run a grid of evaluations from one file"),
    "report": ("report", "make tables and plots from results"),
    "lm-eval": ("lm_eval", "run lm-evaluation-harness with a dlmfast model"),
    "bench": ("bench", "time the kernels on this machine, beside plain torch"),
    "doctor": ("doctor", "check each back end here against the reference"),
}
LONGEST_MESSAGE = 2000  # characters; a message may quote a value of any length


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a later release adds a flag.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        _say("error", f"{message} (see {self.prog} --help)")
        raise SystemExit(2)


def main(argv: Sequence[str] | None = None) -> int:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _say("warning", message)
        try:
            status = _run(sys.argv[1:] if argv is None else list(argv))
            sys.stdout.flush()
            return status
        except KeyboardInterrupt:
            return 130
        except BrokenPipeError:
            # The reader has left, as `head` does. Without this, Python's own flush at exit would complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except Exception as error:
            if (message := describe_error(error)) is None:
                raise
    # Printed out here, where the traceback no longer holds the memory that ran out.
    _say("error", message)
    return 2


def _run(argv: list[str]) -> int:
    parser = _Parser(prog="dlmfast", description="Fast decoding for masked diffusion language models.")
    parser.epilog = f"Policies: {', '.join(policies.BUILT_IN)}, or your own as module.Class."
    parser.add_argument("--version", action="version", version=f"dlmfast {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (module_name, summary) in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if argv[:1] == [name]:
            module = importlib.import_module(f".{module_name}", __name__)
            module.add_arguments(subparser)
    # A command with HANDS_OVER passes the arguments that it does not know to another program.
    arguments, rest = parser.parse_known_args(argv)
    if rest and not getattr(module, "HANDS_OVER", False):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    arguments.rest = rest
    return module.run(arguments)


def _say(kind: str, message: object) -> None:
    line = " ".join(str(message).split())
    if len(line) > LONGEST_MESSAGE:
        line = f"{line[: LONGEST_MESSAGE // 2]} ... {line[-LONGEST_MESSAGE // 2 :]}"
    print(f"dlmfast: {kind}: {printable(line)}", file=sys.stderr)
