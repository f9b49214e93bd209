"""The flags that several commands share, and what they stand for."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from .. import bundled

BACKENDS = ("auto", "torch", "cpu", "triton")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("--model", help="a folder or a name on the hub (default: the small bundled model)")
    group.add_argument("--revision", help="a branch, tag or commit on the hub")
    group.add_argument("--device", default="auto", help="auto (the GPU if there is one), cpu, cuda, cuda:1, ...")
    group.add_argument("--dtype", default="auto", help="auto (as stored), float32, bfloat16 or float16")


def add_decoding_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """All but --policy, whose form differs between commands; it belongs in the group returned."""
    group = parser.add_argument_group("decoding")
    group.add_argument("--gen-length", type=int, metavar="N", help="answer positions (default: 256)")
    group.add_argument("--block-length", type=int, metavar="N", help="positions in a block (default: 128)")
    group.add_argument("--cache", choices=["none", "prefix", "dual"], default="none", help="an approximate KV cache")
    group.add_argument("--temperature", type=float, default=0.0, metavar="T", help="0, the default, is greedy")
    group.add_argument("--top-p", type=float, metavar="P", help="sample from the likeliest tokens that hold P")
    group.add_argument("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    group.add_argument("--cfg-scale", type=float, default=0.0, metavar="W", help="classifier-free guidance")
    group.add_argument("--seed", type=int, metavar="N", help="makes sampling repeatable")
    group.add_argument("--batch-size", type=int, default=8, metavar="N", help="rows decoded at a time (default: 8)")
    group.add_argument("--backend", choices=BACKENDS, default="auto", help="where each step's decision runs")
    group.add_argument("--no-graphs", dest="graphs", action="store_const", const=False, help="no CUDA graphs")
    return group


def decoding_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Keywords for `decode`, but for the two lengths, whose defaults depend on the model."""
    names = ("temperature", "top_p", "top_k", "cfg_scale", "seed", "batch_size", "backend", "graphs")
    cache = None if arguments.cache == "none" else arguments.cache
    return {"cache": cache, **{name: getattr(arguments, name) for name in names}}


def quiet_transformers() -> None:
    """Keeps stderr for our own lines. A terminal still gets the hub's download bars."""
    import huggingface_hub.utils
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if sys.stderr.isatty():
        huggingface_hub.utils.enable_progress_bars()


def load_model(arguments: argparse.Namespace) -> tuple[Any, Any]:
    from ..loading.api import load

    quiet_transformers()
    source = bundled.FOLDER if arguments.model is None else arguments.model
    return load(source, arguments.device, arguments.dtype, revision=arguments.revision)
