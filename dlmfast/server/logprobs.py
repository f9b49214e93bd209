"""An answer's log-probabilities, in the forms of OpenAI's two endpoints."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..automata.vocabulary import token_bytes
from ..text.completion import CompletionOutput
from ..text.settled import SettledText
from ..utils.text import Detokenizer

# JSON has no infinity. OpenAI writes this number for a token that is too unlikely.
LEAST_LOGPROB = -9999.0


class _Token(NamedTuple):
    text: str
    spelling: bytes | None  # None if the tokenizer's tokens do not stand for fixed bytes
    logprob: float

    def entry(self) -> dict[str, Any]:
        return {
            "token": self.text,
            "logprob": self.logprob,
            "bytes": None if self.spelling is None else [*self.spelling],
        }


def chat_logprobs(output: CompletionOutput, detokenizer: Detokenizer) -> dict[str, Any]:
    content = [
        chosen.entry() | {"top_logprobs": [each.entry() for each in likeliest]}
        for chosen, likeliest in _read(output, detokenizer)
    ]
    return {"content": content, "refusal": None}


def completion_logprobs(output: CompletionOutput, detokenizer: Detokenizer) -> dict[str, Any]:
    read = list(_read(output, detokenizer))
    tokens = [chosen.text for chosen, _ in read]
    return {
        "tokens": tokens,
        "token_logprobs": [chosen.logprob for chosen, _ in read],
        "text_offset": [0, *itertools.accumulate(map(len, tokens))][:-1],
        # OpenAI always lists the chosen token among the alternatives.
        "top_logprobs": [{each.text: each.logprob for each in [*likeliest, chosen]} for chosen, likeliest in read],
    }


def _read(output: CompletionOutput, detokenizer: Detokenizer) -> Iterator[tuple[_Token, list[_Token]]]:
    """Each token, and the likeliest ones at its position.

    A chosen token's text is what it adds to the answer, so a character that spans tokens goes to the last of them.
    """
    tokenizer, settled, table = detokenizer.tokenizer, SettledText(detokenizer, ()), None
    with contextlib.suppress(ValueError):
        table = token_bytes(tokenizer)

    def alone(token: int, logprob: float) -> _Token:
        spelling = table[token] if table is not None and token < len(table) else None
        if spelling is None:  # a special token, or an id that no token has
            text = tokenizer.convert_ids_to_tokens(token)
            return _Token(text or f"token_id:{token}", text.encode() if text and table else None, logprob)
        try:
            return _Token(spelling.decode(), spelling, logprob)
        except UnicodeDecodeError:
            return _Token("bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling), spelling, logprob)

    for position, (token, logprob) in enumerate(zip(output.token_ids, output.logprobs, strict=True)):
        start = len(settled.text)
        settled.extend([token], last=position == len(output.token_ids) - 1)
        text = settled.text[start:]
        spelling = alone(token, 0).spelling if table is not None and detokenizer.visible([token]) else text.encode()
        chosen = _Token(text, spelling, max(logprob, LEAST_LOGPROB))
        likeliest = output.top_logprobs[position] if output.top_logprobs else []
        pairs = [(each, max(value, LEAST_LOGPROB)) for each, value in likeliest]
        yield chosen, [chosen._replace(logprob=value) if each == token else alone(each, value) for each, value in pairs]
