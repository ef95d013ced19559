"""Reads and writes OpenAI's requests and responses, without HTTP, for the server and batch jobs.

    engine = engine_of(llm)                          # from tools.engine.llm
    call = prepare(engine, CHAT, body, model="name") # or COMPLETIONS; raises ApiError
    for call in engine.as_finished([call, ...]):     # each as it finishes
        call.response()                              # the body; raises ApiError if a request failed

`prepare` only checks and tokenizes: it submits nothing, and any thread may call it. A `Call` has one engine
request for each choice. `Engine.as_finished` takes any objects that have `requests`, reads only a little
ahead, and gives back one with no requests at once. A caller with a loop of its own uses `Engine.submit`,
`Call.done` and, to stream, `Call.events`.

An `ApiError` is a `tritspec.Error` with a `status` and a `body` in OpenAI's shape. `parse_json` raises one
for bytes that are not a JSON object.
"""

from .call import Call
from .errors import ApiError
from .parsing import Json, parse_json
from .requests import CHAT, COMPLETIONS, prepare, server_defaults

__all__ = ["CHAT", "COMPLETIONS", "ApiError", "Call", "Json", "parse_json", "prepare", "server_defaults"]
