"""The limits of the server's engine, which keep a full batch within memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..engine.cache_modes import resolve_mode
from ..engine.engine import Engine
from ..engine.kv_pool import FREE_SHARE, slot_bytes
from ..engine.scheduler import PROMPT_ROWS
from ..models.info import ModelInfo
from ..options import DEFAULT_BLOCK_LENGTH, EngineConfig
from ..utils.memory import free_bytes

# The share of the free memory that the KV cache gets. On a CPU other programs need memory too.
CACHE_SHARE = {"cuda": 0.75, "cpu": 0.5}
# The default `max_batch_tokens` under full attention: about 1 GB of activations at LLaDA-8B's width.
FULL_ATTENTION_ROWS = 8192


def serving_config(model: Any, info: ModelInfo, config: Mapping[str, Any], max_length: int) -> dict[str, Any]:
    """The user's engine options, with the limits that they leave open. `max_length` bounds a prompt with its answer."""
    given, decoding = EngineConfig(**config), info.decoding
    # The engine refuses a cache for a model of no known family.
    cached = info.family is not None and resolve_mode(given.cache, decoding) != "none"
    kind = "cuda" if info.device.type == "cuda" else "cpu"
    rows = FULL_ATTENTION_ROWS
    if decoding.block_causal and cached:
        # A chunk of a prompt, beside a batch in which every request begins a block and so stores the one before.
        rows = PROMPT_ROWS[kind] + 2 * given.batch_size * decoding.block_length
    sizes = {"max_batch_tokens": given.max_batch_tokens or rows}
    if cached and given.kv_cache_tokens is None:
        free = free_bytes(info.device) / slot_bytes(model)
        # Twice a full batch of the longest requests leaves room for guidance's copies, or for known prefixes.
        useful = 2 * given.batch_size * (max_length + DEFAULT_BLOCK_LENGTH)
        affordable = max(CACHE_SHARE[kind] * free, min(FREE_SHARE * free, max_length), 1)
        sizes["kv_cache_tokens"] = int(min(useful, affordable, 2**30))
    return {**config, **sizes}


def describe_sizes(engine: Engine) -> str:
    rows = f"at most {engine.config.max_batch_tokens:,} token rows a pass"
    if (pool := engine.kv_pool) is None:
        return f"no KV cache; {rows}"
    return f"KV cache of {pool.limit:,} tokens ({pool.limit * pool.slot_bytes / 1e6:,.1f} MB); {rows}"
