"""Send a call's answer, whole or as server-sent events, for as long as its client stays."""

import asyncio
import json
from collections.abc import AsyncIterator

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from ..wire import ApiError, Call, Json
from .metrics import Metrics
from .stepper import Stepper


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_encoded(body), status, headers, "application/json")


class Reply(Response):
    """The call is submitted only when this is sent, so that one `with` covers its whole life."""

    def __init__(self, call: Call, stepper: Stepper, metrics: Metrics) -> None:
        super().__init__()
        self._call, self._stepper, self._metrics = call, stepper, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = self._call
        with self._stepper.running(call) as news, self._metrics.counting(call):
            # Starlette notices that a client has gone only when it writes, and a waiting call writes nothing.
            leaving = asyncio.create_task(self._cancel_on_disconnect(receive, news))
            try:
                if call.stream:
                    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
                    events = StreamingResponse(self._events(news), 200, headers, "text/event-stream")
                    await events.stream_response(send)
                    return
                while not call.done:
                    await news.wait()
                    news.clear()
                if not leaving.done():
                    response = await asyncio.to_thread(lambda: json_response(call.response()))
                    await response(scope, receive, send)
            finally:
                leaving.cancel()

    async def _cancel_on_disconnect(self, receive: Receive, news: asyncio.Event) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._call.cancel()
        news.set()

    async def _events(self, news: asyncio.Event) -> AsyncIterator[str]:
        try:
            while True:
                news.clear()
                events, last = self._call.events()
                if events:
                    yield "".join(f"data: {_encoded(event)}\n\n" for event in events)
                if last:
                    break
                await news.wait()
        except ApiError as error:  # too late for a status, but clients raise this too
            yield f"data: {_encoded(error.body)}\n\n"
        yield "data: [DONE]\n\n"


def _encoded(body: Json) -> str:
    """In ASCII, so that no client can take a U+2028 for the end of a line."""
    return json.dumps(body, separators=(",", ":"))
