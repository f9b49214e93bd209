"""The log-likelihood of a continuation under a masked diffusion model, as LLaDA bounds it (arXiv 2502.09992).

The bound is the mean, over every order of unmasking, of the chain rule's log-probability. A block-causal model has
one such term for each block, given the true blocks before it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..engine.engine import Engine
from ..engine.prefix_tree import Grid
from ..engine.prompts import check_ids, read_prompts
from ..engine.result import Result
from ..utils.checks import integer
from ..utils.limits import MAX_DRAWS, MAX_LENGTH
from ..utils.text import Detokenizer, encode_bare
from .completion import Completion
from .prompts import Prompt, PromptEncoder
from .reply import Reply
from .text_engine import TextEngine

# The options of a request that bear on a likelihood.
OPTIONS = ("block_length", "cfg_scale", "mask_id")
# Passes are queued this many batches at a time, since each holds a copy of its tokens.
BATCHES = 8


class Pair(NamedTuple):
    tokens: np.ndarray  # the context's and then the continuation's
    start: int  # of the continuation


class _Pass(Completion):
    """One forward pass over a pair's tokens up to `stop`, with some of them masked."""

    def __init__(self, pair: Pair, stop: int, masked: np.ndarray, options: Mapping[str, Any]) -> None:
        super().__init__(Prompt(pair.tokens[:stop].tolist()), options)
        self.first, self.masked = pair.start, masked

    def start(self, engine: Engine, detokenizer: Detokenizer) -> None:
        self.request = engine.add_scoring(self.prompt.ids, self.first, self.masked, self.turn, **self.options)

    def advance(self) -> bool:
        return False

    def finish(self, result: Result) -> None:
        at = self.masked - self.first
        self.logprobs = result.logprobs[0].numpy()[at]
        self.best, self.confidence = result.tokens[0].numpy()[at], result.confidence[0].numpy()[at]
        self.result = result
        self._publish(Reply(), [], "stop")


class Scorer:
    def __init__(self, engine: TextEngine, encoder: PromptEncoder, options: Mapping[str, Any]) -> None:
        """`options` are keywords of `Engine.add`. Besides `OPTIONS`, `banned_ids` bears on `is_greedy`."""
        self.engine, self.encoder, self.options = engine, encoder, options
        self.params = engine.resolve(options)

    def pair(self, context: Any, continuation: Any) -> Pair:
        """From texts or ids. A context gets at least one token, since Dream predicts a token from the one before."""
        if isinstance(context, str) and isinstance(continuation, str):
            context, continuation = self.encoder.pair(context, continuation)
        elif isinstance(context, str):
            context = self.encoder.context(context)
        elif isinstance(continuation, str):
            continuation = encode_bare(self.encoder.tokenizer, continuation)
        before, after = self._ids("a context", context), self._ids("a continuation", continuation)
        before = before if len(before) else np.array(self.opening())
        if (after == self.params.mask_id).any():
            raise ValueError("a continuation cannot hold the mask token")
        integer("the length of a context and its continuation", len(before) + len(after), most=MAX_LENGTH)
        self.engine.info.check_length(len(before) + len(after))
        return Pair(np.concatenate([before, after]), len(before))

    def opening(self) -> list[int]:
        """What stands for an empty context."""
        first = self.encoder.tokenizer.bos_token_id
        if first is None and not self.engine.info.end_ids:
            raise ValueError("a context is empty, and the model has no opening or end token to stand for it")
        return [self.engine.info.end_ids[0] if first is None else first]

    def estimate(self, pairs: Sequence[Pair], draws: int, streams: Iterable[np.random.Generator]) -> list[float]:
        """For each pair, the bound in nats, from up to `draws` passes for each block and from the pair's stream."""
        draws, totals = integer("mc_num", draws, 1, MAX_DRAWS), [0.0] * len(pairs)
        terms = (
            (index, weight, _Pass(pair, stop, start + mask.nonzero()[0], self.options))
            for index, (pair, stream) in enumerate(zip(pairs, streams, strict=True))
            for start, stop in self._blocks(pair)
            for mask, weight in zip(*_masks(stop - start, draws, stream), strict=True)
        )
        while queued := list(itertools.islice(terms, BATCHES * self.engine.engine.config.batch_size)):
            self.engine.run([each for _, _, each in queued])
            for index, weight, each in queued:
                totals[index] += float(weight * each.logprobs.sum(dtype=np.float64))
        return totals

    def is_greedy(self, pair: Pair) -> bool:
        """Whether committing the most confident token at each step gives the continuation. Most fail at step one."""
        for start, stop in self._blocks(pair):
            masked = np.arange(start, stop)
            while len(masked):
                self.engine.run([scored := _Pass(pair, stop, masked, self.options)])
                surest = int(scored.confidence.argmax())
                if scored.best[surest] != pair.tokens[masked[surest]]:
                    return False
                masked = np.delete(masked, surest)
        return True

    def _blocks(self, pair: Pair) -> Iterator[tuple[int, int]]:
        """The parts of the continuation that lie in one block. Under full attention it is one."""
        decoding, start, size = self.engine.info.decoding, pair.start, self.params.block_length
        assert size
        grid = Grid(size, decoding.grid_origin(start) % size)
        while start < len(pair.tokens):
            stop = min(grid.block_end(start), len(pair.tokens)) if decoding.block_causal else len(pair.tokens)
            yield start, stop
            start = stop

    def _ids(self, name: str, ids: Any) -> np.ndarray:
        rows = read_prompts(name, ids).rows()
        if len(rows) != 1:
            raise ValueError(f"{name} is a text or one row of ids, not {len(rows)} rows")
        check_ids(name, None, rows[0], self.engine.info.vocab)
        return rows[0]


def _masks(length: int, draws: int, stream: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Masks [n, length], and the weight of the log-probabilities under each."""
    if length <= math.log2(draws + 1):
        # All of them. In a random order, the k tokens still masked are any k, and each comes next with chance 1 / k.
        masks = (np.arange(1, 1 << length)[:, None] >> np.arange(length) & 1).astype(bool)
        return masks, np.array([1 / (k * math.comb(length, k)) for k in masks.sum(1).tolist()])
    # Each draw's k is uniform, and together they cover 1 to `length` evenly, which lowers the variance.
    counts = 1 + ((np.arange(draws) + stream.random()) * length / draws).astype(np.int64).clip(max=length - 1)
    masks, repeats = np.unique(stream.permuted(np.arange(length) < counts[:, None], axis=1), axis=0, return_counts=True)
    return masks, repeats * length / (draws * masks.sum(1))


def as_list(name: str, items: Any) -> list[Any]:
    """Texts or rows of ids, from one or from several."""
    items = items.tolist() if hasattr(items, "tolist") else items
    if not isinstance(items, str | list | tuple):
        raise ValueError(f"{name} must be a text, token ids, or a list of either, not {type(items).__name__}")
    return [items] if isinstance(items, str) or (items and isinstance(items[0], int | np.integer)) else list(items)
