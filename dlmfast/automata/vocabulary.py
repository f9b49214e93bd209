"""The bytes that each token of a tokenizer stands for."""

from __future__ import annotations

import functools
import hashlib
import json
import pickle
import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on, in order.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + i): b for i, b in enumerate(_UNPRINTABLE)}


@dataclass(frozen=True, eq=False)
class Vocabulary:
    tokens: tuple[bytes | None, ...]  # by id; None for a special token or an unused id
    eos_id: int | None = None
    drops_first_space: bool = False  # SentencePiece's `decode` removes a space from the start of the text
    special: tuple[tuple[int, bytes], ...] = ()  # each special token's id and spelling

    @functools.cached_property
    def digest(self) -> bytes:
        """Tells vocabularies apart in a cache key."""
        return hashlib.sha256(pickle.dumps((self.tokens, self.eos_id, self.drops_first_space, self.special))).digest()

    @functools.cached_property
    def ids(self) -> dict[bytes, int]:
        """A token for each spelling."""
        return {token: index for index, token in enumerate(self.tokens) if token}

    @functools.cached_property
    def longest(self) -> int:
        return max(map(len, [*self.ids, *(spelling for _, spelling in self.special)]), default=0)


_known: weakref.WeakKeyDictionary[Any, tuple[Any, Vocabulary]] = weakref.WeakKeyDictionary()


def token_bytes(tokenizer: Any) -> tuple[bytes | None, ...]:
    """Each token's bytes, by id; None for a special token or an unused id."""
    return read_vocabulary(tokenizer).tokens


def read_vocabulary(tokenizer: Any) -> Vocabulary:
    """Reads a transformers tokenizer, or a list of each token's bytes. ValueError if the bytes cannot be recovered."""
    if isinstance(tokenizer, list | tuple):
        for index, token in enumerate(tokenizer):
            if not isinstance(token, bytes | None):
                raise ValueError(f"a list of tokens must hold bytes or None, but token {index} is {token!r:.60}")
        return Vocabulary(tuple(token or None for token in tokenizer))
    if not hasattr(tokenizer, "added_tokens_decoder"):
        raise ValueError(
            f"tokenizer must be a transformers tokenizer or a list of tokens' bytes, not {type(tokenizer).__name__}"
        )
    # Reading 150,000 tokens is slow, so it is repeated only if tokens were added since.
    special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    special.update(tokenizer.all_special_ids)
    version = (len(tokenizer.added_tokens_decoder), special, tokenizer.eos_token_id)
    if tokenizer not in _known or _known[tokenizer][0] != version:
        _known[tokenizer] = version, _read_tokenizer(tokenizer, special)
    return _known[tokenizer][1]


def _read_tokenizer(tokenizer: Any, special: set[int]) -> Vocabulary:
    spell, drops_first_space = _speller(tokenizer)
    ids = tokenizer.get_vocab()
    tokens: list[bytes | None] = [None] * (max(ids.values(), default=-1) + 1)
    for token, index in ids.items():
        if index not in special:
            tokens[index] = spell(token) or None
    spellings = sorted((index, spell(token)) for token, index in ids.items() if index in special and token)
    return Vocabulary(tuple(tokens), tokenizer.eos_token_id, drops_first_space, tuple(spellings))


def _speller(tokenizer: Any) -> tuple[Callable[[str], bytes], bool]:
    """What the tokenizer's decoder makes of one token, and whether it drops the text's first space."""
    replacements: list[tuple[str, str]] = []
    to_bytes: Callable[[str], bytes] = str.encode
    fused = drops_first_space = False
    for step in _decoder_steps(tokenizer):
        kind, plain = step["type"], to_bytes is str.encode and not fused
        if kind == "ByteLevel" and plain:
            to_bytes, fused = _byte_level, True
        elif kind == "ByteFallback" and plain:
            to_bytes = _byte_fallback
        elif kind == "Replace" and plain and "String" in step["pattern"]:
            replacements.append((step["pattern"]["String"], step["content"]))
        elif kind == "Metaspace" and not fused:
            replacements.append((step["replacement"], " "))
            drops_first_space = step.get("prepend_scheme") != "never"
        elif kind == "Fuse":
            fused = True
        elif kind == "Strip" and fused and (step["content"], step["stop"]) == (" ", 0) and step["start"] <= 1:
            drops_first_space = step["start"] == 1
        else:
            raise _unrecoverable(tokenizer, f"its {kind} decoder makes a token's text depend on its neighbours")

    def spell(token: str) -> bytes:
        for old, new in replacements:
            token = token.replace(old, new)
        return to_bytes(token)

    return spell, drops_first_space


def _decoder_steps(tokenizer: Any) -> list[dict[str, Any]]:
    if not hasattr(tokenizer, "backend_tokenizer"):
        # The pure-Python tokenizers of transformers 4 have no decoder to read, but the byte-level ones have this table.
        if getattr(tokenizer, "byte_decoder", None) == BYTE_OF_CHARACTER:
            return [{"type": "ByteLevel"}]
        raise _unrecoverable(tokenizer, "it is neither a fast tokenizer nor byte-level BPE")
    decoder = tokenizer.backend_tokenizer.decoder
    if decoder is None:
        raise _unrecoverable(tokenizer, "it has no decoder, so it puts a space between tokens")
    try:
        return _flatten(json.loads(decoder.__getstate__()))
    except Exception as error:  # the tokenizers library raises plain Exception for a decoder written in Python
        raise _unrecoverable(tokenizer, "its decoder is custom code") from error


def _flatten(decoder: dict[str, Any]) -> list[dict[str, Any]]:
    if decoder["type"] != "Sequence":
        return [decoder]
    return [step for inner in decoder["decoders"] for step in _flatten(inner)]


def _byte_level(token: str) -> bytes:
    try:
        return bytes([BYTE_OF_CHARACTER[character] for character in token])
    except KeyError:  # an added token, which the decoder leaves as it is
        return token.encode()


def _byte_fallback(token: str) -> bytes:
    return bytes.fromhex(token[3:5]) if re.fullmatch("<0x[0-9A-Fa-f]{2}>", token) else token.encode()


def _unrecoverable(tokenizer: Any, reason: str) -> ValueError:
    return ValueError(
        f"the bytes of the tokenizer {type(tokenizer).__name__} cannot be recovered: {reason}; "
        "byte-level BPE and SentencePiece tokenizers work"
    )
