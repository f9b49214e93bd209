"""`decode` and `infill`."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from .. import policies
from ..policies.base import Policy
from ..scoring.buffers import Banned
from ..utils.checks import token_id
from .decoder import Decoder
from .layout import Layout
from .prompts import read_prompts
from .result import Result, Step
from .row import Row
from .sampling import Sampling


def decode(
    model: Any,
    prompt: Any,
    gen_length: int = 256,
    block_length: int = 128,
    policy: str | Policy = "dico",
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
    *,
    banned_ids: Sequence[int] = (),
    batch_size: int | None = None,
    graphs: bool | None = None,
) -> Result:
    """Generates `gen_length` tokens after each prompt: ids as [P], [batch, P], or lists of unequal length.

    Each row gives the tokens that it gives alone. `cache` ("prefix" or "dual") is an approximation, and changes
    them. docs/python.md describes every argument.
    """
    started = time.perf_counter()
    prompts = read_prompts("prompt", prompt, attention_mask)
    decoder = Decoder(
        model,
        prompts,
        mask_id=mask_id,
        backend=backend,
        cache=cache,
        cfg_scale=cfg_scale,
        seed=seed,
        batch_size=batch_size,
        graphs=graphs,
    )
    ends = end_ids(decoder, eos_id)
    rows = decoder.answer_rows(gen_length, block_length, ends if stop_at_eos else ())
    sampling = Sampling(temperature, top_p, top_k, _banned(decoder, banned_ids))
    return _run(decoder, rows, Layout(decoder, whole=False), policy, sampling, on_step, started)


def infill(
    model: Any,
    tokens: Any,
    *,
    block_length: int | None = None,
    policy: str | Policy = "dico",
    cache: str | None = None,
    attention_mask: Any = None,
    mask_id: int | None = None,
    temperature: float = 0.0,
    top_p: float | None = None,
    top_k: int | None = None,
    cfg_scale: float = 0.0,
    seed: int | Sequence[int] | None = None,
    backend: str = "auto",
    on_step: Callable[[Step], object] | None = None,
    banned_ids: Sequence[int] = (),
    batch_size: int | None = None,
    graphs: bool | None = None,
    eos_id: int | Sequence[int] | None = None,
    stop_at_eos: bool = False,
) -> Result:
    """Fills the masks inside `tokens`. The result has their shape; unequal lists are padded on the right.

    The span from a row's first mask to its last is one block, unless `block_length` is given. Infilling never stops
    early: `eos_id` and `stop_at_eos` are accepted only so that one set of options can serve `decode` too.
    """
    started = time.perf_counter()
    prompts = read_prompts("tokens", tokens, attention_mask)
    decoder = Decoder(
        model,
        prompts,
        mask_id=mask_id,
        backend=backend,
        cache=cache,
        cfg_scale=cfg_scale,
        seed=seed,
        batch_size=batch_size,
        graphs=graphs,
    )
    rows = decoder.infill_rows(prompts.rows(), block_length)
    sampling = Sampling(temperature, top_p, top_k, _banned(decoder, banned_ids))
    return _run(decoder, rows, Layout(decoder, whole=True), policy, sampling, on_step, started)


def _run(
    decoder: Decoder,
    rows: list[Row],
    layout: Layout,
    policy: str | Policy,
    sampling: Sampling,
    on_step: Callable[[Step], object] | None,
    started: float,
) -> Result:
    if on_step is not None and not callable(on_step):
        raise ValueError(f"on_step must be callable, not {on_step!r}")
    report = None if on_step is None else lambda group: on_step(layout.step(group))
    decoder.run(rows, policies.resolve(policy), sampling, on_step=report)
    return layout.result(rows, started)


def end_ids(decoder: Decoder, eos_id: Any) -> list[int]:
    info = decoder.info
    if eos_id is None:
        return list(info.end_ids)
    ids = _ids("eos_id", eos_id, info.vocab)
    if decoder.mask_id in ids:
        raise ValueError(f"eos_id {decoder.mask_id} is the mask token, which is never committed")
    return ids


def _banned(decoder: Decoder, ids: Any) -> Banned:
    return Banned(tuple(sorted(set(_ids("banned_ids", () if ids is None else ids, decoder.info.vocab)))))


def _ids(name: str, value: Any, vocab: int | None) -> list[int]:
    value = value.tolist() if isinstance(value, torch.Tensor | np.ndarray) else value
    several = isinstance(value, Iterable) and not isinstance(value, str)
    return [token_id(name, each, vocab) for each in (value if several else [value])]
