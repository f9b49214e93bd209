"""Checks a conversation in OpenAI's form, and writes it out with the model's chat template."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from ..utils.checks import one_of
from .tools import describe_tools, read_past_calls, write_call

Message = dict[str, Any]
# From messages and the keywords of `apply_chat_template` to text. It raises ValueError if the template does.
Render = Callable[..., str]

# OpenAI's newer models call the system message "developer". Chat templates know only the older name.
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}

# A template that knows of calls shows both of these words. Some insist on an id of nine characters.
_WORDS = ("some_argument", "some_result")
_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {_WORDS[0]: 1}}}
_PROBE: list[Message] = [
    {"role": "user", "content": "?"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": _WORDS[1], "tool_call_id": _CALL["id"], "name": "f"},
]


def read_messages(messages: Any) -> list[Message]:
    """Each content becomes a string. Other fields, such as `name`, stay for the template to use."""
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError('messages must be a non-empty list, such as [{"role": "user", "content": "Hello"}]')
    return [_read_message(f"messages[{index}]", message) for index, message in enumerate(messages)]


def write_conversation(render: Render, messages: list[Message], tools: list[dict[str, Any]], continued: bool) -> str:
    """Tools, calls and results that the template would drop are written into the messages' text."""
    listed = {"tools": tools} if tools else {}
    if any(each["role"] == "tool" or "tool_calls" in each for each in messages):
        probed = _try(render, _PROBE, **listed)
        messages = messages if all(word in probed for word in _WORDS) else _with_calls_as_text(messages)
    # The cut after the last message may also cut what a template writes there, so it is part of every attempt.
    ending = {"continue_final_message": True} if continued else {}
    if not tools:
        return render(messages, **ending)
    rendered = _try(render, messages, **listed, **ending)
    if rendered and rendered != _try(render, messages, **ending):
        return rendered
    description, first = describe_tools(tools), messages[0]
    if first["role"] == "system":
        told = [first | {"content": f"{first['content']}\n\n{description}"}, *messages[1:]]
    else:
        told = [{"role": "system", "content": description}, *messages]
    if description in (rendered := _try(render, told, **ending)):
        return rendered
    # This template has no system message either.
    at = next((i for i, each in enumerate(messages) if each["role"] == "user"), 0)
    opened = messages[at] | {"content": f"{description}\n\n{messages[at]['content']}"}
    return render([*messages[:at], opened, *messages[at + 1 :]], **ending)


def _try(render: Render, messages: list[Message], **keywords: Any) -> str:
    """Nothing, if the template refuses."""
    with contextlib.suppress(ValueError):
        return render(messages, **keywords)
    return ""


def _with_calls_as_text(messages: list[Message]) -> list[Message]:
    """Calls go into the assistant's text. Results that follow each other become one message of the user."""
    written: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            before = f"{written.pop()['content']}\n" if index and messages[index - 1]["role"] == "tool" else ""
            written.append({"role": "user", "content": before + result})
        else:
            written.append(own := dict(message))
            own["content"] = "\n".join(filter(None, [own["content"], *map(write_call, own.pop("tool_calls", ()))]))
    return written


def _read_message(name: str, message: Any) -> Message:
    if not isinstance(message, Mapping):
        raise ValueError(f"{name} must have a role and a content, and is a {type(message).__name__}")
    one_of(f"role in {name}", message.get("role"), ROLES)
    for key in ("function_call", "audio"):
        if message.get(key):
            raise ValueError(f"{name} has {key}, which is not supported")
    read = {key: value for key, value in message.items() if value is not None} | {"role": ROLES[message["role"]]}
    if calls := read.pop("tool_calls", None):
        if read["role"] != "assistant":
            raise ValueError(f"{name} has tool_calls, which only a message of the assistant can have")
        read["tool_calls"] = read_past_calls(name, calls)
    # An answer of only calls or reasoning comes back with no content.
    content = read.get("content", "" if calls or read.keys() & {"reasoning", "reasoning_content"} else None)
    if isinstance(content, list | tuple):
        content = "\n".join(_read_part(name, part) for part in content)
    if not isinstance(content, str):
        raise ValueError(f"the content of {name} must be a string or a list of text parts")
    return read | {"content": content}


def _read_part(name: str, part: Any) -> str:
    if not isinstance(part, Mapping) or part.get("type") != "text" or not isinstance(part.get("text"), str):
        raise ValueError(f'the model reads only text, so each part of {name} must be {{"type": "text", "text": ...}}')
    return part["text"]
