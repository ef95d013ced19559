"""Sorts a reply's text into reasoning, the answer and tool calls, as it arrives.

Text that may yet become a marker is held back, so every way of cutting the text gives the same parts.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .markers import Markers
from .reply import Reply

if TYPE_CHECKING:
    from .call_reader import CallPiece


@dataclass
class Parts:
    """Holds what one piece of text has added to each part of the reply."""

    reasoning: str = ""
    text: str = ""
    calls: list["CallPiece"] = field(default_factory=list)


class ReplyReader:
    """Reads marked text. Each state takes what it can of the held text, and may name the next state.

    A `constrained` answer is read exactly: no space is trimmed from it, and no call can start inside it.
    """

    def __init__(self, reply: Reply, markers: Markers, constrained: bool) -> None:
        self._reply = reply
        self._markers = markers
        self._constrained = constrained
        self._held = ""
        self._last = False  # whether nothing more will come
        self._parts = Parts()
        self._has_reasoned = False

        self._call_openers: set[str] = set()
        self._bare_openers: set[str] = set()
        if reply.tools and reply.tools.allowed and reply.call_format:
            from .call_reader import CallReader  # late, since most chats have no tools

            self._call_openers = {markers.marked(reply.call_format.opener)}
            self._bare_openers = set(map(markers.marked, reply.call_format.bare_openers(reply.tools.allowed)))
            self._call_reader = CallReader(reply.call_format, reply.tools.allowed, markers)

        self._state: Callable[[], None] = self._before_answer
        self._answer_opener = markers.marked(reply.answer_opener)
        self._answer_closer = ""
        if reasoning := reply.reasoning:
            self._opener = markers.marked(reasoning.opener)
            self._closer = markers.marked(reasoning.closer)
            self._gap = markers.marked(reasoning.gap)
            self._answer_closer = "" if constrained else markers.marked(reasoning.answer_closer)
            self._state = self._in_reasoning if reply.reasoning_is_open else self._before_reasoning

    @property
    def is_reasoning(self) -> bool:
        return self._state == self._in_reasoning

    @property
    def is_calling(self) -> bool:
        return self._state == self._in_calls

    def expect_no_calls(self) -> None:
        self._call_openers = set()
        self._bare_openers = set()

    def push(self, text: str, last: bool = False) -> Parts:
        """Take more text. With `last`, nothing is held back."""
        self._held += text
        self._last = last
        self._parts = Parts()
        state = None
        while state != self._state:
            state = self._state
            state()
        self._parts.reasoning = self._markers.unmarked(self._parts.reasoning)
        self._parts.text = self._markers.unmarked(self._parts.text)
        return self._parts

    def _before_reasoning(self) -> None:
        has_grammar = self._constrained or self._reply.tools
        text = self._held if has_grammar else self._held.lstrip()
        if text.startswith(self._opener):
            self._held = text.removeprefix(self._opener)
            self._state = self._in_reasoning
        elif not self._may_become(text, [self._opener]):
            self._state = self._before_answer

    def _in_reasoning(self) -> None:
        if not self._has_reasoned and self._reply.opens_message:
            self._held = self._held.lstrip()
        text, found = self._take_until([self._closer], trim=True)
        self._parts.reasoning += text
        self._has_reasoned |= bool(text)
        if found:
            self._held = self._held.removeprefix(found)
            self._state = self._in_gap

    def _in_gap(self) -> None:
        gap = self._gap
        if not self._constrained and not self._answer_opener:
            self._held = self._held.lstrip()
            gap = gap.strip()
            if not self._held:
                return
        if self._held.startswith(gap) or not gap.startswith(self._held):
            self._held = self._held.removeprefix(gap)
            self._state = self._before_answer

    def _before_answer(self) -> None:
        tools = self._reply.tools
        openers = self._call_openers | self._bare_openers
        if tools and tools.required:
            self._state = self._in_calls
        elif self._held.startswith(tuple(openers)):
            self._state = self._after_opener
        elif self._answer_opener and self._held.startswith(self._answer_opener):
            self._held = self._held.removeprefix(self._answer_opener)
            self.expect_no_calls()
            self._state = self._in_answer
        elif not self._may_become(self._held, openers | {self._answer_opener} - {""}):
            if self._constrained:
                self.expect_no_calls()
            self._state = self._in_answer

    def _in_answer(self) -> None:
        ends = self._call_openers | {self._answer_closer} - {""}
        text, found = self._take_until(ends, trim=bool(self._call_openers))
        self._parts.text += text
        if found in self._call_openers:
            self._state = self._after_opener
        elif found:
            self._held = self._held.removeprefix(found)
            self._answer_closer = ""
            self._in_answer()

    def _after_opener(self) -> None:
        call_format = self._reply.call_format
        if not (call_format and call_format.no_call) or self._constrained:
            self._state = self._in_calls
            return
        no_call = self._markers.marked(call_format.opener + call_format.no_call)
        if self._held.startswith(no_call):
            self._held = self._held.removeprefix(no_call)
            self.expect_no_calls()
            self._state = self._in_answer
        elif not no_call.startswith(self._held):
            self._state = self._in_calls

    def _in_calls(self) -> None:
        self._parts.calls += self._call_reader.push(self._held)
        self._held = ""

    def _may_become(self, text: str, markers: Collection[str]) -> bool:
        return not self._last and any(marker.startswith(text) for marker in markers)

    def _take_until(self, markers: Collection[str], trim: bool) -> tuple[str, str]:
        """Return the text that is known to come before any marker, and the first marker if one has come.

        That marker stays held. With `trim`, the white space before it is dropped.
        """
        held = self._held
        if found := [(start, marker) for marker in markers if (start := held.find(marker)) >= 0]:
            start, marker = min(found)
            self._held = held[start:]
            return held[:start].rstrip() if trim else held[:start], marker

        nearest = max(0, len(held) - max(map(len, markers), default=0))
        unsure = (index for index in range(nearest, len(held)) if self._may_become(held[index:], markers))
        text = held[: next(unsure, len(held))]
        if trim and not self._last:
            text = text.rstrip()
        self._held = held[len(text) :]
        return text, ""
