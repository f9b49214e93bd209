"""Next-token probabilities in the trie's order: asks the model in batches, checks its answer, and keeps it a while."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ..utils.lru import LruCache

_CACHE_BYTES = 1 << 26
# Probabilities that one call of the model may return, which bounds the memory of a wide search.
_BATCH_VALUES = 1 << 24
_LONGEST_TAIL = 256


class Context:
    """A sequence of token ids. Unlike a tuple's, its hash and its extension do not take longer as it grows."""

    __slots__ = ("_hash", "_head", "_tail")

    def __init__(self, head: tuple[int, ...] = (), tail: tuple[int, ...] = (), hashed: int = 0) -> None:
        # The head is shared with the contexts that this one came from, until the tail is full.
        self._head, self._tail = (head + tail, ()) if len(tail) == _LONGEST_TAIL else (head, tail)
        self._hash = hashed

    def then(self, token: int | None) -> Context:
        return self if token is None else Context(self._head, (*self._tail, token), hash((self._hash, token)))

    def ids(self) -> list[int]:
        return [*self._head, *self._tail]

    def __len__(self) -> int:
        return len(self._head) + len(self._tail)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Context) and (self._tail, self._head) == (other._tail, other._head)


class NextToken:
    """`function` maps a list of id lists to [n, V] log-probabilities or logits. Only the tokens `ids` can be drawn."""

    def __init__(self, function: Callable[[list[list[int]]], Any], ids: np.ndarray) -> None:
        self.function, self.ids, self.width = function, ids, int(ids.max()) + 1
        self._cache: LruCache[Context, np.ndarray] = LruCache(_CACHE_BYTES)

    def __call__(self, contexts: list[Context]) -> Iterator[np.ndarray]:
        """For each context, float64 values in proportion to the probabilities of `ids`."""
        size = max(1, _BATCH_VALUES // self.width)
        for start in range(0, len(contexts), size):
            batch = contexts[start : start + size]
            rows: dict[Context, Any] = {context: self._cache.get(context) for context in batch}
            if new := [context for context, row in rows.items() if row is None]:
                for context, scores in zip(new, self._scores(new), strict=True):
                    rows[context] = row = self._probabilities(scores, context)
                    self._cache.add(context, row, row.nbytes + 8 * len(context) + 400)
            yield from (rows[context] for context in batch)

    def _scores(self, contexts: list[Context]) -> np.ndarray:
        scores = self.function([context.ids() for context in contexts])
        if isinstance(scores, torch.Tensor):
            scores = scores.detach().to("cpu", torch.promote_types(scores.dtype, torch.float32))
        array = np.asarray(scores)
        if array.dtype.kind not in "fi" or array.ndim != 2 or len(array) != len(contexts):
            raise ValueError(
                f"the model must return log-probabilities of shape [{len(contexts)}, V] for {len(contexts)} contexts; "
                f"it returned a {type(scores).__name__} of shape {list(array.shape)}"
            )
        if array.shape[1] < self.width:
            raise ValueError(
                f"the model scores {array.shape[1]} tokens, but the vocabulary and eos_id go up to id {self.width - 1}"
            )
        if array[0, 0] >= 0 and array.min() >= 0 and np.allclose(array.sum(1), 1, atol=1e-3):
            raise ValueError("the model returned probabilities, and must return their logarithms")
        return array

    def _probabilities(self, scores: np.ndarray, context: Context) -> np.ndarray:
        row = scores.take(self.ids, mode="wrap")  # the fastest mode; `_scores` has checked the range
        largest = row.max()
        if not np.isfinite(largest):
            fault = "are -inf for every token that has bytes or ends the text" if largest < 0 else "hold NaN or +inf"
            raise ValueError(f"the model's log-probabilities after {len(context)} tokens {fault}")
        row = np.subtract(row, largest, dtype=np.float64)
        return np.exp(row, out=row)
