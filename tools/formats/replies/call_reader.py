"""Reads tool calls from text that arrives in pieces. A grammar has already checked that text."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from .arguments.readers import ArgumentReader, JsonReader, LiteralReader, TagReader
from .arguments.syntax import SYNTAXES, text_parameters
from .call_formats.format import PLACEHOLDER, CallFormat
from .markers import Markers
from .tools import Tool

_PATTERNS = {"$id": "[A-Za-z0-9]{9}", "$space": " ?"}


class CallPiece(NamedTuple):
    name: str | None  # given if this piece starts a call
    arguments: str  # JSON


class CallReader:
    def __init__(self, call_format: CallFormat, tools: Sequence[Tool], markers: Markers) -> None:
        self._syntax = SYNTAXES.get(call_format.syntax)
        self._tools = {tool.name: tool for tool in tools}
        self._markers = markers
        names = "|".join(map(re.escape, self._tools))
        middles = "|".join(map(self._middle, [call_format.call, *call_format.bare_calls]))
        self._head = re.compile(f"({names})(?:{middles})")
        self._held = ""  # that no reader has used yet
        self._arguments: ArgumentReader | None = None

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
                self._arguments = self._reader(self._tools[name])
            used, arguments = self._arguments.take(self._held)
            if name or arguments:
                pieces.append(CallPiece(name, arguments))
            self._held = self._held[used:]
            if not self._arguments.closed:
                return pieces
            self._arguments = None

    def _middle(self, call: str) -> str:
        """Return a pattern for what a call has between its name and its arguments."""
        text = self._markers.marked(call.partition("$name")[2].partition("$arguments")[0])
        return "".join(_PATTERNS.get(part, re.escape(part)) for part in PLACEHOLDER.split(text))

    def _reader(self, tool: Tool) -> ArgumentReader:
        if not self._syntax:
            return JsonReader()
        if self._syntax.quote:
            return LiteralReader(self._markers.marked(self._syntax.quote), self._syntax.escapes)
        return TagReader(text_parameters(tool.parameters, tool.strict))
