"""`dlmfast generate`."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import bundled
from ..utils import text
from . import options
from .prompts import read_prompts

if TYPE_CHECKING:
    from ..engine.result import Result, Step

JSON_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", nargs="?", metavar="PROMPT", help="without it, prompts come from --file or stdin, one a line")
    add("--file", metavar="FILE", help='one prompt a line, or .jsonl with {"prompt": ...}; - is stdin')
    add("--infill", action="store_true", help="fill each [MASK] in the prompt, and add nothing")
    add("--no-chat", dest="chat", action="store_false", help="do not use the model's chat template")
    add("--json", action="store_true", help="print one JSON object for each answer")
    add("--trace", type=Path, metavar="FILE.html", help="write a page that shows each step")
    options.add_model_arguments(parser)
    options.add_decoding_arguments(parser).add_argument(
        "--policy", action="append", metavar="NAME[:KEY=VALUE,...]", help="default: dico; repeat it to compare several"
    )


def run(arguments: argparse.Namespace) -> int:
    prompts, settings = _prompts(arguments), options.decoding_options(arguments)
    if arguments.model is None:
        prompts, settings["gen_length"] = _for_bundled_model(arguments, prompts)
    settings |= {n: getattr(arguments, n) for n in ("gen_length", "block_length") if getattr(arguments, n) is not None}
    _check_flags(arguments, len(prompts))

    from ..policies.imported import read_policy

    policies = {name: read_policy(name) for name in arguments.policy or ["dico"]}
    job = _Job(arguments, [prompt for _, prompt in prompts], settings)
    for name, policy in policies.items():
        result = job.decode(name, policy)
        job.print_answers(name, result, separate=len(prompts) * len(policies) > 1)
        figures = f"steps={int(result.steps.sum())} forwards={int(result.forwards.sum())} SRR={result.srr:.2f}"
        print(f"backend={result.backend} {figures} TPS={result.tps:.1f} policy={text.printable(name)}", file=sys.stderr)
    if arguments.trace:
        from ..views.trace import write_page

        write_page(arguments.trace, arguments.model or "bundled", prompts[0][1], job.traces)
    return 0


def _prompts(arguments: argparse.Namespace) -> list[tuple[str, str]]:
    if arguments.prompt is not None and arguments.file:
        raise ValueError("give either PROMPT or --file, not both")
    if arguments.prompt not in (None, "-"):
        return [("", arguments.prompt)]
    source = arguments.file or arguments.prompt
    prompts = read_prompts(source or "-") if source or (sys.stdin and not sys.stdin.isatty()) else []
    if not prompts and (source or arguments.model):
        raise ValueError(f"{source} holds no prompt" if source else "no prompt: give PROMPT, --file, or lines on stdin")
    if not prompts:
        print(f"no prompt was given, so the bundled model solves the Sudoku {bundled.EXAMPLE}", file=sys.stderr)
    return prompts or [("", bundled.EXAMPLE)]


def _for_bundled_model(
    arguments: argparse.Namespace, prompts: list[tuple[str, str]]
) -> tuple[list[tuple[str, str]], int]:
    if arguments.infill or not arguments.chat:
        flag = "--infill" if arguments.infill else "--no-chat"
        raise ValueError(f"the bundled model cannot read a prompt under {flag}; name another model with --model")
    read, lengths = [], []
    for place, prompt in prompts:
        try:
            prompt, length = bundled.read_prompt(prompt)
        except ValueError as error:
            raise ValueError(f"{place}: {error}" if place else str(error)) from None
        read.append((place, prompt))
        lengths.append(length)
    return read, max(lengths)


def _check_flags(arguments: argparse.Namespace, prompts: int) -> None:
    if arguments.infill and arguments.gen_length is not None:
        raise ValueError("--gen-length does not apply to --infill, which fills one token for each [MASK]")
    if arguments.trace and prompts > 1:
        raise ValueError(f"--trace shows one prompt, and {prompts} were given")
    if arguments.trace and (arguments.trace.is_dir() or not arguments.trace.parent.is_dir()):
        raise ValueError(f"--trace must name a file in a folder that exists, not {arguments.trace}")


class _Job:
    """The loaded model and the encoded prompts, which each policy decodes in turn."""

    def __init__(self, arguments: argparse.Namespace, prompts: list[str], settings: dict[str, Any]) -> None:
        from ..models.info import describe
        from ..views.pieces import Pieces

        self.arguments, self.prompts, self.settings = arguments, prompts, settings
        self.model, self.tokenizer = options.load_model(arguments)
        info = describe(self.model, self.model.device)
        self.end_ids = info.end_ids
        self.pieces = Pieces(self.tokenizer, info.mask_id or 0, self.end_ids)
        self.traces: list[dict[str, Any]] = []
        if arguments.infill:
            self.ids = [text.encode_infill(self.tokenizer, prompt) for prompt in prompts]
        else:
            self.ids = [text.encode(self.tokenizer, prompt, chat=arguments.chat) for prompt in prompts]

    def decode(self, name: str, policy: Any) -> Result:
        from ..engine.api import decode, infill
        from ..views.trace import Trace

        trace = Trace(name, self.pieces)
        with contextlib.ExitStack() as stack:
            watchers = [trace] if self.arguments.trace else []
            watchers += [stack.enter_context(self._view())] if sys.stderr.isatty() else []

            def on_step(step: Step) -> None:
                for watcher in watchers:
                    watcher(step)

            function: Any = infill if self.arguments.infill else decode
            result = function(
                self.model, self.ids, policy=policy, on_step=on_step if watchers else None, **self.settings
            )
        if self.arguments.trace:
            given = [token != self.pieces.mask_id for token in self.ids[0]] if self.arguments.infill else None
            self.traces.append(trace.finish(result, given))
        return result

    def _view(self) -> Any:
        from rich.console import Console

        from ..views import live

        console = Console(stderr=True)
        return live.watch(console, self.pieces) if len(self.ids) == 1 else live.count(console, len(self.ids))

    def print_answers(self, policy: str, result: Result, separate: bool) -> None:
        for index, tokens in enumerate(result.tokens.tolist()):
            kept = tokens[: len(self.ids[index])] if self.arguments.infill else text.before_end(tokens, self.end_ids)
            answer = text.to_text(self.tokenizer, kept)
            if not self.arguments.json:
                print(text.printable(answer), end="\n\n" if separate else "\n", flush=True)
                continue
            record = {"version": JSON_VERSION, "index": index, "prompt": self.prompts[index], "policy": policy}
            record |= {"text": answer, "tokens": list(kept)}
            record |= {"steps": int(result.steps[index]), "forwards": int(result.forwards[index])}
            record |= {"srr": int((result.order[index] >= 0).sum()) / int(result.forwards[index])}
            print(json.dumps(record | {"tps": result.tps, "seconds": result.seconds, "backend": result.backend}))
