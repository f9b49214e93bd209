"""`dlmfast demo`: the first run. With the bundled model it needs no download."""

from __future__ import annotations

import argparse
import math
import sys
import time
from typing import Any

from .. import bundled
from ..text.prompts import PromptEncoder
from ..utils.checks import integer
from ..utils.limits import MAX_QUESTIONS
from ..utils.text import printable
from ..views.pieces import Pieces
from . import options

POLICIES = ("topk", "threshold", "factor", "dico")
# For a model other than the bundled one: room for the grid and a sentence round it.
GEN_LENGTH = 64
REPLAY_SECONDS = 2
# Each policy decodes the same puzzles again and again, until it has run for this long.
TIMED_SECONDS = 1.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--limit", type=int, default=100, metavar="N", help="Sudokus for each policy (default: 100)")
    options.add_model_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    limit = integer("--limit", arguments.limit, 1, MAX_QUESTIONS)
    is_bundled = options.is_bundled(arguments)
    if is_bundled and arguments.device == "auto":
        arguments.device = "cpu"  # a GPU would spend longer compiling its kernels than this model needs in all
    model, tokenizer = options.load_model(arguments)
    length = bundled.SUDOKU_LENGTH if is_bundled else GEN_LENGTH
    shapes = model.arch.shapes().values() if hasattr(model, "arch") else [each.shape for each in model.parameters()]
    size = sum(map(math.prod, shapes))
    print(f"A masked diffusion model of {size:,} parameters is given this Sudoku (0 is a blank):\n")
    print(bundled.as_rows(bundled.EXAMPLE), end="\n\n", flush=True)
    _solve(model, tokenizer, length)

    print(f"\nFour policies on {limit} generated Sudokus, measured now on {model.device}:\n", flush=True)
    best = _compare(model, tokenizer, length, limit)
    print(f"{'policy':<12}{'accuracy':>10}{'speed-up':>10}{'tokens/pass':>13}{'tokens/s':>10}{'cut off':>9}")
    for policy, summary in best.items():
        speed, per_pass = summary["answer_tps"], summary["tokens_per_forward"]
        speed_up = speed / (best["topk"]["answer_tps"] or math.nan)
        print(
            f"{policy:<12}{summary['accuracy']:9.1f}%{speed_up:10.2f}{per_pass:13.2f}{speed:10.0f}{summary['cut_off']:9}"
        )
    print("\nTokens are those of the answers, without padding. Speed-up is tokens/s over topk's, in the fastest run.")
    if is_bundled:
        print("A model this small says nothing of 8B ones, where the default, dico, is reported to do best.")
        print('See "Which policy?" in docs/policies.md, or run this with --model.')
    return 0


def _compare(model: Any, tokenizer: Any, length: int, limit: int) -> dict[str, dict[str, Any]]:
    """Each policy's fastest run. They take turns, so that warming up and other programs' load affect all alike."""
    from ..evaluation.run import Run
    from ..evaluation.settings import Settings
    from ..evaluation.source import Source

    source = Source((model, tokenizer))
    runs: dict[str, list[dict[str, Any]]] = {policy: [] for policy in POLICIES}
    spent = dict.fromkeys(POLICIES, 0.0)
    while waiting := [policy for policy in POLICIES if spent[policy] < TIMED_SECONDS]:
        for policy in waiting:
            started = time.perf_counter()
            settings = Settings(task="sudoku", policy=policy, limit=limit, gen_length=length, batch_size=16)
            runs[policy].append((run := Run(settings, source, None)).execute())
            if run.failure:
                raise ValueError("this model has too few positions for a Sudoku and its answer")
            spent[policy] += time.perf_counter() - started
    return {policy: min(summaries, key=lambda summary: summary["seconds"]) for policy, summaries in runs.items()}


def _solve(model: Any, tokenizer: Any, length: int) -> None:
    from rich.console import Console

    from ..engine.result import Step
    from ..text.completion import Completion
    from ..text.text_engine import TextEngine
    from ..views import live

    steps: list[Step] = []
    prompt = PromptEncoder(tokenizer).question(bundled.sudoku_prompt(bundled.EXAMPLE))
    completion = Completion(prompt, {"gen_length": length, "policy": "dico"})
    TextEngine(model, tokenizer).run([completion], lambda each: steps.append(each.request.last_step()))
    print(f"DiCo took {len(steps)} forward passes and {completion.result.seconds * 1e3:,.0f} ms", end="")
    if not sys.stdout.isatty():
        print(f":\n\n{printable(completion.text)}")
        return
    print(". Replayed:\n")
    pieces = Pieces(tokenizer, completion.request.params)
    breaks = [at for at, token in enumerate(completion.result.tokens[0].tolist()) if pieces[token] == "\n"]
    with live.watch(Console(), pieces, breaks) as show:
        for step in steps:
            show(step)
            time.sleep(REPLAY_SECONDS / len(steps))
