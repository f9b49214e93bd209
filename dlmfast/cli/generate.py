"""`dlmfast generate`."""

from __future__ import annotations

import argparse
import sys

from .. import text
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", metavar="PROMPT")
    parser.add_argument("--infill", action="store_true", help="fill each [MASK] in the prompt, and add nothing")
    options.add_model_arguments(parser)
    options.add_decoding_arguments(parser).add_argument("--policy", default="dico", help="NAME[:KEY=VALUE,...]")


def run(arguments: argparse.Namespace) -> int:
    from ..decoding.api import decode, infill
    from ..models.traits import describe
    from ..policies.imported import read_policy

    settings = options.decoding_options(arguments)
    settings["policy"] = read_policy(arguments.policy)
    settings |= {n: getattr(arguments, n) for n in ("gen_length", "block_length") if getattr(arguments, n) is not None}
    model, tokenizer = options.load_model(arguments)
    if arguments.infill:
        result = infill(model, [text.encode_infill(tokenizer, arguments.prompt)], **settings)
        ids = result.tokens[0].tolist()
    else:
        result = decode(model, [text.encode(tokenizer, arguments.prompt)], **settings)
        ids = list(text.before_end(result.tokens[0].tolist(), describe(model, model.device).end_ids))
    print(text.printable(text.to_text(tokenizer, ids)))
    steps = int(result.steps.sum())
    print(f"backend={result.backend} steps={steps} srr={result.srr:.2f} tps={result.tps:.1f}", file=sys.stderr)
    return 0
