"""`dlmfast generate`."""

from __future__ import annotations

import argparse
import json
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import bundled
from ..sampling import policies
from ..text.prompts import Prompt, PromptEncoder, build_constraint, read_grammar, read_stops
from ..utils.files import parse_json, read_json
from ..utils.text import printable
from ..views.pieces import Pieces
from ..views.trace import TraceRecorder, write_page
from . import options, text_options
from .prompts import read_prompt_file

if TYPE_CHECKING:
    from ..text.completion import Completion

JSON_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", nargs="?", metavar="PROMPT", help="without it, prompts come from --file or stdin, one a line")
    add("--file", metavar="FILE", help='one prompt a line, or .jsonl with {"prompt": ...}; - is stdin')
    text_options.add_arguments(parser)
    constraint = parser.add_mutually_exclusive_group().add_argument
    constraint("--regex", metavar="PATTERN", help="the answer must match this in full")
    constraint("--json-schema", metavar="SCHEMA", help="the answer must be JSON of this schema: a file, or its text")
    constraint("--choices", action="append", metavar="TEXT", help="an allowed answer; repeat it for each")
    add("--infill", action="store_true", help="fill each [MASK] in the prompt, and add nothing")
    add("--no-chat", dest="chat", action="store_false", help="do not use the model's chat template")
    add("--json", action="store_true", help="print one JSON object for each answer")
    add("--trace", type=Path, metavar="FILE.html", help="write a page that shows each step")
    options.add_model_arguments(parser)
    options.add_decoding_arguments(parser).add_argument(
        "--policy", action="append", metavar="POLICY", help=f"{options.POLICY_HELP}. Repeat it to compare several"
    )


def run(arguments: argparse.Namespace) -> int:
    prompts, keywords = _prompts(arguments), text_options.request_options(arguments)
    _check_flags(arguments, len(prompts))
    chosen: dict[str, Any] = {name: policies.resolve(name) for name in arguments.policy or []}

    batch = _Batch(arguments, prompts, keywords)
    for name, policy in (chosen or {batch.default_policy: None}).items():
        batch.decode_and_print(name, policy, separate=len(prompts) > 1 or len(chosen) > 1)
    if arguments.trace:
        write_page(arguments.trace, arguments.model, batch.texts[0], batch.traces)
    return 0


def _prompts(arguments: argparse.Namespace) -> list[tuple[str, str]]:
    """Pairs of a place, for error messages, and a prompt."""
    if arguments.prompt is not None and arguments.file:
        raise ValueError("give either PROMPT or --file, not both")
    if arguments.prompt not in (None, "-"):
        return [("", arguments.prompt)]
    source = arguments.file or arguments.prompt
    prompts = read_prompt_file(source or "-") if source or (sys.stdin and not sys.stdin.isatty()) else []
    if not prompts and (source or not options.is_bundled(arguments)):
        raise ValueError(f"{source} holds no prompt" if source else "no prompt: give PROMPT, --file, or lines on stdin")
    if not prompts:
        print(f"no prompt was given, so the bundled model solves the Sudoku {bundled.EXAMPLE}", file=sys.stderr)
    return prompts or [("", bundled.EXAMPLE)]


def _encode(arguments: argparse.Namespace, encoder: PromptEncoder, place: str, prompt: str) -> Prompt:
    try:
        if arguments.infill:
            return encoder.infill(prompt)
        return encoder.question(prompt, arguments.system, arguments.chat)
    except ValueError as error:
        raise ValueError(f"{place}: {error}" if place else str(error)) from None


def _check_flags(arguments: argparse.Namespace, prompts: int) -> None:
    text_options.check_readable(arguments)
    for name in ("gen_length", "system", "stop", "regex", "json_schema", "choices") if arguments.infill else ():
        if getattr(arguments, name) is not None:
            flag = "--" + name.replace("_", "-")
            raise ValueError(f"{flag} does not apply to --infill, which fills one token for each [MASK]")
    if arguments.trace and prompts > 1:
        raise ValueError(f"--trace shows one prompt, and {prompts} were given")
    if arguments.trace and arguments.lookahead:
        raise ValueError("--trace shows one step for each pass; leave out --lookahead, which gives the same tokens")
    if arguments.trace and (arguments.trace.is_dir() or not arguments.trace.parent.is_dir()):
        raise ValueError(f"--trace must name a file in a folder that exists, not {arguments.trace}")


def _read_schema(value: str | None) -> Any:
    if value is None:
        return None
    schema = parse_json(value, "--json-schema") if value.lstrip().startswith("{") else read_json(value)
    if not isinstance(schema, dict):
        raise ValueError(f"{value} must hold a JSON schema, which is an object")
    return schema


class _Batch:
    """The loaded model and the encoded prompts, which each policy decodes in turn."""

    def __init__(self, arguments: argparse.Namespace, prompts: list[tuple[str, str]], keywords: dict[str, Any]) -> None:
        self.arguments, self.stops = arguments, read_stops(arguments.stop)
        wanted = read_grammar(arguments.regex, _read_schema(arguments.json_schema), arguments.choices)
        self.engine = text_options.load_engine(arguments)
        tokenizer = self.engine.tokenizer

        variables = text_options.template_variables(arguments, self.engine)
        encoder = PromptEncoder(tokenizer, is_bundled=options.is_bundled(arguments), variables=variables)
        self.prompts = [_encode(arguments, encoder, place, prompt) for place, prompt in prompts]
        self.texts = [each.rewritten or given for each, (_, given) in zip(self.prompts, prompts, strict=True)]
        if suited := max(each.gen_length or 0 for each in self.prompts):
            keywords = {"gen_length": suited} | keywords
        constraint = build_constraint(tokenizer, wanted)
        self.keywords = keywords | {"constraint": constraint}
        params = self.engine.resolve(self.keywords)
        self.default_policy, self.pieces = params.policy, Pieces(tokenizer, params)
        self.traces: list[dict[str, Any]] = []

    def decode_and_print(self, name: str, policy: Any, separate: bool) -> None:
        completions = self._completions(policy)
        started = time.perf_counter()
        self._decode(name, completions)
        seconds = time.perf_counter() - started

        committed = sum(each.committed for each in completions)
        tps, backend = committed / seconds, completions[0].result.backend
        shared: dict[str, Any] = {"tps": tps, "seconds": seconds, "backend": backend}
        records = [self._record(i, name, each) | shared for i, each in enumerate(completions)]
        for record in records:
            if self.arguments.json:
                print(json.dumps(record), flush=True)
            else:
                print(printable(record["text"]), end="\n\n" if separate else "\n", flush=True)

        steps, forwards = (sum(record[key] for record in records) for key in ("steps", "forwards"))
        figures = f"steps={steps} forwards={forwards} SRR={committed / forwards:.2f} TPS={tps:.1f}"
        print(f"backend={backend} {figures} policy={printable(name)}", file=sys.stderr)
        if cut := sum(record["finish_reason"] == "length" for record in records):
            text_options.warn_cut_off(completions[0].gen_length, cut, len(records))
        elif shut := sum(record["truncated"] for record in records):
            text_options.warn_cut_off(completions[0].gen_length, shut, len(records), "closed by the constraint")

    def _completions(self, policy: Any) -> list[Completion]:
        from ..text.completion import Completion, InfillCompletion

        kind = InfillCompletion if self.arguments.infill else Completion
        # Prompt i draws from seed + i, as row i of `decode` does.
        first = self.keywords.get("seed")
        return [
            kind(prompt, self.keywords | {"policy": policy, "seed": None if first is None else first + i}, self.stops)
            for i, prompt in enumerate(self.prompts)
        ]

    def _decode(self, name: str, completions: list[Completion]) -> None:
        from ..views import live

        recorder = TraceRecorder(name, self.pieces) if self.arguments.trace else None
        with live.watch_stderr(self.pieces, enabled=len(completions) == 1) as show:
            watchers = [watcher for watcher in (recorder, show) if watcher is not None]

            def on_step(completion: Completion) -> None:
                for watcher in watchers:
                    watcher(completion.request.last_step())

            self.engine.run(completions, on_step, progress=True)
        if recorder is not None:
            given = [token != self.pieces.mask_id for token in self.prompts[0].ids] if self.arguments.infill else None
            self.traces.append(recorder.finish(completions[0].result, given))

    def _record(self, index: int, policy: str, completion: Completion) -> dict[str, Any]:
        output = completion.output
        assert output is not None
        return {
            "version": JSON_VERSION,
            "index": index,
            "prompt": self.texts[index],
            "policy": policy,
            "text": output.text,
            "tokens": output.token_ids,
            "finish_reason": output.finish_reason,
            "truncated": output.truncated,
            "steps": int(completion.result.steps[0]),
            "forwards": output.forwards,
            "srr": completion.result.srr,
        }
