"""The routes."""

import asyncio
import hmac
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ..engine.engine import Engine
from ..wire import CHAT, COMPLETIONS, ApiError, Json, parse_json, prepare
from . import tokens
from .metrics import Metrics
from .reply import Reply, json_response
from .stepper import Stepper

MAX_BODY = 16 << 20  # bytes
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}

Result = TypeVar("Result")


def create_app(engine: Engine, stepper: Stepper, name: str, api_key: str | None) -> FastAPI:
    """Bodies are read by `wire`, not by FastAPI's models, so that a batch job accepts just the same."""
    metrics = Metrics(engine)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "tritspec"}
    card["max_model_len"] = engine.context

    async def authorize(request: Request) -> None:
        if api_key is not None:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode(), api_key.encode()):
                raise ApiError(
                    "the API key is wrong or missing: send it as a bearer token", 401, None, "invalid_api_key"
                )

    app, routes = FastAPI(openapi_url=None), APIRouter(dependencies=[Depends(authorize)])

    async def complete(url: str, request: Request) -> Response:
        stepper.check_room()  # before the work of tokenizing
        return Reply(await _with_body(request, partial(prepare, engine, url, model=name)), stepper, metrics)

    @routes.post(CHAT)
    async def chat_completions(request: Request) -> Response:
        return await complete(CHAT, request)

    @routes.post(COMPLETIONS)
    async def completions(request: Request) -> Response:
        return await complete(COMPLETIONS, request)

    @routes.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @routes.get("/v1/models/{model:path}")
    async def one_model(model: str) -> Response:
        if model != name:
            raise ApiError(f"this server has only the model {name!r}", 404, "model", "model_not_found")
        return json_response(card)

    @routes.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return json_response(await _with_body(request, partial(tokens.tokenize, engine)))

    @routes.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return json_response(await _with_body(request, partial(tokens.detokenize, engine)))

    @routes.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return json_response(tokens.tokenizer_info(engine))

    @routes.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            headers = dict(error.headers or {})
            error = ApiError(f"{error.detail}: {request.method} {request.url.path:.80}", error.status_code)
        else:
            error = error if isinstance(error, ApiError) else ApiError("the server failed: see its log", 500)
            headers = _HEADERS.get(error.status, {})
        metrics.refusals.labels(error.status).inc()
        return json_response(error.body, error.status, headers)

    for kind in ApiError, HTTPException, Exception:
        app.add_exception_handler(kind, refuse)
    app.include_router(routes)
    return app


async def _with_body(request: Request, use: Callable[[Json], Result]) -> Result:
    """Parsing and tokenizing run beside the event loop, so that streams keep flowing."""
    body, stated = bytearray(), int(request.headers.get("content-length", 0))
    try:
        if stated <= MAX_BODY:
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY:
                    break
    except ClientDisconnect:
        raise ApiError("the client left before it had sent the body") from None
    if max(stated, len(body)) > MAX_BODY:
        raise ApiError(f"the body is larger than {MAX_BODY >> 20} MiB: send less at once", 413)
    return await asyncio.to_thread(lambda: use(parse_json(bytes(body))))
