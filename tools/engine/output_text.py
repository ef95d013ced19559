"""Turns one request's tokens into its reasoning, its answer and its tool calls."""

from collections.abc import Callable, Sequence
from functools import cached_property

from ..formats.replies.reader import Parts, ReplyReader
from ..formats.replies.reply import RAW, Reply
from ..formats.tokenizers.tokenizer import TextStream, Tokenizer
from .results import Chunk, ToolCall, ToolCallDelta
from .stops import StopFilter


class OutputText:
    """Decodes the output that follows a prompt, as far as the first stop string in its answer.

    A `constrained` answer keeps every character that its grammar matched.
    `call_id` names a call by its index.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stops: Sequence[str],
        reply: Reply = RAW,
        constrained: bool = False,
        call_id: Callable[[int], str] = str,
    ) -> None:
        self._tokenizer = tokenizer
        self._after = () if reply.opens_message else prompt
        self._constrained = constrained
        self._call_id = call_id
        markers = reply.markers(tokenizer)
        self._marks = markers.marks
        self.reader = ReplyReader(reply, markers, constrained)
        self._stops = StopFilter(stops)
        self._has_stops = bool(stops)
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[list[ToolCallDelta]] = []

    @cached_property
    def _decoder(self) -> TextStream:
        return self._tokenizer.stream(self._after, exact=self._constrained)

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    @property
    def text(self) -> str:
        return "".join(self._text)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [
            ToolCall(str(call[0].id), str(call[0].name), "".join(delta.arguments for delta in call))
            for call in self._calls
        ]

    def push(self, token: int, may_stop: bool = True) -> Chunk:
        """Return what this token releases. A stop string counts only if it starts once it may."""
        if mark := self._marks.get(token):
            parts = self.reader.push(self._decoder.flush() + mark)
        else:
            stop_mark = self._stop_mark(token) if may_stop else ""
            parts = self.reader.push(self._decoder.push(token), last=bool(stop_mark))
            parts.text += stop_mark
        if may_stop:
            # No text follows a call, so what may have begun a stop string is text after all.
            parts.text = self._stops.push(parts.text, last=bool(parts.calls))
        return self._record(parts, [token])

    def finish(self, end_token: int | None = None) -> Chunk:
        """Return what was still held back."""
        parts = self.reader.push(self._decoder.flush(), last=True)
        ending = "" if end_token is None else self._stop_mark(end_token)
        parts.text = self._stops.push(parts.text + ending, last=True)
        return self._record(parts, [])

    def _record(self, parts: Parts, tokens: list[int]) -> Chunk:
        self._text.append(parts.text)
        self._reasoning.append(parts.reasoning)
        deltas = []
        for name, arguments in [] if self.stop_string else parts.calls:
            if name:
                self._calls.append([])
            index = len(self._calls) - 1
            deltas.append(ToolCallDelta(index, self._call_id(index) if name else None, name, arguments))
            self._calls[index].append(deltas[-1])
        return Chunk(parts.text, tokens, reasoning=parts.reasoning, tool_calls=deltas)

    def _stop_mark(self, token: int) -> str:
        """Return what stands for a control token of the answer in the search for stop strings."""
        if (
            self._has_stops
            and not self.reader.is_reasoning
            and not self._tokenizer.decode([token], special=False)
        ):
            return self._stops.mark(self._tokenizer.decode([token]))
        return ""
