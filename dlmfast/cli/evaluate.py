"""`dlmfast eval`."""

from __future__ import annotations

import argparse
import dataclasses
import sys
from typing import Any

from ..utils.text import printable
from . import grade, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = grade.add_grading_arguments(parser)
    group.add_argument("--out", required=True, metavar="DIR", help="for the results; the same command resumes there")
    group.add_argument("--limit", type=int, metavar="N", help="only the first N questions")
    group.add_argument(
        "--shots", type=int, metavar="N", help="solved examples in a prompt (default: 0, or the paper's)"
    )
    group.add_argument("--shots-file", metavar="FILE", help="where they come from: solved rows of the task")
    group.add_argument("--system-file", metavar="FILE", help="a text file with the system message")
    group.add_argument(
        "--chat", action=argparse.BooleanOptionalAction, help="use the chat template (default: as the protocol says)"
    )
    options.add_model_arguments(parser)
    group = options.add_decoding_arguments(parser)
    group.add_argument("--policy", default="dico", help="NAME[:KEY=VALUE,...] (default: dico)")
    group.add_argument(
        "--strategy",
        default="single",
        help="single (the default), or a vote among several samples: self_consistency:traces=8, deepconf:traces=8",
    )


def run(arguments: argparse.Namespace) -> int:
    from ..evaluation.display import print_table
    from ..evaluation.run import Run
    from ..evaluation.settings import Settings
    from ..evaluation.source import Source
    from ..evaluation.workers import joined

    given: dict[str, Any] = vars(arguments) | options.decoding_options(arguments) | {"seed": arguments.seed or 0}
    settings = Settings(**{field.name: given[field.name] for field in dataclasses.fields(Settings)})
    with joined() as workers:
        source = Source(arguments.model, workers.device(arguments.device), arguments.dtype, arguments.revision)
        source.before_loading = options.quiet_transformers
        evaluation = Run(settings, source, arguments.out, workers, progress=True)
        summary = evaluation.execute()
    if workers.rank:
        return 0
    if kept := summary["questions"] - evaluation.asked:
        print(printable(f"{kept} of {summary['questions']} samples were in {arguments.out} already"), file=sys.stderr)
    facts = [
        summary["model"]["name"],
        settings.task,
        f"{summary['questions']} questions",
        f"{settings.protocol} protocol",
    ]
    facts += [f"code run under {summary['config']['sandbox']}"] if summary["config"]["sandbox"] else []
    facts += [f"{name} {score:.1f}%" for name, score in summary["scores"].items()]
    print(printable(", ".join(facts)))
    print_table([summary])
    return 0
