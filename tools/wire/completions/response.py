"""Writes the response to a chat completion or a plain one, around its choices."""

import time
from collections.abc import Sequence

from ..output.call import Call, new_id
from ..output.timings import timings
from ..parsing import Json
from .bodies import ChoicesBody
from .choices import Choice


class ChoicesCall(Call):
    LAST_LINES = "data: [DONE]\n\n"

    def __init__(self, choices: Sequence[Choice], fields: ChoicesBody, model: str) -> None:
        super().__init__([choice.request for choice in choices], fields.stream)
        self._choices = choices
        self._samples = fields.samples
        self._streams_usage = fields.stream_options.include_usage
        self._kind = choices[0]
        self._head = {"id": new_id(self._kind.ID_PREFIX), "created": int(time.time()), "model": model}

    @property
    def bulky(self) -> bool:
        return self._kind.bulky

    def _whole(self) -> Json:
        choices = [choice.whole() for choice in self._choices]
        return self._head | {"object": self._kind.OBJECT, "choices": choices, "usage": self._usage()}

    def _news(self, done: bool) -> list[Json]:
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
            events.append(head | {"choices": [], "usage": self._usage()})
        return events

    def _usage(self) -> Json:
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
                "reasoning_tokens": sum(s.reasoning_tokens for s in each),
                "accepted_prediction_tokens": sum(s.accepted_prediction_tokens for s in each),
                "rejected_prediction_tokens": sum(s.rejected_prediction_tokens for s in each),
            },
        }
