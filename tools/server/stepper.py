"""The thread that steps the engine, and the calls that wait for it in the event loop."""

import asyncio
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ..engine.engine import Engine
from ..engine.loading import SEQUENCES
from ..wire import ApiError, Call


class Stepper:
    """Its methods are for the event loop's thread."""

    def __init__(self, engine: Engine, queue: int) -> None:
        self._engine, self._limit = engine, SEQUENCES + queue
        self._calls: dict[Call, asyncio.Event] = {}
        self._work, self._closed = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="tritspec steps", daemon=True)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    async def close(self) -> None:
        """End every call, and wait for the step that is under way."""
        self._fail_all(_shutting_down())
        self._closed = True
        self._work.set()
        await asyncio.to_thread(self._thread.join)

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
        self._calls[call] = news = asyncio.Event()
        try:
            self._engine.submit(call.requests)
            self._work.set()
            yield news
        finally:
            call.cancel()
            del self._calls[call]

    def _run(self) -> None:
        while self._work.wait():
            self._work.clear()
            closed = self._closed
            while not self._engine.scheduler.idle:  # cancelled requests leave the scheduler in a step too
                self._step()
            if closed:
                return

    def _step(self) -> None:
        try:
            self._engine.step()
        except Exception:  # such as a lack of memory. The scheduler has rolled the step back.
            logging.getLogger("tritspec").exception("a step failed")
            self._fail_all(ApiError("a step of the model failed: see the server's log", 500))
        for call, news in self._calls.copy().items():
            if call.done or (call.stream and any(request.chunks for request in call.requests)):
                self._loop.call_soon_threadsafe(news.set)

    def _fail_all(self, error: ApiError) -> None:
        for call in self._calls.copy():
            for request in call.requests:
                request.fail(error)


def _shutting_down() -> ApiError:
    return ApiError("the server is shutting down", 503)
