"""`dlmfast chat`."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import sys
from collections.abc import Iterator

from .. import bundled
from ..sampling import policies
from ..text.prompts import PromptEncoder, read_stops
from ..utils.files import decode_lines
from ..utils.text import printable, stand_in_template
from ..views.pieces import Pieces
from . import options, text_options

HELP = "Type a message. /clear starts a new conversation, Ctrl-C drops an answer, and /exit or Ctrl-D leaves."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text_options.add_arguments(parser)
    options.add_model_arguments(parser)
    options.add_decoding_arguments(parser).add_argument("--policy", metavar="POLICY", help=options.POLICY_HELP)


def run(arguments: argparse.Namespace) -> int:
    text_options.check_readable(arguments)
    conversation = _Conversation(arguments)
    interactive = sys.stdin.isatty()
    if interactive:
        example = f"\nThe bundled model reads a 4x4 Sudoku, such as {bundled.EXAMPLE}. --model names another."
        print(HELP + (example if options.is_bundled(arguments) else ""), file=sys.stderr)
    for line in _typed_lines() if interactive else decode_lines(sys.stdin.buffer, "stdin"):
        message = line.strip()
        if message in ("/exit", "/quit"):
            break
        if message == "/clear":
            conversation.clear()
        elif message:
            try:
                conversation.answer(message)
            except (ValueError, KeyboardInterrupt) as error:
                # A person can try again, and should not have to load the model again. A script must see the failure.
                if not interactive:
                    raise
                print(f"not answered: {printable(str(error)) or 'interrupted'}", file=sys.stderr)
    return 0


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # gives `input` line editing and history, except on Windows
    with contextlib.suppress(EOFError):
        while True:
            try:
                line = input(">>> " if sys.stdout.isatty() else "")
            except KeyboardInterrupt:
                # A Ctrl-C that just missed its answer must not cost the conversation and the loaded model.
                print("\n/exit or Ctrl-D leaves.", file=sys.stderr)
            else:
                yield line
    print(file=sys.stderr)


class _Conversation:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.keywords, self.stops = text_options.request_options(arguments), read_stops(arguments.stop)
        self.keywords["policy"] = arguments.policy and policies.resolve(arguments.policy)
        self.opening = [{"role": "system", "content": arguments.system}] if arguments.system else []
        self.messages = self.opening
        self.engine = text_options.load_engine(arguments)
        tokenizer = self.engine.tokenizer
        stand_in_template(tokenizer)  # refuses a model that cannot chat, before the first message is typed
        self.encoder = PromptEncoder(tokenizer, variables=text_options.template_variables(arguments, self.engine))
        self.pieces = Pieces(tokenizer, self.engine.resolve(self.keywords))
        text_options.say_if_uncached(arguments, self.engine)

    def clear(self) -> None:
        self.messages = self.opening

    def answer(self, message: str) -> None:
        """A turn that fails or is interrupted leaves the conversation as it was."""
        from ..text.completion import Completion
        from ..views import live

        messages = [*self.messages, {"role": "user", "content": message}]
        completion = Completion(self.encoder.chat(messages), self.keywords, self.stops)
        with live.watch_stderr(self.pieces, transient=True) as show:
            (output,) = self.engine.run([completion], show and (lambda each: show(each.request.last_step())))
        print(printable(output.text), end="\n\n", flush=True)
        if output.finish_reason == "length":
            text_options.warn_cut_off(completion.gen_length)
        self.messages = [*messages, {"role": "assistant", "content": output.text}]
