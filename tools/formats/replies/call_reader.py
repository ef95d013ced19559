"""Reads tool calls from text that arrives in pieces. A grammar has already checked that text."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from .call_formats.format import PLACEHOLDER, CallFormat
from .markers import Markers
from .tools import Tool

_PATTERNS = {"$id": "[A-Za-z0-9]{9}", "$space": " ?"}


class CallPiece(NamedTuple):
    name: str | None  # given if this piece starts a call
    arguments: str


class CallReader:
    def __init__(self, call_format: CallFormat, tools: Sequence[Tool], markers: Markers) -> None:
        before_arguments = call_format.call.partition("$name")[2].partition("$arguments")[0]
        parts = PLACEHOLDER.split(markers.marked(before_arguments))
        names = "|".join(re.escape(tool.name) for tool in tools)
        self._head = re.compile(
            f"({names})" + "".join(_PATTERNS.get(part, re.escape(part)) for part in parts)
        )
        self._held = ""  # since the last call's arguments
        self._arguments: _JsonObject | None = None

    def push(self, text: str) -> list[CallPiece]:
        pieces: list[CallPiece] = []
        self._held += text
        while True:
            name = None
            if not self._arguments:
                head = self._head.search(self._held)
                if not head:
                    return pieces
                name = head[1]
                self._held = self._held[head.end() :]
                self._arguments = _JsonObject()
            length = self._arguments.take(self._held)
            if name or length:
                pieces.append(CallPiece(name, self._held[:length]))
            self._held = self._held[length:]
            if not self._arguments.closed:
                return pieces
            self._arguments = None


class _JsonObject:
    """Finds where a JSON object ends."""

    def __init__(self) -> None:
        self.closed = False
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def take(self, text: str) -> int:
        """Return how many characters of this further text belong to the object."""
        for index, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif character == "\\":
                self._escaped = True
            elif character == '"':
                self._in_string = not self._in_string
            elif character in "{}" and not self._in_string:
                self._depth += 1 if character == "{" else -1
                self.closed = not self._depth
                if self.closed:
                    return index + 1
        return len(text)
