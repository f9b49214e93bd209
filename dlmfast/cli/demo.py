"""`dlmfast demo`: the first run. It needs no download."""

from __future__ import annotations

import argparse
import sys
import time
from typing import Any

from .. import bundled, text
from . import options

POLICIES = ("topk", "threshold", "factor", "dico")
PUZZLES = 100
SECONDS_A_FRAME = 0.3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="default: cpu, as a GPU would first compile its kernels")


def run(arguments: argparse.Namespace) -> int:
    from ..evaluation import evaluate
    from ..loading import load

    options.quiet_transformers()
    loaded = load(bundled.FOLDER, arguments.device)
    size = sum(weight.numel() for weight in loaded[0].parameters())
    print(f"A masked diffusion model of {size / 1e6:.2f}M parameters solves this Sudoku (0 is a blank):\n")
    print(bundled.as_rows(bundled.EXAMPLE), end="\n\n", flush=True)
    _solve(*loaded)

    print(f"\nFour policies on {PUZZLES} generated Sudokus, measured now on {loaded[0].device}:\n")
    print(f"{'policy':<12}{'accuracy':>10}{'SRR':>8}{'TPS':>9}")
    for policy in POLICIES:
        summary = evaluate("sudoku", loaded, policy=policy, limit=PUZZLES, batch_size=25)
        print(f"{policy:<12}{summary['accuracy']:9.1f}%{summary['srr']:8.2f}{summary['tps']:9.0f}", flush=True)
    print("\nSRR is positions per forward pass, TPS positions per second. A model this small says nothing of 8B ones.")
    return 0


def _solve(model: Any, tokenizer: Any) -> None:
    from rich.console import Console

    from ..decoding.api import decode
    from ..decoding.result import Step
    from ..views import live
    from ..views.pieces import Pieces

    steps: list[Step] = []
    prompt, ends = text.encode(tokenizer, bundled.sudoku_prompt(bundled.EXAMPLE)), [tokenizer.eos_token_id]
    result = decode(model, prompt, bundled.SUDOKU_LENGTH, policy="dico", on_step=steps.append)
    print(f"DiCo took {len(steps)} forward passes and {result.seconds * 1e3:.0f} ms", end="")
    if not sys.stdout.isatty():
        print(f":\n\n{text.to_text(tokenizer, text.before_end(result.tokens[0].tolist(), ends))}")
        return
    print(". Slowed down:\n")
    pieces = Pieces(tokenizer, tokenizer.mask_token_id, ends)
    breaks = [position for position, token in enumerate(result.tokens[0].tolist()) if pieces[token] == "\n"]
    with live.watch(Console(), pieces, breaks) as show:
        for step in steps:
            show(step)
            time.sleep(SECONDS_A_FRAME)
