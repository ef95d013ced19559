"""Turns one request's tokens into its text."""

from collections.abc import Sequence
from functools import cached_property

from ..formats.tokenizers.tokenizer import TextStream, Tokenizer
from .stops import StopFilter


class OutputText:
    """Decodes the text that follows the tokens `after`, as far as the first stop string."""

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._after = after
        self._stops = StopFilter(stops)
        self._has_stops = bool(stops)
        self._pieces: list[str] = []

    @cached_property
    def _decoder(self) -> TextStream:
        return self._tokenizer.stream(self._after)

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    @property
    def whole(self) -> str:
        return "".join(self._pieces)

    def push(self, token: int, may_stop: bool = True) -> str:
        """Return the text that this token releases. A stop string counts only if it starts once it may."""
        text = self._decoder.push(token)
        if may_stop:
            text = self._stops.push(text or self._mark(token))
        self._pieces.append(text)
        return text

    def finish(self, end_token: int | None = None) -> str:
        """Return the text that was still held back."""
        ending = "" if end_token is None else self._mark(end_token)
        self._pieces.append(self._stops.push(self._decoder.flush() + ending, last=True))
        return self._pieces[-1]

    def _mark(self, token: int) -> str:
        if self._has_stops and not self._tokenizer.decode([token], special=False):
            return self._stops.mark(self._tokenizer.decode([token]))
        return ""
