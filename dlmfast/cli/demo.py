"""`dlmfast demo`: the first run. With the bundled model it needs no download."""

from __future__ import annotations

import argparse
import sys
import time
from typing import Any

from .. import bundled
from ..utils import text
from ..utils.checks import integer
from . import options

POLICIES = ("topk", "threshold", "factor", "dico")
# For a model other than the bundled one: room for the grid and a sentence round it.
GEN_LENGTH = 64
REPLAY_SECONDS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--limit", type=int, default=100, metavar="N", help="Sudokus for each policy (default: 100)")
    options.add_model_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from ..evaluation import evaluate

    limit = integer("--limit", arguments.limit, least=1)
    if arguments.model is None and arguments.device == "auto":
        arguments.device = "cpu"  # a GPU would spend longer compiling its kernels than this model needs in all
    model, tokenizer = options.load_model(arguments)
    length = bundled.SUDOKU_LENGTH if arguments.model is None else GEN_LENGTH
    size = sum(weight.numel() for weight in model.parameters())
    print(f"A masked diffusion model of {size:,} parameters is given this Sudoku (0 is a blank):\n")
    print(bundled.as_rows(bundled.EXAMPLE), end="\n\n", flush=True)
    _solve(model, tokenizer, length)

    print(f"\nFour policies on {limit} generated Sudokus, measured now on {model.device}:\n")
    print(f"{'policy':<12}{'accuracy':>10}{'SRR':>8}{'TPS':>9}")
    for policy in POLICIES:
        summary = evaluate("sudoku", (model, tokenizer), policy=policy, limit=limit, gen_length=length, batch_size=16)
        print(f"{policy:<12}{summary['accuracy']:9.1f}%{summary['srr']:8.2f}{summary['tps']:9.0f}", flush=True)
    print("\nSRR is positions per forward pass, and TPS positions per second.")
    if arguments.model is None:
        print("A model this small says nothing of 8B ones; --model runs the same on another.")
    return 0


def _solve(model: Any, tokenizer: Any, length: int) -> None:
    from rich.console import Console

    from ..engine.api import decode
    from ..engine.result import Step
    from ..models.info import describe
    from ..views import live
    from ..views.pieces import Pieces

    steps: list[Step] = []
    info, prompt = describe(model, model.device), text.encode(tokenizer, bundled.sudoku_prompt(bundled.EXAMPLE))
    result = decode(model, prompt, length, policy="dico", on_step=steps.append)
    tokens = result.tokens[0].tolist()
    print(f"DiCo took {len(steps)} forward passes and {result.seconds * 1e3:,.0f} ms", end="")
    if not sys.stdout.isatty():
        print(f":\n\n{text.printable(text.to_text(tokenizer, text.before_end(tokens, info.end_ids)))}")
        return
    print(". Replayed:\n")
    pieces = Pieces(tokenizer, info.mask_id or 0, info.end_ids)
    breaks = [position for position, token in enumerate(tokens) if pieces[token] == "\n"]
    with live.watch(Console(), pieces, breaks) as show:
        for step in steps:
            show(step)
            time.sleep(REPLAY_SECONDS / len(steps))
