"""The response bodies and stream chunks of the two endpoints."""

from __future__ import annotations

import json
import time
import uuid
from collections.abc import Sequence
from typing import Any

from ..text.completion import Completion, CompletionOutput
from ..text.reply import Reply
from .logprobs import chat_logprobs, completion_logprobs
from .protocol import AnswerBody


class Writer:
    """Writes the answers to one request. Choices are numbered prompt by prompt, `n` for each."""

    def __init__(self, body: AnswerBody, model: str, completions: Sequence[Completion]) -> None:
        self.body, self.completions = body, completions
        whole, chunk = ("chat.completion", "chat.completion.chunk") if body.is_chat else ("text_completion",) * 2
        self.header = {
            "id": f"{'chatcmpl' if body.is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chunk if body.stream else whole,
            "created": int(time.time()),
            "model": model,
        }

    def whole(self) -> str:
        choices = []
        for index, completion in enumerate(self.completions):
            content = {"message": _message(completion.reply)} if self.body.is_chat else {"text": completion.text}
            choices.append(self._choice(index, content, completion.output))
        return json.dumps(self.header | {"choices": choices, "usage": self._usage()} | self._chat_prompt())

    def opening(self, index: int) -> str:
        """A chat stream names the role in a chunk of its own."""
        if not self.body.is_chat:
            return ""
        choice = self._choice(index, {"delta": {"role": "assistant", "content": "", "refusal": None}}, None)
        return self._chunk([choice], {} if index else self._chat_prompt())

    def piece(self, index: int, sent: Reply, reply: Reply, output: CompletionOutput | None) -> str:
        """What `reply` has beyond `sent`. An answer's last piece comes with its `output`."""
        text = reply.text[len(sent.text) :]
        if not self.body.is_chat:
            return self._chunk([self._choice(index, {"text": text}, output)])
        deltas: list[dict[str, Any]] = []
        if reasoning := (reply.reasoning or "")[len(sent.reasoning or "") :]:
            deltas.append({"reasoning_content": reasoning})
        if text:
            deltas.append({"content": text})
        for number in range(len(sent.tool_calls), len(reply.tool_calls)):
            deltas.append({"tool_calls": [{"index": number, **reply.tool_calls[number]}]})
        if output is not None and not (deltas and "content" in deltas[-1]):
            deltas.append({"content": ""})
        chunks = zip(deltas, [*[None] * (len(deltas) - 1), output], strict=False)
        return "".join(self._chunk([self._choice(index, {"delta": delta}, end)]) for delta, end in chunks)

    def closing(self) -> str:
        usage = self._chunk([], {"usage": self._usage()}) if self.body.stream_options.include_usage else ""
        return f"{usage}data: [DONE]\n\n"

    def _chunk(self, choices: list[dict[str, Any]], more: dict[str, Any] | None = None) -> str:
        uncounted = {"usage": None} if self.body.stream_options.include_usage else {}
        return event(self.header | {"choices": choices} | uncounted | (more or {}))

    def _choice(self, index: int, content: dict[str, Any], output: CompletionOutput | None) -> dict[str, Any]:
        choice = {"index": index, **content, "logprobs": None, "finish_reason": None}
        if output is None:
            return choice
        choice |= {"finish_reason": output.finish_reason, "truncated": output.truncated}
        if self.body.wants_logprobs:
            write = chat_logprobs if self.body.is_chat else completion_logprobs
            choice["logprobs"] = write(output, self.completions[index].detokenizer)
        if self.body.return_token_ids:
            choice["token_ids"] = output.token_ids
            choice |= {} if self.body.is_chat else {"prompt_token_ids": output.prompt_token_ids}
        return choice

    def _chat_prompt(self) -> dict[str, Any]:
        """A chat has one prompt, so vLLM puts its ids beside the choices."""
        wanted = self.body.return_token_ids and self.body.is_chat
        return {"prompt_token_ids": self.completions[0].prompt.ids} if wanted else {}

    def _usage(self) -> dict[str, Any]:
        n, outputs = self.body.n, [each.output for each in self.completions if each.output is not None]
        prompt = sum(each.prompt.length for each in self.completions[::n])
        completion = sum(len(output.token_ids) for output in outputs)
        # A prompt counts once for its `n` samples, so it counts as cached only as far as none of them computed it.
        samples = [outputs[first : first + n] for first in range(0, len(outputs), n)]
        cached = sum(min(output.cached_tokens for output in own) for own in samples)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def _message(reply: Reply) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": reply.text, "refusal": None}
    if reply.reasoning is not None:
        message["reasoning_content"] = reply.reasoning
    if reply.tool_calls:
        message |= {"content": reply.text or None, "tool_calls": reply.tool_calls}
    return message


def event(data: dict[str, Any]) -> str:
    """One server-sent event."""
    return f"data: {json.dumps(data)}\n\n"
