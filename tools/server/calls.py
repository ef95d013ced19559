"""Admits calls, submits them to the engine, and ends the open ones at shutdown."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from ..engine.engine import Engine
from ..engine.loading import SEQUENCES
from ..wire import ApiError, Call


class Calls:
    """Tracks the open calls. Only the event loop's thread may use it."""

    def __init__(self, engine: Engine, queue: int) -> None:
        self.limit = SEQUENCES + queue
        self._engine = engine
        self._open: dict[Call, asyncio.Event] = {}
        self._interruptible: set[asyncio.Timeout] = set()
        self._closed = False

    def close(self) -> None:
        """End every call with a 503, whether it is being uploaded, checked or answered."""
        self._closed = True
        for block in self._interruptible:
            block.reschedule(0)
        for call, news in self._open.items():
            for request in call.requests:
                request.fail(_shutting_down())
            news.set()

    def check_room(self) -> None:
        """Raise a 429 if the queue is full. A call is let in whole, however many choices it has."""
        if self._closed:
            raise _shutting_down()
        if sum(map(_places, self._open)) >= self.limit:
            raise ApiError("the queue is full: try again soon, or raise --queue", 429, code="queue_full")

    @asynccontextmanager
    async def until_closed(self) -> AsyncIterator[None]:
        """Interrupt the block with a 503 when the server shuts down."""
        if self._closed:
            raise _shutting_down()
        try:
            async with asyncio.timeout(None) as block:
                self._interruptible.add(block)
                try:
                    yield
                finally:
                    self._interruptible.remove(block)
        except TimeoutError:
            raise _shutting_down() from None

    @contextmanager
    def running(self, call: Call) -> Iterator[asyncio.Event]:
        """Submit the call, and cancel what is left of it on leaving. The event is set when it has news."""
        self.check_room()
        loop = asyncio.get_running_loop()
        self._open[call] = news = asyncio.Event()

        def notify() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(news.set)

        try:
            self._engine.submit(call.requests, notify, streaming=call.wants_chunks)
            yield news
        finally:
            call.cancel()
            del self._open[call]
            if failure := next((request.failure for request in call.requests if request.failure), None):
                logging.getLogger("tritspec").error("a step failed", exc_info=failure)


def _places(call: Call) -> int:
    """Count a call's places in the queue: at least one until it is sent, and never the whole queue."""
    return min(max(1, sum(not request.done for request in call.requests)), SEQUENCES)


def _shutting_down() -> ApiError:
    return ApiError("the server is shutting down", 503)
