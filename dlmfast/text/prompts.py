"""Checks what a caller sends, and turns prompts and conversations into ids."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from .. import bundled
from ..automata import grammar
from ..options import ChatParams
from ..utils import text
from ..utils.limits import MAX_STOP_LENGTH, MAX_STOP_STRINGS, MAX_TEXT_LENGTH
from .messages import Message, read_messages, write_conversation
from .reply import ReplyFormat
from .tools import read_tool_choice, read_tools

PLAIN_CHAT = ChatParams()


class Prompt(NamedTuple):
    ids: list[int]
    gen_length: int | None = None  # the length that suits the answer, where the prompt tells it
    rewritten: str | None = None  # the text that the model gets, where that is not the caller's
    suffix: Sequence[int] = ()  # what stands after the answer
    reply: ReplyFormat = ReplyFormat()

    @property
    def length(self) -> int:
        return len(self.ids) + len(self.suffix)

    def constrained(self, asked: grammar.Grammar | None) -> Prompt:
        """With what the answer's text must match. `reply.grammar()` is then what the whole answer must."""
        if asked is not None and self.suffix:
            raise ValueError("suffix cannot be combined with a constraint")
        return self if asked is None else self._replace(reply=replace(self.reply, text=asked))


class PromptEncoder:
    """The bundled model reads only the exact prompts that it was trained on, so its prompts are put in that form."""

    def __init__(
        self,
        tokenizer: Any,
        max_characters: int = MAX_TEXT_LENGTH,
        is_bundled: bool | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        """Without `is_bundled`, the tokenizer tells. `variables` are the chat template's, unless a call sets them."""
        self.tokenizer, self.max_characters, self.variables = tokenizer, max_characters, dict(variables or {})
        self.is_bundled = bundled.owns(tokenizer) if is_bundled is None else is_bundled

    def plain(self, prompt: Any, suffix: Any = None) -> Prompt:
        """Each of the two is text or token ids."""
        if not isinstance(prompt, str):
            encoded = Prompt(read_ids("a prompt", prompt))
        elif self.is_bundled and not self._checked(prompt).startswith(self.tokenizer.bos_token):
            encoded = self.question(prompt)
        else:
            encoded = Prompt(text.encode(self.tokenizer, self._checked(prompt), chat=False))
        if suffix is None or (isinstance(suffix, str | list | tuple) and not suffix):
            return encoded
        if not isinstance(suffix, str):
            return encoded._replace(suffix=read_ids("suffix", suffix))
        # A masked LM expects its separator at the end of the whole text.
        separator = [each for each in self.tokenizer("")["input_ids"][-1:] if each == self.tokenizer.sep_token_id]
        return encoded._replace(suffix=self._bare(self._checked(suffix)) + separator)

    def chat(self, messages: Any, params: ChatParams = PLAIN_CHAT) -> Prompt:
        messages, tools = read_messages(messages), read_tools(params.tools)
        choice = read_tool_choice(tools, params.tool_choice, params.parallel_tool_calls)
        self._check_size(sum(len(message["role"]) + len(message["content"]) for message in messages))
        if self.is_bundled:
            if tools or params.continue_final_message:
                raise ValueError("the bundled model can neither call tools nor continue a message")
            return self.question(messages[-1]["content"])
        variables = self.variables | (params.chat_template_kwargs or {})

        def render(messages: list[Message], **keywords: Any) -> str:
            return self._checked(text.render_chat(self.tokenizer, messages, **variables, **keywords))

        rendered = write_conversation(render, messages, tools, params.continue_final_message)
        begun = messages[-1]["content"] if params.continue_final_message else ""
        reasoning = params.reasoning_tags and _state_of_reasoning(rendered, begun, *params.reasoning_tags)
        return Prompt(self._bare(rendered), reply=ReplyFormat(choice, params.reasoning_tags, reasoning or None))

    def question(self, prompt: str, system: str | None = None, chat: bool = True) -> Prompt:
        """A user's one message where `chat` is set and the model has a template, and otherwise plain text."""
        if not self.is_bundled:
            return Prompt(text.encode(self.tokenizer, prompt, system, chat, self.variables))
        rewritten, gen_length = bundled.read_prompt(prompt)
        return Prompt(text.encode(self.tokenizer, rewritten, system, chat), gen_length, rewritten)

    def verbatim(self, words: str, with_special_tokens: bool) -> list[int]:
        """A text's ids, also for the bundled model. The special tokens are those that a prompt gets."""
        self._check_size(len(words))
        return text.encode(self.tokenizer, words, chat=False) if with_special_tokens else self._bare(words)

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
        return text.encode_bare(self.tokenizer, words)

    def _checked(self, words: str) -> str:
        self._check_size(len(words))
        return words

    def _check_size(self, characters: int) -> None:
        if characters > self.max_characters:
            raise ValueError(f"the prompt has {characters:,} characters, over the limit of {self.max_characters:,}")


def _state_of_reasoning(rendered: str, begun: str, opening: str, closing: str) -> Literal["opened", "closed"] | None:
    """A template may write the tags after the assistant's header. So may the caller, in a message that is `begun`."""
    if rendered.rstrip().endswith(opening) or begun.rfind(opening) > begun.rfind(closing):
        return "opened"
    return "closed" if begun.strip() or rendered.rstrip().endswith(closing) else None


def is_ids(value: Any) -> bool:
    """Whether this is meant as one row of token ids, rather than as text, messages or a list of prompts."""
    if hasattr(value, "ndim"):
        return value.ndim == 1 and len(value) > 0 and not isinstance(next(iter(value)), str | list)
    if not isinstance(value, list | tuple | range) or not value:
        return False
    return hasattr(value[0], "__index__") and not getattr(value[0], "ndim", 0)


def is_batch(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) and not is_ids(value)


def read_ids(name: str, value: Any) -> list[int]:
    """The engine checks them against the vocabulary."""
    if is_ids(value):
        ids = value.tolist() if hasattr(value, "tolist") else list(value)
        if set(map(type, ids)) != {int}:
            ids = [each.item() if getattr(each, "ndim", None) == 0 else each for each in ids]
        if set(map(type, ids)) == {int}:
            return ids
    raise ValueError(f"{name} must be a string or a non-empty list of token ids; messages go to chat")


def read_stops(stop: Any) -> tuple[str, ...]:
    stops = () if stop is None else [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple) or not all(isinstance(each, str) and each for each in stops):
        raise ValueError("stop must be a string or a list of strings, none of them empty")
    if len(stops) > MAX_STOP_STRINGS or any(len(each) > MAX_STOP_LENGTH for each in stops):
        raise ValueError(f"stop is limited to {MAX_STOP_STRINGS} strings of {MAX_STOP_LENGTH} characters each")
    return tuple(stops)


def read_grammar(regex: Any = None, json_schema: Any = None, choices: Any = None) -> grammar.Grammar | None:
    given = regex is not None or json_schema is not None or choices is not None
    return grammar.from_arguments(regex, json_schema, choices) if given else None


def build_constraint(tokenizer: Any, wanted: grammar.Grammar | None) -> Any:
    """Building can take seconds."""
    from ..automata.constraint import start_build, wait

    return None if wanted is None else wait(start_build(tokenizer, wanted))
