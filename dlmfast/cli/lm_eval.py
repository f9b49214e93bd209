"""`dlmfast lm-eval`. lm-eval scans no entry points, so a command has to register our model and then hand over."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from ..utils.text import printable

HANDS_OVER = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "All other arguments go to lm-eval, whose own help is `lm-eval run --help`. For example: dlmfast lm-eval "
        "--model dlmfast --model_args pretrained=GSAI-ML/LLaDA-8B-Instruct,policy=dico --tasks gsm8k --batch_size 8"
    )


def run(arguments: argparse.Namespace) -> int:
    from ..evaluation import extras
    from ..evaluation.display import number

    extras.require("lm_eval", "this command", "lm-eval")
    from lm_eval.__main__ import cli_evaluate

    from ..experiments.harness import DiffusionLM

    # lm-eval's own table has no place for speeds, so they are printed after it.
    reports: list[dict[str, Any]] = []
    argv, sys.argv, DiffusionLM.on_report = sys.argv, ["lm-eval", *arguments.rest], reports.append
    try:
        cli_evaluate()
    finally:
        sys.argv, DiffusionLM.on_report = argv, None
    for info in reports:
        if info["srr"] is not None:
            answer, padded = (
                " ".join(f"{name}={number(info[name], 2)}" for name in names)
                for names in (("tokens_per_forward", "answer_tps"), ("srr", "tps"))
            )
            print(f"answer tokens: {answer} cut_off={info['cut_off']}/{info['answers']}")
            print(printable(f"with end-token padding: policy={info['policy']} {padded}"))
    return 0
