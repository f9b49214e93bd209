"""`decode` and `infill`: a batch of requests through one engine, and back as rectangular tensors."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from ..models.info import ModelInfo, describe
from ..options import DecodeParams, EngineConfig, options_of, split
from ..sampling.policies.base import Policy
from ..sampling.sampler import Sampler
from .engine import Engine
from .prompts import Prompts, read_prompts, read_seeds
from .request import Request
from .result import Result, Step

Function = TypeVar("Function", bound=Callable[..., Result])


def _lists_options(*left_out: str) -> Callable[[Function], Function]:
    """Spells out `**options` in a function's signature, for `help` and for programs that inspect it."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        named = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        defaults = {name: option.default for name, option in options_of(DecodeParams, EngineConfig).items()}
        for name, default in (defaults | {"batch_size": None}).items():
            if name not in signature.parameters and name not in left_out:
                named.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default))
        function.__signature__ = signature.replace(parameters=named)  # type: ignore[attr-defined]
        return function

    return decorate


@_lists_options()
def decode(
    model: Any,
    prompt: Any,
    gen_length: int = DecodeParams.gen_length,
    block_length: int | None = None,
    policy: str | Policy | None = None,
    cache: str | None = None,
    attention_mask: Any = None,
    mask_id: int | None = None,
    eos_id: int | Sequence[int] | None = None,
    stop_at_eos: bool = True,
    temperature: float = 0.0,
    top_p: float | None = None,
    top_k: int | None = None,
    cfg_scale: float = 0.0,
    seed: int | Sequence[int] | None = None,
    backend: str = "auto",
    on_step: Callable[[Step], object] | None = None,
    **options: Any,
) -> Result:
    """Generates `gen_length` tokens after each prompt: ids as [P], [batch, P], or lists of unequal length.

    It takes every option of `DecodeParams` and `EngineConfig`; docs/python.md describes them. Each row gives the
    tokens that it gives alone. `cache="prefix"` and `cache="dual"` are approximations, and change them.
    """
    # The signature spells out only the options that may be passed by position.
    options |= {name: value for name, value in locals().items() if name in options_of(DecodeParams, EngineConfig)}
    return _decode(model, read_prompts("prompt", prompt, attention_mask), False, on_step, options)


@_lists_options("gen_length", "constraint", "suffix_window")
def infill(
    model: Any,
    tokens: Any,
    *,
    attention_mask: Any = None,
    on_step: Callable[[Step], object] | None = None,
    **options: Any,
) -> Result:
    """Fills the masks inside `tokens`. The result has their shape; unequal lists are padded on the right.

    It takes `decode`'s options but `gen_length`, `constraint` and `suffix_window`. The span from a row's first mask to
    its last is one block, unless `block_length` is given or the model is block-causal. Infilling never stops early.
    """
    return _decode(model, read_prompts("tokens", tokens, attention_mask), True, on_step, options)


def submit(
    model: Any,
    info: ModelInfo,
    rows: list[np.ndarray],
    options: dict[str, Any],
    infill: bool = False,
    sampler: Callable[..., Sampler] = Sampler,
) -> tuple[Engine, list[Request]]:
    """An engine that holds one request for each row. `seed` and `constraint` may be lists, with one for each row."""
    shared, config = split(options, DecodeParams, EngineConfig)
    seeds, constraints = read_seeds(shared.pop("seed", None), len(rows)), shared.pop("constraint", None)
    if not isinstance(constraints, list | tuple):
        constraints = [constraints] * len(rows)
    if len(constraints) != len(rows):
        raise ValueError(f"constraint must be one, or one for each of the {len(rows)} rows, not {len(constraints)}")
    checked = DecodeParams(**shared)  # once, since a list of banned ids may be long
    shared = {name: getattr(checked, name) for name in shared} | {"sampler": sampler}
    if config.get("batch_size") is None:
        config["batch_size"] = len(rows)
    engine = Engine(model, **config, info=info)
    add = engine.add_infill if infill else engine.add
    # Longest first, so that rows of like length share a batch, and a lack of memory shows at once.
    return engine, [
        add(row, priority=-len(row), **shared | {"seed": seed, "constraint": constraint})
        for row, seed, constraint in zip(rows, seeds, constraints, strict=True)
    ]


def run(engine: Engine, requests: list[Request], after_pass: Callable[[], object] | None = None) -> list[Result]:
    """Steps until all requests have finished, and returns their results. The first failure is raised."""
    results = {}
    try:
        while engine.busy:
            for request, result in engine.step():
                if result.error is not None:
                    raise result.error
                results[request] = result
            if after_pass is not None and engine.stepped:
                after_pass()
    finally:
        # After an error the traceback holds the engine, which must then not hold the KV cache.
        engine.abort_all()
        engine.reset_prefix_cache()
    return [results[request] for request in requests]


def _decode(model: Any, prompts: Prompts, infill: bool, on_step: Any, options: dict[str, Any]) -> Result:
    started = time.perf_counter()
    if on_step is not None and not callable(on_step):
        raise ValueError(f"on_step must be callable, not {on_step!r}")
    engine, requests = submit(model, describe(model, prompts.device), prompts.rows(), options, infill)
    layout = _Layout(prompts, engine.info.pad_id or 0) if infill else _Layout(None, 0)
    results = run(engine, requests, None if on_step is None else lambda: on_step(layout.step(engine.stepped)))

    def by_position(field: str, outside: float | None) -> torch.Tensor:
        grid = layout.stack(range(len(results)), [getattr(result, field) for result in results], outside)
        return (grid[0] if infill and prompts.single else grid).to(prompts.device)

    return Result(
        by_position("tokens", None),
        by_position("order", -1),
        by_position("confidence", 0),
        torch.cat([result.steps for result in results]).to(prompts.device),
        torch.cat([result.forwards for result in results]).to(prompts.device),
        time.perf_counter() - started,
        engine.backend.name,
        by_position("logprobs", 0),
        tuple(request.finish_reason for request in requests),
    )


class _Layout:
    """Stacks rows as the caller expects them: answers as they are, infilled rows inside the `padding` they came in."""

    def __init__(self, padding: Prompts | None, pad_id: int) -> None:
        self.padding, self.pad_id = padding, pad_id

    def stack(self, indices: Sequence[int], rows: list[torch.Tensor], outside: float | None) -> torch.Tensor:
        """`outside` is the value at the padding. None keeps the caller's tokens there."""
        if self.padding is None:
            return torch.cat(rows)
        shape = len(rows), max(map(len, self.padding.given))
        grid = rows[0].new_full(shape, self.pad_id if outside is None else outside)
        for line, index, row in zip(grid, indices, rows, strict=True):
            if outside is None:
                line[: len(self.padding.given[index])] = torch.from_numpy(self.padding.given[index])
            line[self.padding.real[index]] = row[0]
        return grid

    def step(self, requests: list[Request]) -> Step:
        indices, steps = [request.id for request in requests], [request.last_step() for request in requests]
        shifts = [0 if self.padding is None else self.padding.real[index].start for index in indices]
        return Step(
            indices,
            self.stack(indices, [step.tokens for step in steps], None),
            self.stack(indices, [step.committed for step in steps], False),
            self.stack(indices, [step.confidence for step in steps], 0),
            [step.done[0] for step in steps],
            [step.phases[0] for step in steps],
            [[(a + shift, b + shift) for a, b in step.zones[0]] for step, shift in zip(steps, shifts, strict=True)],
        )
