"""Defines what the server and batch jobs need of one call, whichever API it came by."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from ...engine.request import Request
from ...engine.results import FinishReason
from ..errors import ApiError
from ..parsing import Json
from .lazy_json import encode, encode_in_pieces, materialized


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Call(ABC):
    """Writes the output of the engine's requests as a response, or as server-sent events."""

    NAMES_EVENTS = False  # whether each event has its type on an `event:` line
    KEEP_ALIVE = ": keep-alive\n\n"
    LAST_LINES = ""

    def __init__(self, requests: Sequence[Request], stream: bool) -> None:
        self.requests = requests
        self.stream = stream
        self.wants_chunks = stream  # whether it must hear of each one as it comes

    @property
    def bulky(self) -> bool:
        """Tell whether the next events may be far longer than the output that they hold."""
        return False

    @property
    def done(self) -> bool:
        return all(request.done for request in self.requests)

    def follow(self) -> None:  # noqa: B027
        """Look at the output so far. A call with limits of its own ends its requests here."""

    def finish_reason(self, request: Request) -> FinishReason | None:
        """Return why a request ended, or None if it runs, failed or was cancelled."""
        return request.completion.finish_reason if request.completion else None

    def cancel(self) -> None:
        for request in self.requests:
            request.cancel()

    def response(self) -> Any:
        """Return the whole body, once the call is done."""
        return materialized(self.lazy_response())

    def lazy_response(self) -> Json | list[Json]:
        """Return the whole body, with iterators for its longest lists. `lazy_json` encodes it."""
        self._check(done=True)
        return self._whole()

    def events(self) -> tuple[list[Json], bool]:
        """Return a stream's new lazy events, and whether they are its last. Steps may run meanwhile."""
        done = self.done
        self._check(done)
        return self._news(done), done

    def error_events(self, error: ApiError) -> list[Json]:
        """Return the events that end a stream which has failed."""
        return [error.body]

    def framed(self, events: list[Json], lazily: bool = False) -> Iterator[str]:
        """Yield the text of the events, `lazily` in small pieces."""
        for event in events:
            yield f"event: {event['type']}\ndata: " if self.NAMES_EVENTS else "data: "
            yield from encode_in_pieces(event) if lazily else [encode(event)]
            yield "\n\n"

    @abstractmethod
    def _whole(self) -> Json | list[Json]: ...

    @abstractmethod
    def _news(self, done: bool) -> list[Json]: ...

    def _check(self, done: bool) -> None:
        for request in self.requests:
            if request.failure:
                raise ApiError("a step of the model failed: see the server's log", 500)
            if error := request.error:
                raise ApiError(str(error), error.status if isinstance(error, ApiError) else 400)
        if done and not all(map(self.finish_reason, self.requests)):
            raise ApiError("the request was cancelled before it finished", 503)
