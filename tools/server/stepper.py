"""The calls that wait in the event loop for the engine."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from ..engine.engine import Engine
from ..engine.loading import SEQUENCES
from ..wire import ApiError, Call


class Stepper:
    """Its methods are for the event loop's thread."""

    def __init__(self, engine: Engine, queue: int) -> None:
        self._engine, self._limit = engine, SEQUENCES + queue
        self._calls: set[Call] = set()
        self._closed = False

    async def close(self) -> None:
        """End every call, and wait for the engine to stop."""
        self._closed = True
        for call in self._calls:
            for request in call.requests:
                request.fail(_shutting_down())
        await asyncio.to_thread(self._engine.close)

    def check_room(self) -> None:
        """A call with many choices is let in whole, or it might never be."""
        if self._closed:
            raise _shutting_down()
        if sum(not request.done for call in self._calls for request in call.requests) >= self._limit:
            raise ApiError("the queue is full: try again soon, or raise --queue", 429, code="queue_full")

    @contextmanager
    def running(self, call: Call) -> Iterator[asyncio.Event]:
        """Submit the call, and cancel what is left of it on leaving. The event is set when it has news."""
        self.check_room()
        news, loop = asyncio.Event(), asyncio.get_running_loop()
        self._calls.add(call)
        try:
            self._engine.submit(call.requests, lambda: loop.call_soon_threadsafe(news.set), call.stream)
            yield news
        finally:
            call.cancel()
            self._calls.remove(call)
            if failure := next((request.failure for request in call.requests if request.failure), None):
                logging.getLogger("tritspec").error("a step failed", exc_info=failure)


def _shutting_down() -> ApiError:
    return ApiError("the server is shutting down", 503)
