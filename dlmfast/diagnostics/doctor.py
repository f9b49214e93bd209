"""Runs each back end, and the graph path, that this machine has against the reference."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .. import backends
from ..backends import layer_reference, selfcheck
from ..backends.layer_check import check_layer_kernels
from ..backends.selfcheck import Mismatch
from ..engine.api import decode
from ..models.synthetic import dream_config, llada_config, random_model

CPU = torch.device("cpu")


class Finding(NamedTuple):
    check: str
    status: str  # "ok", "absent" or "FAILED"
    detail: str = ""


def examine() -> Iterator[Finding]:
    """Yields each finding as it is made. One failure does not stop the rest."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    places = [("torch", CPU), ("cpu", CPU), *(("torch", gpu) for gpu in gpus), *(("triton", d) for d in gpus or [CPU])]
    for name, device in places:
        try:
            checks = list(_checks(name, device))
        except backends.Unavailable as error:
            yield Finding(f"{name} on {device}", "absent", str(error))
            continue
        for label, check in checks:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("error", message="a step runs eagerly")
                    check()
                yield Finding(f"{name} on {device}: {label}", "ok")
            except Exception as error:  # whatever went wrong is the finding
                yield Finding(f"{name} on {device}: {label}", "FAILED", f"{type(error).__name__}: {error}")


def _checks(name: str, device: torch.device) -> Iterator[tuple[str, Callable[[], None]]]:
    backend = backends.resolve(name, device)
    if name == "cpu":
        from .. import _native
        from ..backends.cpu import CpuBackend

        for simd in _native.simd_targets():
            yield f"score and select, {simd}", functools.partial(selfcheck.check_decisions, CpuBackend(simd), device)
    elif (name, device) != ("torch", CPU):
        yield "score and select", functools.partial(selfcheck.check_decisions, backend, device)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        if (ops := backends.layer_ops(name, device, dtype)) is not layer_reference:
            yield f"layer kernels, {dtype}", functools.partial(check_layer_kernels, ops, device, dtype)
    # In the interpreter a decode takes seconds, so there the fixed-buffer one stands for both.
    if name != "triton" or device != CPU:
        yield "decoding, eager", functools.partial(_check_decoding, name, device, False)
    if name != "torch":
        label = "decoding, fixed buffers" if device == CPU else "decoding, CUDA graphs"
        yield label, functools.partial(_check_decoding, name, device, True)


def _check_decoding(name: str, device: torch.device, graphs: bool) -> None:
    """A padded batch must give what each prompt gives alone on the reference."""
    prompts = [[3, 1, 4, 1, 5], [9, 2, 6]]
    models = [llada_config(64, 2, 2, 96, 208), dream_config(64, 2, 4, 2, 96, 208)]
    settings = [("factor:factor=4", None), ("dico:low=0.2", "dual"), ("topk:k=3", "prefix")]
    for config, (policy, cache) in itertools.product(models, settings):
        options: dict[str, Any] = {"gen_length": 6, "block_length": 4, "policy": policy, "cache": cache}
        model = random_model(config)
        expected = [decode(model, prompt, backend="torch", **options).tokens[0].tolist() for prompt in prompts]
        actual = decode(model.to(device), prompts, backend=name, graphs=graphs, **options).tokens.tolist()
        if actual != expected:
            raise Mismatch(
                f"{config['model_type']}, {policy}, cache={cache}: {actual}, but the reference has {expected}"
            )
