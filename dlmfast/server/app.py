"""The routes, the API key, and the HTTP server's start and end."""

from __future__ import annotations

import asyncio
import hmac
import socket
import time
from collections.abc import Sequence
from types import FrameType
from typing import Any

import prometheus_client
import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from ..utils.limits import MAX_HEADER_BYTES
from .errors import ApiError, json_response
from .protocol import ChatBody, CompletionBody
from .request_log import logged
from .service import Service

ENDPOINTS = (
    "POST /v1/chat/completions, POST /v1/completions, POST /tokenize, GET /v1/models, GET /health and GET /metrics"
)
# Load balancers and Prometheus read these without a key. Every other path needs it.
OPEN_PATHS = ("/health", "/metrics")
# Longer than the 60 s for which load balancers keep an idle connection, so that they never reuse a closed one.
KEEP_ALIVE_SECONDS = 75


def build_app(service: Service, api_key: str | None, origins: Sequence[str]) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "dlmfast"}
    card |= {"max_model_len": service.max_model_len}

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await service.answer(ChatBody, request)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await service.answer(CompletionBody, request)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await service.tokenize(request)

    @app.get("/v1/models")
    @app.get("/v1/models/")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_model(name)
        return json_response(card)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        healthy = service.worker.accepting
        return json_response({"status": "ok" if healthy else "unavailable"}, 200 if healthy else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(service.worker.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def error_response(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            # The usual cause is a base URL without /v1, or a client that defaults to another of OpenAI's endpoints.
            asked = f"{request.method} {request.scope['path']}"
            error = ApiError(error.status_code, f"{error.detail}: {asked}. This server answers {ENDPOINTS}")
        return (error if isinstance(error, ApiError) else ApiError(500, "internal error")).response()

    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, error_response)
    wrapped: ASGIApp = app if api_key is None else _guarded(app, api_key)
    if origins:  # outside the guard, since a browser's preflight request carries no key
        wrapped = CORSMiddleware(wrapped, origins, allow_methods=["GET", "HEAD", "POST"], allow_headers=["*"])
    return logged(wrapped, quiet_paths=OPEN_PATHS)


def _guarded(app: ASGIApp, api_key: str) -> ASGIApp:
    """Checks the key before routing, and before any of the body is read."""
    expected = api_key.encode()

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        if scope["path"] in OPEN_PATHS or (scheme.lower() == b"bearer" and hmac.compare_digest(key.strip(), expected)):
            await app(scope, receive, send)
        else:
            error = ApiError(401, "send the API key as 'Authorization: Bearer KEY'", code="invalid_api_key")
            await error.response()(scope, receive, send)

    return guard


class Server(uvicorn.Server):
    """Runs the engine's thread for as long as it serves. `run([socket])` returns after a signal."""

    def __init__(self, service: Service, api_key: str | None, origins: Sequence[str], grace: float) -> None:
        """`grace` is how many seconds the requests in progress may go on after Ctrl-C or SIGTERM."""
        # uvicorn's access log is off because a query string could hold a prompt.
        quiet: dict[str, Any] = {"log_level": "warning", "access_log": False, "log_config": None}
        # uvicorn would prefer httptools if that were installed, and then accept headers of any size.
        parser: dict[str, Any] = {"http": "h11", "h11_max_incomplete_event_size": MAX_HEADER_BYTES}
        unused: dict[str, Any] = {"lifespan": "off", "ws": "none", "proxy_headers": False}
        app = build_app(service, api_key, origins)
        super().__init__(uvicorn.Config(app, timeout_keep_alive=KEEP_ALIVE_SECONDS, **quiet, **parser, **unused))
        self.service, self._grace = service, grace

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self.service.worker.start()
        await super().startup(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal ends the grace period. uvicorn's own handler would raise the signal again at the end."""
        if self.should_exit:
            self._grace = 0
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.service.worker.accepting = False
        deadline = asyncio.create_task(self._end_stragglers())
        await super().shutdown(sockets)
        deadline.cancel()
        self.service.close()
        self.service.worker.join()

    async def _end_stragglers(self) -> None:
        started = time.monotonic()
        while time.monotonic() - started < self._grace:
            await asyncio.sleep(0.05)
        self.service.worker.close()
        # What is still open a moment after its 503 belongs to a client that neither sends nor reads.
        await asyncio.sleep(0.5)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
