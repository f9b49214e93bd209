"""`TransducedLM`, the public class."""

from __future__ import annotations

import functools
import math
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..automata.vocabulary import Vocabulary, read_vocabulary
from ..models.info import ModelInfo, describe, unwrap
from ..utils.checks import integer, token_id
from ..utils.files import StrPath
from ..utils.limits import MAX_LENGTH, MAX_TEXT_LENGTH
from ..utils.lru import LruCache
from .diffusion import DiffusionModel
from .fst import END, SYMBOLS, identity, read_transducer
from .hypotheses import Hypotheses
from .next_token import NextToken
from .search import Expansion, Search
from .subsets import Determinizer
from .trie import Trie

# Memory for the hypotheses of earlier prefixes, and for their far more numerous expansions.
_PREFIX_CACHE_BYTES, _EXPANSION_CACHE_BYTES = 1 << 27, 1 << 24
# A prefix's key in the caches is a copy of it. So that a long text takes linear time, the prefixes on the way to a
# query are cached ever more sparsely: one for each so many bytes of their length.
_DENSE_LENGTH = 4096
# All of a query's last so many prefixes are cached, and looked for.
_LOOK_BACK = 256


class Prefix(NamedTuple):
    """What is known once the output begins with so many bytes of a text."""

    length: int
    logp: float
    hypotheses: Hypotheses
    pruned: bool  # whether the beam or a limit has dropped a hypothesis on the way here


class TransducedLM:
    """The distribution of a model's text as bytes, or of what a finite-state transducer makes of that text.

    `model` is from `load`, a transformers causal LM, or a function from a list of id lists to [n, V] next-token
    log-probabilities. `vocabulary` is a tokenizer, or a list of each token's bytes. `transducer` is the path of an
    OpenFst text file. `beam=None` is exact. `eos_id` is the id, or the ids, that end a text. `block_length` is the
    number of masks that a diffusion model sees after the context.

    Queries may come in any order, from one thread at a time. Make a new object when the model's weights change.
    """

    def __init__(
        self,
        model: Any,
        vocabulary: Any,
        transducer: StrPath | None = None,
        beam: int | None = 16,
        eos_id: int | Sequence[int] | None = None,
        *,
        block_length: int | None = None,
    ) -> None:
        beam = None if beam is None else integer("beam", beam, 1)
        if not isinstance(transducer, str | os.PathLike | None):
            raise ValueError(f"transducer must be the path of an OpenFst text file, not a {type(transducer).__name__}")
        if not callable(model):
            raise ValueError(f"model must be a loaded model or a function, not a {type(model).__name__}")
        fst = identity() if transducer is None else read_transducer(transducer)
        info, read = describe(model, torch.device("cpu")), read_vocabulary(vocabulary)
        end_ids, tokens = _end_ids(eos_id, read, info), read.tokens
        if transducer is not None:
            # Label 0 is the empty label, so no transducer can read a NUL byte.
            tokens = tuple(None if token and 0 in token else token for token in tokens)
        trie = Trie(tokens, end_ids)
        token_id("the tokenizer's id", int(trie.ids.max()), info.vocab)
        function = _next_token_function(model, info, vocabulary, end_ids[0], block_length)
        self._search = Search(NextToken(function, trie.ids), trie, Determinizer(fst, trie.labels), beam)
        self._any_input = functools.cache(lambda: Determinizer(fst, range(SYMBOLS)))
        self._prefixes: LruCache[bytes, Prefix] = LruCache(_PREFIX_CACHE_BYTES)
        self._expansions: LruCache[bytes, Expansion] = LruCache(_EXPANSION_CACHE_BYTES)
        self._longest = 0  # no cached prefix is longer

    def logp_next(self, prefix: bytes) -> np.ndarray:
        """[257] log-probabilities: of each byte that may follow `prefix`, and then of the output ending there.

        ValueError if the prefix is impossible, or if the beam has lost it.
        """
        text = _checked(prefix)
        reached = self._reach(text)
        if reached.length == len(text) and (logp_next := self._expand(reached, text).logp_next).max() > -math.inf:
            return logp_next.copy()
        self._raise_if_lost(reached, text)
        raise ValueError(f"the prefix {_shown(text[: reached.length + 1])} is impossible: no output begins with it")

    def logp(self, prefix: bytes) -> float:
        """The log-probability that the output begins with `prefix`: -inf if that is impossible.

        ValueError if the beam has lost the prefix.
        """
        text = _checked(prefix)
        reached = self._reach(text)
        if reached.length == len(text):
            return reached.logp
        self._raise_if_lost(reached, text)
        return -math.inf

    def transduce(self, text: bytes) -> bytes:
        """The transducer's output for the whole input `text`. ValueError if it rejects that input."""
        text, transducer = _checked(text, "text"), self._search.transducer
        # The search's transducer has only the arcs that the vocabulary can reach.
        return (transducer if self._search.trie.labels.issuperset(text) else self._any_input()).transduce(text)

    def surprisal(self, text: str) -> list[tuple[str, float]]:
        """Each word of the transducer's output for `text`, and its surprisal in bits, given the output before it.

        Spaces separate words. A word counts with the space that closes it, and the last with a space or the end of the
        output. ValueError if the transducer rejects the text, or if its output is impossible.
        """
        if not isinstance(text, str):
            raise ValueError(f"the text must be a str, not {type(text).__name__}")
        output, words, before = self.transduce(text.encode()), [], 0.0
        for word in re.finditer(rb"[^ ]+", output):
            closings = [ord(" ")] if word.end() < len(output) else [ord(" "), END]
            head = output[: word.end()]
            logp = float(np.logaddexp.reduce(self.logp_next(head)[closings])) + self.logp(head)
            words.append((word[0].decode(errors="backslashreplace"), (before - logp) / math.log(2)))
            before = logp
        return words

    def _reach(self, text: bytes) -> Prefix:
        """The longest beginning of `text` that has any hypotheses."""
        lengths = range(min(len(text), self._longest), 0, -1)
        cached = (self._prefixes.get(text[:each]) for each in lengths if _is_kept(each, len(text) - _LOOK_BACK))
        prefix = next(filter(None, cached), None) or Prefix(0, 0.0, self._search.start(), False)
        key: bytes | None = text[: prefix.length]
        for byte in text[prefix.length :]:
            expansion = self._expand(prefix, key)
            if expansion.logp_next[byte] == -math.inf:
                return prefix._replace(pruned=prefix.pruned or expansion.cut)
            hypotheses, pruned = self._search.advance(expansion.hypotheses, prefix.pruned, byte)
            if not hypotheses:
                return prefix._replace(pruned=pruned)
            prefix = Prefix(prefix.length + 1, prefix.logp + float(expansion.logp_next[byte]), hypotheses, pruned)
            key = text[: prefix.length] if _is_kept(prefix.length, len(text) - _LOOK_BACK) else None
            if key is not None:
                self._prefixes.add(key, prefix, _size(key, hypotheses))
                self._longest = max(self._longest, prefix.length)
        return prefix

    def _expand(self, prefix: Prefix, key: bytes | None) -> Expansion:
        if key is None or (expansion := self._expansions.get(key)) is None:
            expansion = self._search.next_symbol(prefix.hypotheses, prefix.pruned)
            if key is not None:
                self._expansions.add(key, expansion, _size(key, expansion.hypotheses))
        return expansion

    def _raise_if_lost(self, reached: Prefix, text: bytes) -> None:
        if not reached.pruned or not self._search.can_begin_with(text.decode("latin-1")):
            return
        lost, beam = _shown(text[: reached.length + 1]), self._search.beam
        if beam is None:
            raise ValueError(
                f"the search passed its limit before it found the prefix {lost}, which is very unlikely but may be "
                "possible; give a beam"
            )
        raise ValueError(
            f"the beam lost the prefix {lost}: no hypothesis within beam={beam} leads to it; raise beam, or pass "
            "beam=None"
        )


def _is_kept(length: int, all_from: int) -> bool:
    return length >= all_from or length % (1 + length // _DENSE_LENGTH) == 0


def _checked(text: Any, name: str = "prefix") -> bytes:
    if not isinstance(text, bytes | bytearray | memoryview):
        hint = "; call .encode() on it" if isinstance(text, str) else ""
        raise ValueError(f"the {name} must be bytes, not {type(text).__name__}{hint}")
    if len(text) > MAX_TEXT_LENGTH:
        raise ValueError(f"the {name} is longer than the limit of {MAX_TEXT_LENGTH:,} bytes")
    return bytes(text)


def _shown(text: bytes) -> str:
    return repr(text) if len(text) <= 60 else f"of {len(text):,} bytes that ends with {text[-40:]!r}"


def _size(text: bytes, hypotheses: Hypotheses) -> int:
    """An estimate in bytes. The last term stands for the contexts, which grow with the text."""
    return 4096 + 64 * len(hypotheses) + 32 * len(text)


def _end_ids(eos_id: Any, vocabulary: Vocabulary, info: ModelInfo) -> list[int]:
    if eos_id is not None:
        ids = list(eos_id) if isinstance(eos_id, list | tuple) else [eos_id]
    elif vocabulary.eos_id is None:
        ids = list(info.end_ids)
    else:
        # A config's default may name an ordinary token, so the tokenizer must agree that each is special.
        special = {index for index, token in enumerate(vocabulary.tokens) if token is None}
        ids = [vocabulary.eos_id, *(each for each in info.end_ids if each in special)]
    if not ids:
        raise ValueError("give eos_id: neither the model nor the vocabulary names an end token")
    return [token_id("eos_id", each, info.vocab) for each in ids]


def _next_token_function(
    model: Any, info: ModelInfo, tokenizer: Any, eos_id: int, block_length: Any
) -> Callable[[list[list[int]]], Any]:
    inner = unwrap(model)
    from_transformers = isinstance(inner, torch.nn.Module) and hasattr(inner, "get_output_embeddings")
    starts = (getattr(holder, "bos_token_id", None) for holder in (getattr(inner, "config", None), tokenizer))
    start_id = next((each for each in starts if each is not None and each < (info.vocab or math.inf)), eos_id)

    if info.family or type(inner).__name__.endswith("ForMaskedLM"):
        mask_id = getattr(tokenizer, "mask_token_id", None) if info.mask_id is None else info.mask_id
        if mask_id is None:
            raise ValueError("neither the diffusion model's config nor the tokenizer names a mask token")
        if block_length is None:
            block_length = info.decoding.block_length
        block_length = integer("block_length", block_length, 1, MAX_LENGTH)
        return DiffusionModel(model, info, [] if info.family else [start_id], mask_id, block_length)
    if block_length is not None:
        raise ValueError("block_length is for diffusion models, and this model is not one")
    if not from_transformers:
        return model
    if inner.config.is_encoder_decoder or inner.get_output_embeddings() is None:
        raise ValueError(f"a {type(inner).__name__} is not a causal LM; load one with AutoModelForCausalLM")
    from .causal import CausalModel  # imported late, because it imports transformers

    return CausalModel(model, info, start_id)
