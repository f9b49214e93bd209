"""Between text and ids, for the command line and the evaluation layer."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any

MASK = "[MASK]"


def encode(tokenizer: Any, text: str, system: str | None = None, chat: bool = True) -> list[int]:
    """A prompt's ids: as a user's message where `chat` is set and the model has a template, else as plain text."""
    _check_unicode(text)
    if chat and getattr(tokenizer, "chat_template", None):
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": text})
        rendered = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return tokenizer(rendered, add_special_tokens=False, verbose=False)["input_ids"]
    ids = tokenizer(f"{system}\n\n{text}" if system else text, verbose=False)["input_ids"]
    # A masked LM's tokenizer closes the text, but the answer is to continue it.
    return ids[:-1] if ids and ids[-1] == tokenizer.sep_token_id else ids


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


def to_text(tokenizer: Any, ids: Sequence[int]) -> str:
    """Without special tokens, and without the head's spare rows, which are ids that no token has."""
    known = [token for token in ids if tokenizer.convert_ids_to_tokens(token) is not None]
    return tokenizer.decode(known, skip_special_tokens=True)


def printable(text: str) -> str:
    """Spells out the control characters, which a terminal would obey. Newlines and tabs stay."""
    unsafe = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(unsafe, lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def _check_unicode(text: str) -> None:
    # How Python passes on the bytes of an argument that are not valid in the locale's encoding.
    if found := re.search(r"[\ud800-\udfff]", text):
        raise ValueError(f"the prompt is not valid UTF-8, at character {found.start() + 1}")
