"""The request bodies. A field is implemented, ignored because it cannot change the answer, or refused."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import pydantic
from pydantic import Field

from ..automata.grammar import Grammar
from ..options import ChatParams, DecodeParams, Option, TextParams, options_of, split
from ..sampling import policies
from ..text.prompts import is_batch, read_grammar
from ..utils import limits
from ..utils.checks import real, unknown
from ..utils.files import parse_json
from .errors import ApiError, blaming

IGNORED = {
    "cache_prompt",
    "cache_salt",
    "keep_alive",
    "metadata",
    "parallel_tool_calls",  # except in a chat
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}

# Fields of OpenAI and vLLM that an endpoint may not implement, and the values at which they ask for nothing.
NEUTRAL: dict[str, list[Any]] = {
    "add_generation_prompt": [True],
    "chat_template_kwargs": [{}],
    "continue_final_message": [False],
    "echo": [False],
    "frequency_penalty": [0],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "include_stop_str_in_output": [False],
    "length_penalty": [1],
    "min_p": [0],
    "min_tokens": [0],
    "modalities": [["text"]],
    "presence_penalty": [0],
    "reasoning_effort": ["none"],
    "repetition_penalty": [1],
    "skip_special_tokens": [True],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
    "use_beam_search": [False],
    "verbosity": ["medium"],
}

# What `decode`, transformers and vLLM call a field that has another name here.
OTHER_NAMES = {
    "gen_length": "max_tokens",
    "max_new_tokens": "max_tokens",
    "guided_choice": "choices",
    "guided_json": "json_schema",
    "guided_regex": "regex",
}


def _remote(*groups: type) -> dict[str, Option]:
    return {name: option for name, option in options_of(*groups).items() if option.remote}


class _Strict(pydantic.BaseModel):
    # pydantic copies a default for each request, unless it is frozen.
    model_config = pydantic.ConfigDict(strict=True, frozen=True)


class StreamOptions(_Strict):
    include_usage: bool | None = None


class JsonSchema(_Strict):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Strict):
    # Some servers take a schema beside the type. Ignoring it would give an answer that does not match it.
    model_config = pydantic.ConfigDict(extra="forbid")

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(_Strict):
    """vLLM's. Its grammars, and its settings for them, are refused."""

    model_config = pydantic.ConfigDict(extra="forbid")

    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: list[Any] | None = None


class Body(_Strict):
    """Prompts, tools, stop strings and constraints are checked by the code that `LLM` uses."""

    # The fields that the option list declares. The others are the attributes.
    remote: ClassVar[dict[str, Option]]

    model: str = ""
    add_generation_prompt: bool | None = None
    _options: dict[str, Any] = pydantic.PrivateAttr()
    _text: TextParams = pydantic.PrivateAttr()
    _chat: dict[str, Any] = pydantic.PrivateAttr()

    def chat_params(self, reasoning_tags: tuple[str, str] | None) -> ChatParams:
        return ChatParams(**self._chat, reasoning_tags=reasoning_tags)

    def check(self) -> None:
        """Refuses fields that do not go together."""
        if self.add_generation_prompt == self._chat.get("continue_final_message", False):
            message = "add_generation_prompt must be false with continue_final_message, and true without it"
            raise ApiError(400, message, "add_generation_prompt", "unsupported_parameter")


class TokenizeBody(Body):
    remote = _remote(ChatParams)

    prompt: str | None = None
    messages: Any = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def check(self) -> None:
        super().check()
        if (self.prompt is None) == (self.messages is None):
            raise ApiError(400, "give either prompt or messages")
        if self.messages is not None and self.add_special_tokens:
            message = "add_special_tokens is not supported for messages, whose template writes those tokens"
            raise ApiError(400, message, "add_special_tokens", "unsupported_parameter")


class AnswerBody(Body):
    """What both completion endpoints take."""

    is_chat: ClassVar[bool]

    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=limits.MAX_SERVED_ANSWERS)
    best_of: int | None = None
    stop: Any = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs(json=None)
    regex: str | None = None
    json_schema: dict[str, Any] | None = None
    choices: list[Any] | None = None

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of `DecodeParams` that the request sets."""
        gen_length = self.max_completion_tokens or self.max_tokens
        return self._options | ({"gen_length": gen_length} if gen_length else {})

    @property
    def text_params(self) -> TextParams:
        return self._text

    @property
    def prompts(self) -> list[Any]:
        raise NotImplementedError

    @property
    def wants_logprobs(self) -> bool:
        raise NotImplementedError

    def check(self) -> None:
        super().check()
        if self.best_of not in (None, 1, self.n):
            raise ApiError(400, "best_of is not supported; leave it out", "best_of", "unsupported_parameter")
        if len(self.prompts) * self.n > limits.MAX_SERVED_ANSWERS:
            message = f"a request is limited to {limits.MAX_SERVED_ANSWERS} answers: n times the prompts"
            raise ApiError(400, message, "n")

    def grammar(self) -> Grammar | None:
        """What the answer's text must match."""
        form, structured = self.response_format, self.structured_outputs
        asked = [("regex", self.regex), ("json_schema", self.json_schema), ("choices", self.choices)]
        asked += [("regex", structured.regex), ("json_schema", structured.json_schema), ("choices", structured.choice)]
        if form.type == "json_object" or structured.json_object:
            asked.append(("json_schema", {"type": "object"}))
        if form.type == "json_schema" and form.json_schema is None:
            raise ApiError(400, "response_format of type json_schema needs json_schema.schema", "response_format")
        if form.json_schema is not None:
            if form.type != "json_schema":
                raise ApiError(400, "a response_format with a json_schema must have that type", "response_format")
            asked.append(("json_schema", form.json_schema.definition))
        asked = [(name, value) for name, value in asked if value is not None]
        if len(asked) > 1:
            raise ApiError(400, "give only one of response_format, structured_outputs, regex, json_schema and choices")
        return read_grammar(**dict(asked))


class ChatBody(AnswerBody):
    is_chat = True
    remote = _remote(DecodeParams, TextParams, ChatParams)

    messages: Any
    logprobs: bool = False

    @property
    def prompts(self) -> list[Any]:
        return [self.messages]

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs

    def check(self) -> None:
        super().check()
        if self._text.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")


class CompletionBody(AnswerBody):
    is_chat = False
    remote = _remote(DecodeParams, TextParams)
    del remote["top_logprobs"]

    prompt: Any
    suffix: str | None = None
    # Here OpenAI's `logprobs` is what a chat calls `top_logprobs`.
    logprobs: Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS)] | bool = False

    @property
    def text_params(self) -> TextParams:
        return self._text if isinstance(self.logprobs, bool) else replace(self._text, top_logprobs=self.logprobs)

    @property
    def prompts(self) -> list[Any]:
        """Each is text, or a list of token ids."""
        return self.prompt if self.prompt and is_batch(self.prompt) else [self.prompt]

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not False


SomeBody = TypeVar("SomeBody", bound=Body)


def read_body(kind: type[SomeBody], data: bytes) -> SomeBody:
    fields, attributes = _parse(data), kind.model_fields
    for name, value in fields.items():
        if name in kind.remote or name in attributes or name in IGNORED or value in NEUTRAL.get(name, ()):
            continue
        if name in NEUTRAL:
            raise ApiError(400, f"{name} is not supported here; leave it out", name, "unsupported_parameter")
        if name in OTHER_NAMES:
            raise ApiError(400, f"{name} is called {OTHER_NAMES[name]} here", name, "unknown_parameter")
        message = str(unknown("field", name[:100], [*attributes, *kind.remote]))
        raise ApiError(400, message, name[:100], "unknown_parameter")
    try:
        body = kind.model_validate(fields)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        # The last part of a location inside a union names a type, and no field.
        name = ".".join(str(part) for part in first["loc"] if str(part).isidentifier())[:100]
        raise ApiError(400, f"{name}: {first['msg']}", name) from None
    given = {name: _read_option(kind.remote[name], value) for name, value in fields.items() if name in kind.remote}
    body._options, for_text, body._chat = split(given, DecodeParams, TextParams, ChatParams)
    body._text = TextParams(**for_text)
    body.check()
    return body


def _parse(data: bytes) -> dict[str, Any]:
    # Parsing holds the interpreter's lock for as long as it takes to make every list and value.
    for what, count, limit in (
        ("opening brackets", data.count(b"[") + data.count(b"{"), limits.MAX_BODY_BRACKETS),
        ("commas", data.count(b","), limits.MAX_BODY_COMMAS),
    ):
        if count > limit:
            raise ApiError(400, f"the request body has {count:,} {what}, over the limit of {limit:,}")
    fields = parse_json(data, "the request body")
    if not isinstance(fields, dict):
        raise ApiError(400, "the request body must be a JSON object")
    # Clients send null for a field that they leave unset.
    return {name: value for name, value in fields.items() if value is not None}


def _read_option(option: Option, value: Any) -> Any:
    name = option.name
    if name == "seed" and type(value) is int and value < 0:
        value %= 2**64  # OpenAI's seeds are signed
    if name == "top_k" and value in (0, -1):
        value = None  # vLLM's two ways to turn it off
    with blaming(name):
        if isinstance(value, str | list) and len(value) > limits.MAX_SERVED_LIST:
            raise ValueError(f"{name} is limited to a length of {limits.MAX_SERVED_LIST:,}")
        value = option.check(value)
        if name == "cfg_scale":
            real(name, value, most=limits.MAX_SERVED_CFG_SCALE)
        if name == "block_length" and value > limits.MAX_SERVED_BLOCK_LENGTH:
            raise ValueError(f"block_length must be at most {limits.MAX_SERVED_BLOCK_LENGTH}, not {value}")
        if name == "policy":
            if not isinstance(value, str):
                raise ValueError("policy must be a string, such as 'threshold:threshold=0.9'")
            # A request may name only a built-in policy. It must never cause an import.
            value = policies.resolve(value, imports=False)
    return value
