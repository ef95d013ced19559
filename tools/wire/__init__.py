"""Reads and writes the requests and responses of each API, without HTTP, for the server and batch jobs.

    engine = engine_of(llm)                          # from tools.engine.llm
    call = prepare(engine, CHAT, body, model="name") # or another of ROUTES; raises ApiError
    for call in engine.as_finished([call, ...]):     # each as it finishes
        call.response()                              # the body; raises ApiError if a request failed

Each API has a folder. It translates a body into a `Query`, and has a `Call` that writes its responses.

`prepare` only checks, tokenizes and compiles: it submits nothing, and any thread may call it. A `Call` has
one engine request for each choice. `Engine.as_finished` takes any objects that have `requests`, reads only a
little ahead, and gives back one with no requests at once. A caller with a loop of its own uses
`Engine.submit`, `Call.done` and, to stream, `Call.events`.

An `ApiError` is a `tritspec.Error` with a `status`, and `error_body` gives it the shape of a route's API.
`parse_json` raises one for bytes that are not a JSON object.
"""

from .anthropic.request import count_tokens
from .errors import ApiError
from .output.call import Call
from .parsing import Json, parse_json
from .routes import (
    CHAT,
    COMPLETIONS,
    COUNT_TOKENS,
    INFILL,
    MESSAGES,
    RESPONSES,
    ROUTES,
    error_body,
    prepare,
    server_defaults,
)

__all__ = [
    "CHAT",
    "COMPLETIONS",
    "COUNT_TOKENS",
    "INFILL",
    "MESSAGES",
    "RESPONSES",
    "ROUTES",
    "ApiError",
    "Call",
    "Json",
    "count_tokens",
    "error_body",
    "parse_json",
    "prepare",
    "server_defaults",
]
