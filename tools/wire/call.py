"""Builds the response to one call of the API from the engine's requests."""

import secrets
import time
from collections.abc import Sequence

from .choices import Choice
from .errors import ApiError
from .lazy_json import materialized
from .parsing import Json
from .timings import timings


class Call:
    def __init__(
        self, choices: Sequence[Choice], samples: int, model: str, stream: bool, usage: bool
    ) -> None:
        self.requests = [choice.request for choice in choices]
        self.stream = stream
        self.bulky = any(choice.bulky for choice in choices)
        self._choices = choices
        self._samples = samples
        self._streams_usage = usage
        self._kind = choices[0]
        self._head = {
            "id": f"{self._kind.ID_PREFIX}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }

    @property
    def done(self) -> bool:
        return all(request.done for request in self.requests)

    def cancel(self) -> None:
        for request in self.requests:
            request.cancel()

    def response(self) -> Json:
        """Return the whole body, once the call is done."""
        body: Json = materialized(self.lazy_response())
        return body

    def lazy_response(self) -> Json:
        """Return the whole body, with iterators for its longest lists. `lazy_json` encodes it."""
        self._check(done=True)
        choices = [choice.whole() for choice in self._choices]
        return self._head | {"object": self._kind.OBJECT, "choices": choices, "usage": self.usage()}

    def events(self) -> tuple[list[Json], bool]:
        """Return a stream's new lazy chunks, and whether they are its last. Steps may run meanwhile."""
        done = self.done
        self._check(done)
        head = (
            self._head
            | {"object": self._kind.CHUNK_OBJECT}
            | ({"usage": None} if self._streams_usage else {})
        )
        events = []
        for choice in self._choices:
            for piece in choice.pieces():
                ending = {"timings": timings(choice.request.stats)} if piece["finish_reason"] else {}
                events.append(head | {"choices": [piece]} | ending)
        if done and self._streams_usage:
            events.append(head | {"choices": [], "usage": self.usage()})
        return events, done

    def usage(self) -> Json:
        """Count the call's tokens. A prompt counts once, however many samples it has."""
        each = [request.stats for request in self.requests]
        prompts = each[:: self._samples]
        read = sum(s.prompt_tokens for s in prompts)
        written = sum(s.generated_tokens for s in each)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(s.cached_tokens for s in prompts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": sum(s.accepted_prediction_tokens for s in each),
                "rejected_prediction_tokens": sum(s.rejected_prediction_tokens for s in each),
            },
        }

    def _check(self, done: bool) -> None:
        for request in self.requests:
            if request.failure:
                raise ApiError("a step of the model failed: see the server's log", 500)
            if error := request.error:
                raise ApiError(str(error), error.status if isinstance(error, ApiError) else 400)
        if done and not all(request.completion for request in self.requests):
            raise ApiError("the request was cancelled before it finished", 503)
