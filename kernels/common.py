"""What the decision's kernels share. This folder has no __init__.py on purpose: see docs/architecture.md.

Triton's interpreter, which CI runs, sets the style: values are widened to fp32 straight after a load, loops with a
run-time bound use `while`, and an argmax is a maximum followed by the lowest index that equals it.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from ..ops.buffers import SamplerInput

NEG_INF = tl.constexpr(float("-inf"))
LOWEST = tl.constexpr(-3.4028234663852886e38)  # the lowest finite fp32
NO_INDEX = tl.constexpr(2**31 - 1)
# exp(-80) is still a normal fp32, and 2^31 such terms vanish beside a sum that is at least 1.
FLOOR = tl.constexpr(-80.0)


@triton.jit
def below(values: tl.tensor, reference: tl.tensor) -> tl.tensor:
    """values - reference, held above FLOOR so that -inf times its weight is not NaN. A NaN passes through."""
    distance = values - tl.maximum(reference, LOWEST)
    return tl.where(distance < FLOOR, FLOOR, distance)


@triton.jit
def source_of(
    row: tl.tensor,
    position: tl.tensor,
    source_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    tokens_row_stride: tl.tensor,
    tokens_stride: tl.tensor,
    block: int,
    mask_id: int,
) -> tl.tensor:
    """Which of its row's logits a position reads; -1 if it is not masked. `row` and `position` are int64."""
    inside = position < block
    if source_ptr is not None:
        source = tl.load(source_ptr + row * block + position, mask=inside, other=-1)
    elif tokens_ptr is not None:
        held = tl.load(tokens_ptr + row * tokens_row_stride + position * tokens_stride, mask=inside, other=-1)
        source = tl.where(held == mask_id, position, -1)
    else:
        source = tl.where(inside, position, -1)
    return source


@triton.jit
def load_tile(row_ptr: tl.tensor, start: tl.tensor, end: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """TILE logits as they are stored, with -inf from `end` on."""
    ids = start + tl.arange(0, TILE)
    return tl.load(row_ptr + ids, mask=ids < end, other=NEG_INF)


@triton.jit
def allowed(
    stored: tl.tensor, banned_ptr: tl.tensor, start: tl.tensor, vocab: int, mask_id: int, TILE: tl.constexpr
) -> tl.tensor:
    """A tile in fp32, with -inf for the mask id and the banned ids."""
    ids, logits = start + tl.arange(0, TILE), stored.to(tl.float32)
    if banned_ptr is not None:
        logits = tl.where(tl.load(banned_ptr + ids, mask=ids < vocab, other=0) != 0, NEG_INF, logits)
    if (mask_id >= start) & (mask_id < start + TILE):
        logits = tl.where(ids == mask_id, NEG_INF, logits)
    return logits


INTERPRETED = not isinstance(below, triton.runtime.JITFunction)

# These vary from call to call and do not affect vectorisation, so they must not trigger recompilation.
UNSPECIALISED = ["block", "mask_id", "tokens_row_stride", "tokens_stride"]


def input_arguments(inputs: SamplerInput) -> dict[str, Any]:
    """The arguments through which every decision kernel finds its logits."""
    tokens_strides = (0, 0) if inputs.tokens is None else inputs.tokens.stride()
    return {
        "logits_ptr": inputs.logits,
        "source_ptr": inputs.source,
        "tokens_ptr": inputs.tokens,
        "banned_ptr": inputs.banned.table(inputs.logits),
        "row_stride": inputs.logits.stride(0),
        "position_stride": inputs.logits.stride(1),
        "tokens_row_stride": tokens_strides[0],
        "tokens_stride": tokens_strides[1],
        "block": inputs.shape[1],
        "vocab": inputs.logits.shape[2],
        "mask_id": inputs.mask_id,
    }


def tile_for(vocab: int) -> int:
    """4096 logits over 8 warps is two 128-bit loads a thread in bf16. Small vocabularies take less."""
    return min(4096, max(256, triton.next_power_of_2(vocab)))


def options_for(elements: int) -> dict[str, Any]:
    """Launch options for a program that works on this many elements at a time."""
    # Fused multiply-add is named, because Triton's default for it is changing.
    return {"num_warps": min(8, max(1, elements // 256)), "enable_fp_fusion": True}


_interpreter = threading.Lock()


@contextlib.contextmanager
def launching(device: torch.device) -> Iterator[None]:
    if INTERPRETED:
        # The interpreter keeps its state in globals, and numpy warns of the infinities that we use on purpose.
        with _interpreter, np.errstate(all="ignore"):
            yield
    else:
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            yield
