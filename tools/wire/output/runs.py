"""Sorts a request's chunks into runs of one kind, since a client may read only one kind from an event."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import groupby

from ...engine.request import Request
from ...engine.results import Chunk, Logprob, ToolCallDelta


class Kind(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


@dataclass(frozen=True)
class Run:
    """Holds chunks in a row that all add to the reasoning, to the text, or to one call."""

    kind: Kind
    chunks: list[Chunk]

    @property
    def call(self) -> ToolCallDelta | None:
        """Return the call's first piece in this run. It has the id and the name if the call starts here."""
        return self.chunks[0].tool_calls[0] if self.kind is Kind.CALL else None

    @property
    def text(self) -> str:
        """Return what the run adds. For a call, that is a part of its arguments."""
        if self.kind is Kind.CALL:
            return "".join(chunk.tool_calls[0].arguments for chunk in self.chunks)
        return "".join(chunk.reasoning + chunk.text for chunk in self.chunks)

    @property
    def is_empty(self) -> bool:
        return self.kind is Kind.TEXT and not self.text

    @property
    def logprobs(self) -> list[Logprob]:
        return [entry for chunk in self.chunks for entry in chunk.logprobs or ()]


def take_chunks(request: Request) -> list[Chunk]:
    """Remove the chunks that are there now. The engine's thread may be adding more."""
    return [request.chunks.popleft() for _ in range(len(request.chunks))]


def runs_of(chunks: Iterable[Chunk]) -> Iterator[Run]:
    """Yield the runs in their order. A chunk that shows nothing counts as text."""
    parts = (part for chunk in chunks for part in _split(chunk))
    for (kind, _), run in groupby(parts, _target):
        yield Run(kind, list(run))


def _split(chunk: Chunk) -> list[Chunk]:
    """Make a chunk for each kind and each call that this one holds. The first keeps the tokens."""
    if bool(chunk.reasoning) + bool(chunk.text) + len(chunk.tool_calls) <= 1:
        return [chunk]
    blank = Chunk("", [], chunk.source)
    parts = [replace(blank, reasoning=chunk.reasoning)] if chunk.reasoning else []
    parts += [replace(blank, text=chunk.text)] if chunk.text else []
    parts += [replace(blank, tool_calls=[call]) for call in chunk.tool_calls]
    return [replace(parts[0], tokens=chunk.tokens, logprobs=chunk.logprobs), *parts[1:]]


def _target(chunk: Chunk) -> tuple[Kind, int]:
    if chunk.tool_calls:
        return Kind.CALL, chunk.tool_calls[0].index
    return Kind.REASONING if chunk.reasoning else Kind.TEXT, 0
