"""What `generate`, `chat` and `serve` share beyond the option list."""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING, Any

from ..options import ChatParams, DecodeParams, EngineConfig
from . import options

if TYPE_CHECKING:
    from ..text.text_engine import TextEngine

# Options of a conversation that have no flag.
PER_REQUEST = ("parallel_tool_calls", "continue_final_message")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end the answer before this; may be repeated")
    options.add_flags(parser, ChatParams, skip=PER_REQUEST)


def check_readable(arguments: argparse.Namespace) -> None:
    """Refuses the flags that would give the bundled model a prompt of a form that it was not trained on."""
    forms = {
        "a system message": arguments.system,
        "a prompt under --infill": getattr(arguments, "infill", False),
        "a prompt under --no-chat": not getattr(arguments, "chat", True),
    }
    for form, asked in forms.items():
        if asked and options.is_bundled(arguments):
            raise ValueError(f"the bundled model cannot read {form}; name another model with --model")


def load_engine(arguments: argparse.Namespace) -> TextEngine:
    config = options.given(arguments, EngineConfig)
    options.given(arguments, ChatParams)  # reports a mistake before the weights are read

    from ..text.text_engine import TextEngine

    return TextEngine(*options.load_model(arguments), **config)


def template_variables(arguments: argparse.Namespace, engine: TextEngine) -> dict[str, Any]:
    return engine.info.template_variables(options.given(arguments, ChatParams).get("chat_template_kwargs"))


def request_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `Engine.add` that the flags set, except the policy."""
    keywords = {name: value for name, value in options.given(arguments, DecodeParams).items() if name != "policy"}
    # `given` omits a flag at its default, but an explicit length must win over the one that suits the bundled model.
    return keywords if arguments.gen_length is None else {"gen_length": arguments.gen_length} | keywords


def say_if_uncached(arguments: argparse.Namespace, engine: TextEngine) -> None:
    """The bundled model's answers are one short block, and a masked LM cannot have a cache, so they get no advice."""
    info, uncached = engine.info, engine.engine.kv_pool is None
    if uncached and info.family and not info.decoding.block_causal and not options.is_bundled(arguments):
        print(
            "dlmfast: note: with no cache, every pass computes the whole prompt and answer; the approximation "
            '--cache dual --block-length 32 --suffix-window 96 is much faster (see "Going fast" in the manual)',
            file=sys.stderr,
            flush=True,
        )


def warn_cut_off(gen_length: int, cut: int = 1, answers: int = 1, how: str = "cut off") -> None:
    which = "the answer was" if answers == 1 else f"{cut} of {answers} answers were"
    print(f"dlmfast: warning: {which} {how} at {gen_length} tokens; raise --gen-length", file=sys.stderr)
