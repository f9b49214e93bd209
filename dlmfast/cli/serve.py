"""`dlmfast serve`."""

from __future__ import annotations

import argparse
import gc
import importlib.util
import ipaddress
import os
import re
import socket
import sys
import warnings
from typing import TYPE_CHECKING

from ..options import ChatParams, EngineConfig
from ..sampling import policies
from ..utils.checks import integer, real
from ..utils.files import parse_json
from ..utils.limits import MAX_LENGTH, MAX_QUEUE, MAX_SERVED_LENGTH
from ..utils.text import printable
from . import options, text_options

if TYPE_CHECKING:
    from ..server.app import Server

KEY_VARIABLE = "DLMFAST_API_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1, this machine only)")
    add("--port", type=int, default=8000, help="0 picks a free one (default: 8000)")
    add(
        "--api-key",
        metavar="KEY",
        help=f"require this key, except for /health and /metrics (default: ${KEY_VARIABLE}, or none)",
    )
    add("--served-model-name", metavar="NAME", help="the model's name in requests (default: the value of --model)")
    add(
        "--max-model-len",
        type=int,
        metavar="N",
        help=f"most tokens in a prompt and its answer (default: the model's length, up to {MAX_SERVED_LENGTH})",
    )
    add(
        "--max-queue",
        type=int,
        default=MAX_QUEUE,
        metavar="N",
        help=f"most answers running or waiting; more get status 429 (default: {MAX_QUEUE})",
    )
    add(
        "--reasoning-tags",
        nargs=2,
        metavar=("OPEN", "CLOSE"),
        help="move what an answer opens with between these, such as '<think>' '</think>', into reasoning_content",
    )
    add(
        "--shutdown-timeout",
        type=float,
        default=3.0,
        metavar="SECONDS",
        help="how long requests may go on after SIGTERM or Ctrl-C (default: 3)",
    )
    add(
        "--log-level",
        type=str.lower,
        choices=("debug", "info", "warning", "error", "critical"),
        default="info",
        help="info (the default) gives a line for each request, and debug also for /health and /metrics",
    )
    add(
        "--allowed-origins",
        nargs="+",
        default=[],
        metavar="ORIGIN",
        help="web pages from these, such as https://example.com or '*', may call the server (default: none)",
    )
    options.add_model_arguments(parser)
    decoding = options.add_decoding_arguments(parser, skip=("seed",))
    decoding.description = "Where a request has a field of the same name, the flag sets its default."
    decoding.add_argument("--policy", metavar="POLICY", help=options.POLICY_HELP)
    options.add_flags(decoding, ChatParams, skip=text_options.PER_REQUEST)


def run(arguments: argparse.Namespace) -> int:
    for library in ("fastapi", "uvicorn", "prometheus_client"):
        if importlib.util.find_spec(library) is None:
            raise ValueError(f"serve needs {library}, from the 'serve' extra: pip install '.[serve]' in a checkout")
    api_key = _api_key(arguments)
    from ..server.request_log import log_to_stderr
    from ..server.sizing import describe_sizes

    # The port is taken before the model loads, so that a clash shows at once.
    with bind(arguments.host, arguments.port) as listener:
        server = build_server(arguments, api_key)
        host, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(host).is_loopback:
            warnings.warn(f"anyone who can reach {host} can use the model; set --api-key", stacklevel=1)
        listener.listen()
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        # One line, because scripts wait for the first and read the address from it.
        name, engine = printable(server.service.name), server.service.worker.engine
        sizes = describe_sizes(engine.engine)
        print(f"serving {name} at {url}/v1 (Ctrl-C stops it); {sizes}", file=sys.stderr, flush=True)
        text_options.say_if_uncached(arguments, engine)
        log_to_stderr(arguments.log_level)
        # Otherwise each full collection walks all of torch and transformers, and stops every stream meanwhile.
        gc.freeze()
        server.run([listener])
    return 0


def bind(host: str, port: int) -> socket.socket:
    port = integer("--port", port, most=65535)
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        # asyncio turns Nagle's delay off only for a socket that names TCP as its protocol.
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host!r}, port {port}: {error.strerror}") from None
    return listener


def build_server(arguments: argparse.Namespace, api_key: str | None) -> Server:
    defaults, config = text_options.request_options(arguments), options.given(arguments, EngineConfig)
    defaults["policy"] = arguments.policy and policies.resolve(arguments.policy)
    chat, origins = ChatParams(**options.given(arguments, ChatParams)), _origins(arguments.allowed_origins)
    grace = real("--shutdown-timeout", arguments.shutdown_timeout)
    max_queue = integer("--max-queue", arguments.max_queue, least=1)
    if arguments.max_model_len is not None:
        integer("--max-model-len", arguments.max_model_len, least=2, most=MAX_LENGTH)

    from ..models.info import describe
    from ..server.app import Server
    from ..server.service import Service
    from ..server.sizing import serving_config
    from ..server.worker import Worker
    from ..text.text_engine import TextEngine

    model, tokenizer = options.load_model(arguments)
    info = describe(model, model.device)
    length = arguments.max_model_len or min(info.max_length or MAX_SERVED_LENGTH, MAX_SERVED_LENGTH)
    engine = TextEngine(model, tokenizer, **serving_config(model, info, config, length))
    engine.resolve(defaults)  # a flag that every request would fail on is refused now
    engine.engine.reserve_kv_cache()
    name = arguments.served_model_name or arguments.model
    return Server(Service(Worker(engine, max_queue), name, defaults, chat, length), api_key, origins, grace)


def _origins(given: list[str]) -> list[str]:
    """vLLM takes them as one JSON list, and so that form works too."""
    origins = parse_json(given[0], "--allowed-origins") if len(given) == 1 and given[0].startswith("[") else given
    for origin in origins:
        # A browser sends an origin in this form, so any other would never match.
        if not isinstance(origin, str) or not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s,*]+/?", origin.lower()):
            raise ValueError(f"--allowed-origins takes '*', or origins such as https://example.com, not {origin!r}")
    return [origin.lower().removesuffix("/") for origin in origins]


def _api_key(arguments: argparse.Namespace) -> str | None:
    key = os.environ.get(KEY_VARIABLE) if arguments.api_key is None else arguments.api_key
    # An unset shell variable gives an empty key, which must not open the server to all.
    if key is not None and not key.strip():
        raise ValueError(f"the API key is empty; give one, or leave out --api-key and unset {KEY_VARIABLE}")
    return key and key.strip()
