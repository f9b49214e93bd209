"""From text to ids and back, with a tokenizer alone. The text layer is built on these functions."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

MASK = "[MASK]"


def encode(tokenizer: Any, text: str, system: str | None = None, chat: bool = True) -> list[int]:
    """A prompt's ids: as a user's message where `chat` is set and the model has a template, else as plain text."""
    if chat and getattr(tokenizer, "chat_template", None):
        messages = [{"role": "system", "content": system}] if system else []
        return encode_chat(tokenizer, [*messages, {"role": "user", "content": text}])
    text = f"{system}\n\n{text}" if system else text
    _check_unicode(text)
    ids = tokenizer(text, verbose=False)["input_ids"]
    # A masked LM's tokenizer appends a separator, but the answer must continue the text.
    return ids[:-1] if ids and ids[-1] == tokenizer.sep_token_id else ids


def encode_chat(tokenizer: Any, messages: list[dict[str, str]]) -> list[int]:
    """The ids of a conversation, followed by those that open the assistant's turn."""
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError("this model has no chat template, so it cannot read messages; give it a plain prompt")
    for message in messages:
        _check_unicode(message["content"])
    try:
        rendered = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # a template is a program from the checkpoint, and may raise anything
        raise ValueError(f"the model's chat template refused these messages: {error}") from None
    return tokenizer(rendered, add_special_tokens=False, verbose=False)["input_ids"]


def encode_infill(tokenizer: Any, text: str) -> list[int]:
    """The ids of a text in which [MASK] stands for the model's mask token."""
    _check_unicode(text)
    if tokenizer.mask_token is None:
        raise ValueError("this model's tokenizer has no mask token, so [MASK] cannot be written with it")
    # A word's token carries the space before it, so that space belongs to the blank.
    ids = tokenizer(re.sub(r" ?\[MASK\]", lambda _: tokenizer.mask_token, text), verbose=False)["input_ids"]
    if tokenizer.mask_token_id not in ids:
        raise ValueError(f"there is nothing to fill in: the text has no {MASK}")
    return ids


def before_end(ids: Sequence[int], end_ids: Collection[int]) -> Sequence[int]:
    return ids[: next((i for i, token in enumerate(ids) if token in end_ids), len(ids))]


def before_stop(text: str, stops: Iterable[str]) -> str:
    """The text before the earliest stop string."""
    return text[: min((at for stop in stops if stop and (at := text.find(stop)) >= 0), default=len(text))]


class Detokenizer:
    """Turns an answer's ids into exactly the text that they spell, without control tokens.

    Special tokens that form a pair of tags, such as <answer> and </answer>, are part of the answer and stay.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        special = {token.content: i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        special |= {token: tokenizer.convert_tokens_to_ids(token) for token in tokenizer.all_special_tokens}
        roles = [token for token in tokenizer.special_tokens_map.values() if isinstance(token, str)]
        closing = [token for token in special if token.startswith("</") and token not in roles]
        tags = {tag for token in closing for tag in (token, token.replace("/", "", 1))}
        self.control_tokens = {token: i for token, i in special.items() if token not in tags}
        self._control_ids = frozenset(self.control_tokens.values())

    def __call__(self, ids: Sequence[int]) -> str:
        return self.decode(self.visible(ids))

    def visible(self, ids: Sequence[int]) -> list[int]:
        """The ids that have text."""
        return [token for token in _known(self.tokenizer, ids) if token not in self._control_ids]

    def decode(self, visible_ids: list[int]) -> str:
        # Tidying spaces would rewrite text that a stream has already sent, or that a constraint has fixed.
        exact = {"clean_up_tokenization_spaces": False, "spaces_between_special_tokens": False}
        return self.tokenizer.decode(visible_ids, **exact)


def to_text(tokenizer: Any, ids: Sequence[int]) -> str:
    """One answer's text. For many answers, keep a `Detokenizer`."""
    return Detokenizer(tokenizer)(ids)


def to_plain_text(tokenizer: Any, ids: Sequence[int]) -> str:
    """The text as `tokenizer.decode` gives it: without any special token, and with the tokenizer's own tidying."""
    return tokenizer.decode(_known(tokenizer, ids), skip_special_tokens=True)


def _known(tokenizer: Any, ids: Sequence[int]) -> list[int]:
    """A model's output layer is often padded beyond the vocabulary, so it can produce ids that no token has."""
    return [token for token in ids if tokenizer.convert_ids_to_tokens(token) is not None]


def printable(text: str) -> str:
    """Spells out the control characters, which a terminal would obey. Newlines and tabs stay."""
    unsafe = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(unsafe, lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def _check_unicode(text: str) -> None:
    # Python turns an argument's undecodable bytes into lone surrogates, which no tokenizer accepts.
    if found := re.search(r"[\ud800-\udfff]", text):
        raise ValueError(f"the prompt is not valid UTF-8, at character {found.start() + 1}")
