"""From text to ids and back, with a tokenizer alone. The text layer is built on these functions."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

MASK = "[MASK]"

# With the system message that DiffuCoder's model card gives it.
CHATML = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
NAME_A_TEMPLATE = "name a template's file with chat_template= (--chat-template)"

# The two tags of a pair differ by a slash, or by these words.
_OPENING_WORDS = {"end": ("start", "begin"), "close": ("open",), "END": ("START", "BEGIN"), "CLOSE": ("OPEN",)}
# Such pairs frame a text or a turn, and are no part of it.
_FRAME = re.compile(r"(?:^|[^a-z]|of)(?:im|text|turn|header|role|sentence|message)(?![a-z])", re.IGNORECASE)


def encode(
    tokenizer: Any, text: str, system: str | None = None, chat: bool = True, variables: Mapping[str, Any] | None = None
) -> list[int]:
    """A prompt's ids: as a user's message where `chat` is set and the model has a template, else as plain text."""
    if chat and getattr(tokenizer, "chat_template", None):
        messages = [{"role": "system", "content": system}] if system else []
        rendered = render_chat(tokenizer, [*messages, {"role": "user", "content": text}], **variables or {})
        return encode_bare(tokenizer, rendered)
    text = f"{system}\n\n{text}" if system else text
    _check_unicode(text)
    ids = tokenizer(text, verbose=False)["input_ids"]
    # A masked LM's tokenizer appends a separator, but the answer must continue the text.
    return ids[:-1] if ids and ids[-1] == tokenizer.sep_token_id else ids


def encode_bare(tokenizer: Any, text: str) -> list[int]:
    """The ids of a text, without those that the tokenizer would put round it."""
    _check_unicode(text)
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def render_chat(tokenizer: Any, messages: list[dict[str, Any]], **keywords: Any) -> str:
    """A conversation, up to the opening of the assistant's turn. `keywords` go to `apply_chat_template`."""
    keywords = {"add_generation_prompt": not keywords.get("continue_final_message"), **keywords}
    template = stand_in_template(tokenizer)
    for message in messages:
        _check_unicode(message["content"])
    try:
        return tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **keywords)
    except Exception as error:  # a template is a program from the checkpoint, and may raise anything
        raise ValueError(f"the model's chat template refused these messages: {error}") from None


def stand_in_template(tokenizer: Any) -> str | None:
    """None for a tokenizer with a chat template, and ChatML for one that has only its tokens. Else ValueError."""
    if getattr(tokenizer, "chat_template", None):
        return None
    folder = str(getattr(tokenizer, "name_or_path", ""))
    if os.path.isdir(folder) and not os.path.exists(os.path.join(folder, "tokenizer_config.json")):
        raise ValueError(
            "this model has no chat template, since its folder lacks tokenizer_config.json; "
            f"restore that file, or {NAME_A_TEMPLATE}"
        )
    if not {"<|im_start|>", "<|im_end|>"} <= tokenizer.get_added_vocab().keys():
        raise ValueError(
            f"this model has no chat template, so it cannot read messages; give it a plain prompt, or {NAME_A_TEMPLATE}"
        )
    return CHATML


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

    Special tokens that form a pair of tags, such as <answer> and </answer> or [THINK] and [/THINK], are part of the
    answer and stay.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        special = {token.content: i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        special |= {token: tokenizer.convert_tokens_to_ids(token) for token in tokenizer.all_special_tokens}
        roles = [token for token in tokenizer.special_tokens_map.values() if isinstance(token, str)]
        tags = {tag for token in special if token not in roles for tag in _pair_closed_by(token, special)}
        self._hide({token: i for token, i in special.items() if token not in tags})

    def showing(self, tags: Collection[str], ids: Collection[int]) -> Detokenizer:
        """One for an answer in which these tags and tokens are text, even if they are control tokens elsewhere."""
        if not tags and not ids:
            return self
        controls, shown = self.control_tokens.items(), copy.copy(self)
        shown._hide({token: i for token, i in controls if i not in ids and not any(token in tag for tag in tags)})
        return shown

    def _hide(self, control_tokens: dict[str, int]) -> None:
        self.control_tokens, self._control_ids = control_tokens, frozenset(control_tokens.values())

    def __call__(self, ids: Sequence[int]) -> str:
        return self.decode(self.visible(ids))

    def visible(self, ids: Sequence[int]) -> list[int]:
        """The ids that have text."""
        return [token for token in _known(self.tokenizer, ids) if token not in self._control_ids]

    def decode(self, visible_ids: list[int]) -> str:
        # Tidying spaces would rewrite text that a stream has already sent, or that a constraint has fixed.
        exact = {"clean_up_tokenization_spaces": False, "spaces_between_special_tokens": False}
        return self.tokenizer.decode(visible_ids, **exact)


def _pair_closed_by(token: str, special: Collection[str]) -> list[str]:
    """The token and the one that opens its pair, or nothing if it is no closing tag."""
    if token.startswith("</"):
        return [token, token.replace("/", "", 1)]
    openings = [token.replace("/", "", 1)]
    if not _FRAME.search(token):
        openings += [token.replace(word, other, 1) for word, others in _OPENING_WORDS.items() for other in others]
    return next(([token, opening] for opening in openings if opening != token and opening in special), [])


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
