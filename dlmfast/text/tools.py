"""Tools and their calls: OpenAI's form, the form in a model's text, and the grammar that guarantees one."""

from __future__ import annotations

import json
import re
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ..automata import grammar
from ..utils.checks import one_of
from ..utils.files import parse_json
from ..utils.limits import MAX_TOOLS

# The form of Hermes and Qwen, from which most diffusion models with tools descend.
OPEN, CLOSE = "<tool_call>", "</tool_call>"

# A call's JSON reaches to the first "<" outside a string, since a string may hold the closing tag.
_JSON = re.compile(r'(?:"(?:[^"\\\n]|\\.)*"|[^"<\\])*')
_UNCLOSED_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*\\?')


@dataclass(frozen=True)
class ToolChoice:
    """The calls that an answer may hold."""

    parameters: Mapping[str, Any]  # the schema of each tool's arguments, by its name
    required: bool
    parallel: bool

    def grammar(self) -> grammar.Grammar:
        """One call, or several if they may be parallel."""
        gap = grammar.from_arguments(regex=r"\n?")
        bodies = [
            grammar.sequence(
                grammar.literal(f'{{"name": {_to_json(name)}, "arguments": '),
                grammar.named(f"the parameters of the tool {name!r}", grammar.from_arguments(json_schema=schema)),
            )
            for name, schema in self.parameters.items()
        ]
        call = grammar.sequence(
            grammar.literal(OPEN), gap, grammar.either(*bodies), grammar.literal("}"), gap, grammar.literal(CLOSE)
        )
        return grammar.sequence(call, grammar.repeat(grammar.sequence(gap, call))) if self.parallel else call


def read_tools(tools: Any) -> list[dict[str, Any]]:
    if not isinstance(tools, list | tuple | None):
        raise ValueError('tools must be a list of {"type": "function", "function": {"name": ..., "parameters": ...}}')
    if len(tools or ()) > MAX_TOOLS:
        raise ValueError(f"tools is limited to {MAX_TOOLS} entries")
    read: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(tools or ()):
        function = _function_of(f"tools[{index}]", tool)
        if not isinstance(function.get("parameters"), Mapping | None):
            raise ValueError(f"tools[{index}] must have a JSON schema, which is an object, as its parameters")
        if function["name"] in read:
            raise ValueError(f"tools has two named {function['name']!r}")
        read[function["name"]] = {"type": "function", "function": function}
    return list(read.values())


def read_tool_choice(tools: list[dict[str, Any]], choice: Any, parallel: bool) -> ToolChoice | None:
    """None if no tool may be called."""
    schemas = {tool["function"]["name"]: _schema_of(tool["function"]) for tool in tools}
    mode, chosen = "auto" if choice is None else choice, tools
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        allowed = choice.get("allowed_tools")
        if not isinstance(allowed, Mapping) or not isinstance(allowed.get("tools"), list | tuple):
            raise ValueError('tool_choice of this type needs "allowed_tools": {"mode": ..., "tools": [...]}')
        mode, chosen = allowed.get("mode"), allowed["tools"]
    elif isinstance(choice, Mapping):
        mode, chosen, parallel = "required", [dict(choice)], False
    if mode not in ("auto", "none", "required"):
        raise ValueError(
            'tool_choice must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}'
        )
    names = [_function_of("tool_choice", each)["name"] for each in chosen]
    if mode == "required" and not (names and tools):
        raise ValueError("tool_choice asks for a call, but there are no tools")
    for name in names:
        if name not in schemas:
            raise ValueError(f"tool_choice names {name!r}, which is not among the tools: {', '.join(schemas)}")
    if mode == "none" or not names:
        return None
    return ToolChoice({name: schemas[name] for name in names}, mode == "required", parallel)


def read_past_calls(where: str, calls: Any) -> list[dict[str, Any]]:
    """A message's `tool_calls`. OpenAI has the arguments as JSON text, and chat templates take them parsed."""
    if not isinstance(calls, list | tuple):
        raise ValueError(f"the tool_calls of {where} must be a list")
    read = []
    for index, call in enumerate(calls):
        function = _function_of(place := f"{where}.tool_calls[{index}]", call)
        arguments = function.get("arguments") or {}
        arguments = parse_json(arguments, f"the arguments of {place}") if isinstance(arguments, str) else arguments
        read.append({**call, "type": "function", "function": function | {"arguments": arguments}})
    return read


def describe_tools(tools: list[dict[str, Any]]) -> str:
    """What a model is told, if its template has no place for tools."""
    listed = "\n".join(map(_to_json, tools))
    example = f'{OPEN}\n{{"name": ..., "arguments": {{...}}}}\n{CLOSE}'
    return f"You can use these tools:\n<tools>\n{listed}\n</tools>\nTo call one, write:\n{example}"


def write_call(call: Mapping[str, Any]) -> str:
    function = call["function"]
    return f"{OPEN}\n{_to_json({'name': function['name'], 'arguments': function['arguments']})}\n{CLOSE}"


def find_call_end(text: str, start: int) -> int | None:
    """Where `CLOSE` stands for a call whose JSON begins at `start`. -1 if it never can, and None if it may yet."""
    found = _JSON.match(text, start)
    assert found is not None
    end = found.end()
    if text.startswith(CLOSE, end):
        return end
    return None if CLOSE.startswith(text[end:]) or _UNCLOSED_STRING.fullmatch(text, end) else -1


def parse_call(written: str, names: Collection[str]) -> dict[str, Any] | None:
    """OpenAI's form of the JSON between a call's tags, or None if that is no call of one of these tools."""
    # Python's `int` refuses very many digits. Only the text is kept, so a rounded value does no harm.
    decoder = json.JSONDecoder(parse_int=float, parse_constant=lambda name: one_of("number", name, ()))
    try:
        call = decoder.decode(written)
        if not isinstance(call, dict) or call.get("name") not in list(names):
            return None
        arguments = "{}" if call.keys() == {"name"} else call.get("arguments")
        # The model's own text is passed on: written again, 1e999 would become Infinity, which is not JSON.
        for key in re.finditer(r'"arguments"\s*:\s*', written) if isinstance(arguments, dict) else ():
            value, end = decoder.raw_decode(written, key.end())
            arguments = written[key.end() : end] if value == arguments else arguments
        if not isinstance(arguments, str) or not isinstance(decoder.decode(arguments), dict):
            return None
    except (ValueError, RecursionError):
        return None
    function = {"name": call["name"], "arguments": arguments}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}


def _function_of(where: str, value: Any) -> dict[str, Any]:
    is_function = isinstance(value, Mapping) and value.get("type", "function") == "function"
    function = value.get("function") if is_function else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        raise ValueError(f'{where} must be {{"type": "function", "function": {{"name": ...}}}}')
    return {key: each for key, each in function.items() if each is not None}


def _schema_of(function: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments are always an object. A function without parameters takes an empty one."""
    schema = {**(function.get("parameters") or {"properties": {}}), "type": "object"}
    rules = {key: value for key, value in schema.items() if key not in ("title", "description") and value != []}
    return {"const": {}} if rules == {"type": "object", "properties": {}} else schema


def _to_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise ValueError(f"tools and their calls must be JSON: {error}") from None
