"""Defines the routes, and the checks that every request passes first."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from ..engine.engine import Engine
from ..wire import (
    COUNT_TOKENS,
    ROUTES,
    ApiError,
    Json,
    count_tokens,
    error_body,
    parse_json,
    prepare,
    server_defaults,
)
from . import tokens
from .access import Access, client_identity
from .calls import Calls
from .metrics import Metrics
from .pacing import Pacer
from .page.files import page_files
from .page.markdown import markdown_trees
from .reply import Reply, json_response, unless_client_leaves
from .uploads import Uploads

LARGE_BODY = 1 << 19  # bytes

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}

Result = TypeVar("Result")


def create_app(
    engine: Engine,
    calls: Calls,
    name: str,
    access: Access,
    sampling: Mapping[str, Any],
    thinking: bool | None = None,
) -> ASGIApp:
    """Build the application. The flags set `thinking`, and the values of `SamplingParams` in `sampling`."""
    metrics = Metrics(engine)
    pacer = Pacer(lambda: bool(engine.scheduler.running))
    uploads = Uploads()
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "tritspec"}
    card["max_model_len"] = engine.context

    async def authorize(request: Request) -> None:
        access.check_key(request.headers)

    app = FastAPI(openapi_url=None)
    routes = APIRouter(dependencies=[Depends(authorize)])

    async def with_body(request: Request, use: Callable[[Json], Result]) -> Result:
        """Read a body with `wire`, and not with FastAPI's models, so that a batch job accepts the same."""
        async with calls.until_closed(), uploads.body(request) as body:
            work = pacer.run(lambda: use(parse_json(body)), large=len(body) > LARGE_BODY)
            return await unless_client_leaves(work, request.receive)

    def add_generating_route(url: str) -> None:
        defaults = server_defaults(engine, url, sampling)
        to_call = partial(prepare, engine, url, model=name, defaults=defaults, thinking=thinking)

        @routes.post(url)
        async def generate(request: Request) -> Response:
            calls.check_room()  # before the work of tokenizing
            call = await with_body(request, partial(to_call, client=client_identity(request)))
            return Reply(call, calls, pacer, metrics)

    for url in ROUTES:
        add_generating_route(url)

    @routes.post(COUNT_TOKENS)
    async def count(request: Request) -> Response:
        return await with_body(request, lambda body: json_response(count_tokens(engine, body, thinking)))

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
        return await with_body(request, lambda body: json_response(tokens.tokenize(engine, body)))

    @routes.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await with_body(request, lambda body: json_response(tokens.detokenize(engine, body)))

    @routes.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return json_response(tokens.tokenizer_info(engine))

    @routes.post("/page/markdown")
    async def markdown(request: Request) -> Response:
        return await with_body(request, lambda body: json_response(markdown_trees(body)))

    @routes.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    @app.get("/v1/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    async def refuse(request: Request, error: Exception) -> Response:
        return _refusal(request.scope, error, metrics)

    async def hang_up(request: Request, error: Exception) -> Response:
        return Response(status_code=499)  # nginx's status for a client that has left; nobody receives it

    app.add_exception_handler(ClientDisconnect, hang_up)
    for kind in ApiError, HTTPException, Exception:
        app.add_exception_handler(kind, refuse)
    app.include_router(routes)
    app.include_router(page_files)
    return _guarded(app, access, metrics)


def _guarded(app: ASGIApp, access: Access, metrics: Metrics) -> ASGIApp:
    """Put the checks of Host and Origin, and then CORS, before the routes."""

    if access.origins:
        app = CORSMiddleware(app, access.origins, ["GET", "POST"], ["*"], expose_headers=["Retry-After"])

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            access.check_host(headers)
            access.check_origin(headers, port=scope["server"][1])
        except ApiError as error:
            await _refusal(scope, error, metrics)(scope, receive, send)
        else:
            await app(scope, receive, send)

    return guarded


def _refusal(scope: Scope, error: Exception, metrics: Metrics) -> Response:
    if isinstance(error, HTTPException):
        headers = dict(error.headers or {})
        error = ApiError(f"{error.detail}: {scope['method']} {scope['path']:.80}", error.status_code)
    else:
        error = error if isinstance(error, ApiError) else ApiError("the server failed: see its log", 500)
        headers = _HEADERS.get(error.status, {})
    metrics.refusals.labels(error.status).inc()
    return json_response(error_body(scope["path"], error), error.status, headers)
