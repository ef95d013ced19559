"""Writes suggestions in the shape of llama.cpp's own completions."""

from collections.abc import Sequence
from typing import Any

from ...engine.request import Request
from ...engine.results import FinishReason
from ..output.call import Call
from ..output.timings import timings
from ..parsing import Json
from .suggestion import Suggestion


class InfillCall(Call):
    """`wanted` names the only fields of a result to send, such as "timings/prompt_n". Empty is all."""

    def __init__(
        self, suggestions: Sequence[Suggestion], stream: bool, model: str, wanted: Sequence[str]
    ) -> None:
        super().__init__([suggestion.request for suggestion in suggestions], stream)
        self.wants_chunks = True
        self._suggestions = {suggestion.request: suggestion for suggestion in suggestions}
        self._model = model
        self._wanted = wanted

    def follow(self) -> None:
        for suggestion in self._suggestions.values():
            suggestion.follow()

    def finish_reason(self, request: Request) -> FinishReason | None:
        return "length" if self._suggestions[request].limited else super().finish_reason(request)

    def _whole(self) -> Json | list[Json]:
        self.follow()
        results = self._results()
        return results if len(results) > 1 else results[0]

    def _news(self, done: bool) -> list[Json]:
        self.follow()
        texts = enumerate(suggestion.take_text() for suggestion in self._suggestions.values())
        events = [{"index": index, "content": text, "stop": False} for index, text in texts if text]
        return events + self._results() if done else events

    def _results(self) -> list[Json]:
        results = [self._result(*each) for each in enumerate(self._suggestions.values())]
        return [_selected(result, self._wanted) for result in results] if self._wanted else results

    def _result(self, index: int, suggestion: Suggestion) -> Json:
        request = suggestion.request
        completion = None if suggestion.limited else request.completion
        word = completion and completion.stop_string
        ending = "word" if word else "eos"
        return {
            "index": index,
            "content": suggestion.take_text(),
            "stop": True,
            "model": self._model,
            "stop_type": "limit" if self.finish_reason(request) == "length" else ending,
            "stopping_word": word or "",
            "truncated": False,
            "tokens_evaluated": request.stats.prompt_tokens,
            "tokens_cached": request.stats.cached_tokens,
            "tokens_predicted": request.stats.generated_tokens,
            "timings": timings(request.stats),
        }


def _selected(result: Json, paths: Sequence[str]) -> Json:
    flat: dict[str, Any] = result | {f"timings/{name}": value for name, value in result["timings"].items()}
    return {path: flat[path] for path in paths if path in flat}
