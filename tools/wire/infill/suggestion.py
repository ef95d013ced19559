"""Ends an editor's suggestion at the end of a line, once it leaves its block or runs out of time."""

import re
import time

from ...engine.request import Request
from ..output.runs import take_chunks

_INDENTED_LINE = re.compile(r"\n([ \t]*)[^ \t\r\n]")
_UNDECIDED_LINE = re.compile(r"\n[ \t]*\Z")


class Suggestion:
    """Reads a request's text as it comes, and cancels the request at a limit.

    Each line after the first needs `indent` spaces or tabs, unless it is blank. `seconds` count from the
    first token, and 0 is no limit. A `hidden` suggestion shows no text.
    """

    def __init__(self, request: Request, indent: int, seconds: float, hidden: bool) -> None:
        self.request = request
        self.limited = False  # whether one of these limits ended it
        self._indent = indent
        self._seconds = seconds
        self._hidden = hidden
        self._started: float | None = None
        self._released: list[str] = []
        self._held = ""  # a new line, until its indentation is known

    def follow(self) -> None:
        for chunk in take_chunks(self.request):
            self._started = self._started or time.monotonic()
            if not self.limited and not self._hidden:
                late = 0 < self._seconds < time.monotonic() - self._started
                self._add(self._held + chunk.text, late, last=chunk.completion is not None)

    def take_text(self) -> str:
        """Return the text that has been released since the last call."""
        text = "".join(self._released)
        self._released.clear()
        return text

    def _add(self, text: str, late: bool, last: bool) -> None:
        cut = text.find("\n") if late else self._first_dedent(text)
        if cut >= 0:
            self._released.append(text[:cut])
            self.limited = True
            self.request.cancel()
            return
        undecided = None if last else _UNDECIDED_LINE.search(text)
        self._held = undecided[0] if undecided else ""
        self._released.append(text.removesuffix(self._held))

    def _first_dedent(self, text: str) -> int:
        lines = _INDENTED_LINE.finditer(text)
        return next((line.start() for line in lines if len(line[1]) < self._indent), -1)
