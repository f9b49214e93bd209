"""Errors in OpenAI's form."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from fastapi import Response

# A message may quote what the client sent, which can be as long as the body.
LONGEST_MESSAGE = 600
# A refusal that opens with one of these fields is about it, wherever it was raised.
_OWN_SUBJECT = re.compile(r"(tools|tool_choice|suffix|stop_token_ids)\b")


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = "server_error" if self.status >= 500 else kinds.get(self.status, "invalid_request_error")
        return {"error": {"message": _shorten(str(self)), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return json_response(self.body(), self.status, headers)


def refusal(error: ValueError, param: str | None = None) -> ApiError:
    """Status 400, in the words of the HTTP API."""
    message = str(error).replace("gen_length", "max_tokens")
    subject = _OWN_SUBJECT.match(message)
    return ApiError(400, message, subject[0] if subject else param)


@contextlib.contextmanager
def blaming(param: str) -> Iterator[None]:
    """Turns a ValueError into status 400 that names this field of the request."""
    try:
        yield
    except ValueError as error:
        raise refusal(error, param) from None


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    # json.dumps escapes a lone surrogate, on which FastAPI's own encoder would raise.
    return Response(json.dumps(body), status, headers, "application/json")


def _shorten(message: str) -> str:
    half = LONGEST_MESSAGE // 2
    return message if len(message) <= LONGEST_MESSAGE else f"{message[:half]} ... {message[-half:]}"
