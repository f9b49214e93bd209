"""Checks what a caller sends, and turns prompts and conversations into ids."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from .. import bundled
from ..utils import text
from ..utils.checks import one_of
from ..utils.limits import MAX_STOP_LENGTH, MAX_STOP_STRINGS, MAX_TEXT_LENGTH

# OpenAI's newer models call the system message "developer". Chat templates know only the older name.
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class Prompt(NamedTuple):
    ids: list[int]
    gen_length: int | None = None  # the length that suits the answer, where the prompt tells it
    rewritten: str | None = None  # the text that the model gets, where that is not the caller's


class PromptEncoder:
    """The bundled model reads only the exact prompts that it was trained on, so its prompts are put in that form."""

    def __init__(self, tokenizer: Any, max_characters: int = MAX_TEXT_LENGTH, is_bundled: bool | None = None) -> None:
        """Without `is_bundled`, the tokenizer tells."""
        self.tokenizer, self.max_characters = tokenizer, max_characters
        self.is_bundled = bundled.owns(tokenizer) if is_bundled is None else is_bundled

    def plain(self, prompt: Any) -> Prompt:
        if not isinstance(prompt, str):
            raise ValueError(f"a prompt must be a string, not {type(prompt).__name__}; messages go to chat")
        self._check_size(len(prompt))
        if self.is_bundled and not prompt.startswith(self.tokenizer.bos_token):
            return self.question(prompt)
        return Prompt(text.encode(self.tokenizer, prompt, chat=False))

    def chat(self, messages: Any) -> Prompt:
        messages = read_messages(messages)
        self._check_size(sum(len(message["role"]) + len(message["content"]) for message in messages))
        if self.is_bundled:
            return self.question(messages[-1]["content"])
        return Prompt(text.encode_chat(self.tokenizer, messages))

    def question(self, prompt: str, system: str | None = None, chat: bool = True) -> Prompt:
        """A user's one message where `chat` is set and the model has a template, and otherwise plain text."""
        if not self.is_bundled:
            return Prompt(text.encode(self.tokenizer, prompt, system, chat))
        rewritten, gen_length = bundled.read_prompt(prompt)
        return Prompt(text.encode(self.tokenizer, rewritten, system, chat), gen_length, rewritten)

    def infill(self, prompt: str) -> Prompt:
        """A text with a [MASK] for each token to fill in."""
        return Prompt(text.encode_infill(self.tokenizer, prompt))

    def context(self, context: str) -> list[int]:
        """A text exactly as it stands, which may be a conversation that a chat template has rendered."""
        # A chat template writes the opening token itself.
        if self.tokenizer.bos_token and context.startswith(self.tokenizer.bos_token):
            return self._bare(context)
        return text.encode(self.tokenizer, context, chat=False)

    def pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """The ids of a context, and those that its continuation adds."""
        # A word's token carries the space before it, so the context's last spaces go to the continuation.
        context, continuation = context.rstrip(), context[len(context.rstrip()) :] + continuation
        before, whole = self.context(context), self.context(context + continuation)
        return before, whole[len(before) :] if whole[: len(before)] == before else self._bare(continuation)

    def _bare(self, words: str) -> list[int]:
        return self.tokenizer(words, add_special_tokens=False, verbose=False)["input_ids"]

    def _check_size(self, characters: int) -> None:
        if characters > self.max_characters:
            raise ValueError(f"the prompt has {characters:,} characters, over the limit of {self.max_characters:,}")


def read_messages(messages: Any) -> list[dict[str, str]]:
    """A conversation in OpenAI's form, reduced to the roles and strings that a chat template takes."""
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError('messages must be a non-empty list, such as [{"role": "user", "content": "Hello"}]')
    return [_read_message(f"messages[{index}]", message) for index, message in enumerate(messages)]


def _read_message(name: str, message: Any) -> dict[str, str]:
    if not isinstance(message, Mapping):
        raise ValueError(f"{name} must have a role and a content, and is a {type(message).__name__}")
    one_of(f"role in {name}", message.get("role"), ROLES)
    for key in ("tool_calls", "function_call", "audio"):
        if message.get(key):
            raise ValueError(f"{name} has {key}, which is not supported")
    content = message.get("content")
    if isinstance(content, list | tuple):
        content = "\n".join(_read_part(name, part) for part in content)
    if not isinstance(content, str):
        raise ValueError(f"the content of {name} must be a string or a list of text parts")
    return {"role": ROLES[message["role"]], "content": content}


def _read_part(name: str, part: Any) -> str:
    if not isinstance(part, Mapping) or part.get("type") != "text" or not isinstance(part.get("text"), str):
        raise ValueError(f'the model reads only text, so each part of {name} must be {{"type": "text", "text": ...}}')
    return part["text"]


def read_stops(stop: Any) -> tuple[str, ...]:
    stops = () if stop is None else [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple) or not all(isinstance(each, str) and each for each in stops):
        raise ValueError("stop must be a string or a list of strings, none of them empty")
    if len(stops) > MAX_STOP_STRINGS or any(len(each) > MAX_STOP_LENGTH for each in stops):
        raise ValueError(f"stop is limited to {MAX_STOP_STRINGS} strings of {MAX_STOP_LENGTH} characters each")
    return tuple(stops)


def build_constraint(tokenizer: Any, regex: Any = None, json_schema: Any = None, choices: Any = None) -> Any:
    """None if all three are None. Building can take seconds."""
    if regex is None and json_schema is None and choices is None:
        return None
    from ..automata.constraint import Constraint

    return Constraint(tokenizer, regex=regex, json_schema=json_schema, choices=choices)
