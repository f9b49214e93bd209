"""The request bodies. A field is implemented, ignored because it cannot change the answer, or refused."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal, TypeVar

import pydantic
from pydantic import Field

from ..options import DecodeParams, options_of
from ..sampling import policies
from ..utils.checks import unknown
from ..utils.files import parse_json
from ..utils.limits import MAX_SERVED_ANSWERS, MAX_SERVED_BLOCK_LENGTH, MAX_SERVED_LIST
from .errors import ApiError, blaming

REMOTE_OPTIONS = {name: option for name, option in options_of(DecodeParams).items() if option.remote}

IGNORED = {
    "cache_prompt",
    "cache_salt",
    "keep_alive",
    "metadata",
    "parallel_tool_calls",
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

# Fields of OpenAI and vLLM that are not implemented, and the values at which they ask for nothing.
NEUTRAL: dict[str, list[Any]] = {
    "add_generation_prompt": [True],
    "chat_template_kwargs": [{}],
    "continue_final_message": [False],
    "echo": [False],
    "frequency_penalty": [0],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "ignore_eos": [False],
    "include_stop_str_in_output": [False],
    "length_penalty": [1],
    "min_p": [0],
    "min_tokens": [0],
    "modalities": [["text"]],
    "presence_penalty": [0],
    "priority": [0],
    "reasoning_effort": ["none"],
    "repetition_penalty": [1],
    "skip_special_tokens": [True],
    "stop_token_ids": [[]],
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


class _Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True)


class StreamOptions(_Strict):
    include_usage: bool | None = None


class JsonSchema(_Strict):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Strict):
    # Some servers take a schema beside the type. Ignoring it would give an answer that does not match it.
    model_config = pydantic.ConfigDict(extra="forbid")

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Body(_Strict):
    """What both endpoints take. Prompts, stop strings and constraints are checked by the code that `LLM` uses."""

    is_chat: ClassVar[bool]

    model: str = ""
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=MAX_SERVED_ANSWERS)
    best_of: int | None = None
    stop: Any = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    regex: str | None = None
    json_schema: dict[str, Any] | None = None
    choices: list[Any] | None = None
    _options: dict[str, Any] = pydantic.PrivateAttr()

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of `Engine.add` that the request sets."""
        gen_length = self.max_completion_tokens or self.max_tokens
        return self._options | ({"gen_length": gen_length} if gen_length else {})

    @property
    def prompts(self) -> list[Any]:
        raise NotImplementedError

    @property
    def wants_logprobs(self) -> bool:
        raise NotImplementedError

    def constraint(self) -> dict[str, Any]:
        """The keywords of `Constraint`: none, or one."""
        asked = [("regex", self.regex), ("json_schema", self.json_schema), ("choices", self.choices)]
        form = self.response_format
        if form.type == "json_object":
            asked.append(("json_schema", {"type": "object"}))
        if form.type == "json_schema" and form.json_schema is None:
            raise ApiError(400, "response_format of type json_schema needs json_schema.schema", "response_format")
        if form.json_schema is not None:
            if form.type != "json_schema":
                raise ApiError(400, "a response_format with a json_schema must have that type", "response_format")
            asked.append(("json_schema", form.json_schema.definition))
        asked = [(name, value) for name, value in asked if value is not None]
        if len(asked) > 1:
            raise ApiError(400, "give only one of response_format, regex, json_schema and choices")
        return dict(asked)


class ChatBody(Body):
    is_chat = True

    messages: Any
    logprobs: bool = False

    @property
    def prompts(self) -> list[Any]:
        return [self.messages]

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs


class CompletionBody(Body):
    is_chat = False

    prompt: Any
    # OpenAI counts the likeliest alternatives here. Only the chosen token's log-probability is kept.
    logprobs: Annotated[int, Field(ge=0, le=1)] | bool = False

    @property
    def prompts(self) -> list[Any]:
        """Each is text, or a list of token ids."""
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        return self.prompt if several else [self.prompt]

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not False


SomeBody = TypeVar("SomeBody", bound=Body)


def read_body(kind: type[SomeBody], data: bytes) -> SomeBody:
    fields = parse_json(data, "the request body")
    if not isinstance(fields, dict):
        raise ApiError(400, "the request body must be a JSON object")
    # Clients send null for a field that they leave unset.
    fields = {name: value for name, value in fields.items() if value is not None and name not in IGNORED}
    for name, value in fields.items():
        if name in NEUTRAL and value not in NEUTRAL[name]:
            raise ApiError(400, f"{name} is not supported; leave it out", name, "unsupported_parameter")
        if name in OTHER_NAMES:
            raise ApiError(400, f"{name} is called {OTHER_NAMES[name]} here", name, "unknown_parameter")
        if name not in NEUTRAL and name not in REMOTE_OPTIONS and name not in kind.model_fields:
            message = str(unknown("field", name[:100], [*kind.model_fields, *REMOTE_OPTIONS]))
            raise ApiError(400, message, name[:100], "unknown_parameter")
    try:
        body = kind.model_validate(fields)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        # The last part of a location inside a union names a type, and no field.
        name = ".".join(str(part) for part in first["loc"] if str(part).isidentifier())
        raise ApiError(400, f"{name}: {first['msg']}", name) from None
    body._options = {name: _read_option(name, value) for name, value in fields.items() if name in REMOTE_OPTIONS}
    if body.best_of not in (None, 1, body.n):
        raise ApiError(400, "best_of is not supported; leave it out", "best_of", "unsupported_parameter")
    if len(body.prompts) * body.n > MAX_SERVED_ANSWERS:
        raise ApiError(400, f"a request is limited to {MAX_SERVED_ANSWERS} answers: n times the prompts", "n")
    return body


def _read_option(name: str, value: Any) -> Any:
    if name == "seed" and type(value) is int and value < 0:
        value %= 2**64  # OpenAI's seeds are signed
    if name == "top_k" and value in (0, -1):
        value = None  # vLLM's two ways to turn it off
    with blaming(name):
        if isinstance(value, str | list) and len(value) > MAX_SERVED_LIST:
            raise ValueError(f"{name} is limited to a length of {MAX_SERVED_LIST:,}")
        value = REMOTE_OPTIONS[name].check(value)
        if name == "block_length" and value > MAX_SERVED_BLOCK_LENGTH:
            raise ValueError(f"block_length must be at most {MAX_SERVED_BLOCK_LENGTH}, not {value}")
        if name == "policy":
            if not isinstance(value, str):
                raise ValueError("policy must be a string, such as 'threshold:threshold=0.9'")
            # A request may name only a built-in policy. It must never cause an import.
            value = policies.resolve(value, imports=False)
    return value
