"""The response bodies and stream chunks of the two endpoints."""

from __future__ import annotations

import itertools
import json
import time
import uuid
from collections.abc import Sequence
from typing import Any

from ..text.completion import CompletionOutput
from ..text.settled import SettledText
from ..utils.text import Detokenizer
from .protocol import Body

# JSON has no infinity. OpenAI writes this number for a token that is too unlikely.
LEAST_LOGPROB = -9999.0


class Reply:
    """Writes the answers to one request. Choices are numbered prompt by prompt, `n` for each."""

    def __init__(self, body: Body, model: str, detokenizer: Detokenizer) -> None:
        self.body, self.detokenizer = body, detokenizer
        whole, chunk = ("chat.completion", "chat.completion.chunk") if body.is_chat else ("text_completion",) * 2
        self.header = {
            "id": f"{'chatcmpl' if body.is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chunk if body.stream else whole,
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, outputs: Sequence[CompletionOutput]) -> dict[str, Any]:
        choices = [self._choice(index, output.text, output) for index, output in enumerate(outputs)]
        return self.header | {"choices": choices, "usage": self._usage(outputs)}

    def opening(self, index: int) -> str:
        """A chat stream names the role in a chunk of its own."""
        choice = self._choice(index, "", None) | {"delta": {"role": "assistant", "content": ""}}
        return self._chunk([choice]) if self.body.is_chat else ""

    def piece(self, index: int, text: str, output: CompletionOutput | None) -> str:
        """An answer's last piece comes with its `output`."""
        return self._chunk([self._choice(index, text, output)])

    def closing(self, outputs: Sequence[CompletionOutput]) -> str:
        usage = self._chunk([], self._usage(outputs)) if self.body.stream_options.include_usage else ""
        return f"{usage}data: [DONE]\n\n"

    def _chunk(self, choices: list[dict[str, Any]], usage: dict[str, Any] | None = None) -> str:
        counted = {"usage": usage} if self.body.stream_options.include_usage else {}
        return event(self.header | {"choices": choices} | counted)

    def _choice(self, index: int, text: str, output: CompletionOutput | None) -> dict[str, Any]:
        content: dict[str, Any] = {"text": text}
        if self.body.is_chat and self.body.stream:
            content = {"delta": {"content": text}}
        elif self.body.is_chat:
            content = {"message": {"role": "assistant", "content": text}}
        logprobs = self._logprobs(output) if output and self.body.wants_logprobs else None
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": output and output.finish_reason}

    def _logprobs(self, output: CompletionOutput) -> dict[str, Any]:
        tokens = self._token_texts(output.token_ids)
        logprobs = [max(logprob, LEAST_LOGPROB) for logprob in output.logprobs]
        if not self.body.is_chat:
            offsets = [0, *itertools.accumulate(map(len, tokens))][:-1]
            # OpenAI always lists the chosen token among the alternatives, so clients expect an entry for each.
            chosen = [{token: logprob} for token, logprob in zip(tokens, logprobs, strict=True)]
            return {"tokens": tokens, "token_logprobs": logprobs, "text_offset": offsets, "top_logprobs": chosen}
        content = [
            {"token": token, "logprob": logprob, "bytes": list(token.encode()), "top_logprobs": []}
            for token, logprob in zip(tokens, logprobs, strict=True)
        ]
        return {"content": content}

    def _token_texts(self, ids: list[int]) -> list[str]:
        """What each token adds to the text. A character that spans tokens goes to the last of them."""
        settled, ends = SettledText(self.detokenizer, ()), [0]
        for count in range(1, len(ids) + 1):
            settled.update(ids[:count], last=count == len(ids))
            ends.append(len(settled.text))
        return [settled.text[start:end] for start, end in itertools.pairwise(ends)]

    def _usage(self, outputs: Sequence[CompletionOutput]) -> dict[str, Any]:
        prompt = sum(len(output.prompt_token_ids) for output in outputs[:: self.body.n])
        completion = sum(len(output.token_ids) for output in outputs)
        # A prompt counts once for its `n` samples, so it counts as cached only as far as none of them computed it.
        samples = [outputs[first : first + self.body.n] for first in range(0, len(outputs), self.body.n)]
        cached = sum(min(output.cached_tokens for output in own) for own in samples)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def event(data: dict[str, Any]) -> str:
    """One server-sent event."""
    return f"data: {json.dumps(data)}\n\n"
