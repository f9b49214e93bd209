"""`dlmfast eval`."""

from __future__ import annotations

import argparse
import dataclasses
import sys
import warnings
from typing import Any

from ..options import LoadConfig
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
    group.add_argument("--policy", action="append", default=[], help=options.POLICY_HELP)
    group.add_argument("--regex", metavar="PATTERN", help="every answer must match this regular expression")
    group.add_argument(
        "--json-schema", metavar="SCHEMA", help="every answer must be JSON of this schema: a file, or text"
    )
    group.add_argument(
        "--strategy",
        default="single",
        help="single (the default), or a vote among several samples: self_consistency:traces=8, deepconf:traces=8",
    )
    parser.set_defaults(stop_at_eos=None)  # the protocol decides


def run(arguments: argparse.Namespace) -> int:
    from ..evaluation.display import print_table
    from ..evaluation.run import Run
    from ..evaluation.settings import DEFAULTS, Settings
    from ..evaluation.source import Source
    from ..evaluation.workers import joined

    policy = arguments.policy[-1] if arguments.policy else None
    if len(arguments.policy) > 1:
        warnings.warn(
            f"eval runs one policy, so only --policy {policy} counts; dlmfast sweep runs several", stacklevel=1
        )
    flags: dict[str, Any] = vars(arguments) | {"policy": policy}
    settings = Settings(**{name: flags[name] for name in DEFAULTS if flags.get(name) is not None})
    loading = LoadConfig(**options.given(arguments, LoadConfig))
    with joined() as workers:
        source = Source(arguments.model, dataclasses.replace(loading, device=workers.device(loading.device)))
        source.before_loading = options.quiet_transformers
        evaluation = Run(settings, source, arguments.out, workers, progress=True)
        evaluation.execute()
    if workers.rank:
        return 0

    plan, totals = evaluation.plan, evaluation.totals
    if kept := totals.questions - evaluation.asked:
        print(printable(f"{kept} of {totals.questions} samples were in {arguments.out} already"), file=sys.stderr)
    facts = [source.name, settings.task, f"{totals.questions} questions", f"{settings.protocol} protocol"]
    facts += [f"{plan.config['quantize']} weights"] if plan.config["quantize"] else []
    facts += [f"code run under {plan.config['sandbox']}"] if plan.config["sandbox"] else []
    facts += [f"{name} {score:.1f}%" for name, score in totals.figures()["scores"].items()]
    print(printable(", ".join(facts)))
    votes = f" {plan.strategy.name} x{plan.strategy.traces}" if plan.strategy.parameters else ""
    print_table([(plan.config["policy"] + votes, totals)])
    if evaluation.failure:
        print(f"dlmfast: error: {evaluation.failure}", file=sys.stderr)
    return 1 if evaluation.failure else 0
