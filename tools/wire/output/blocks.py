"""Follows a reply as a list of blocks, which is how both Responses and Messages stream one."""

from abc import abstractmethod
from dataclasses import dataclass, field

from ...engine.request import Request
from ...engine.results import Completion
from ..parsing import Json
from .call import Call
from .runs import Kind, Run, runs_of, take_chunks


@dataclass
class Block:
    """Holds the reasoning, the text or one call, as far as it has come."""

    index: int
    kind: Kind
    call_id: str | None
    name: str | None
    pieces: list[str] = field(default_factory=list)
    cut_short: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlocksCall(Call):
    """Opens, extends and closes each block in turn. A whole response holds the blocks that a stream would."""

    NAMES_EVENTS = True

    def __init__(self, request: Request, stream: bool) -> None:
        super().__init__([request], stream)
        self._request = request
        self._blocks: list[Block] = []
        self._begun = False

    def _whole(self) -> Json:
        self._news(done=True)
        return self._finished(self._completion)

    def _news(self, done: bool) -> list[Json]:
        events = [] if self._begun else self._opening_events()
        self._begun = True
        for run in runs_of(take_chunks(self._request)):
            if not run.is_empty:
                events += self._add(run)
        if done:
            if not self._blocks:  # clients take the first block without looking
                events += self._start(Run(Kind.TEXT, []))
            self._blocks[-1].cut_short = self._completion.finish_reason == "length"
            events += self._block_stop(self._blocks[-1])
            events += self._closing_events(self._completion)
        return events

    @property
    def _completion(self) -> Completion:
        assert self._request.completion is not None
        return self._request.completion

    def _add(self, run: Run) -> list[Json]:
        starts_call = run.call and run.call.id
        starts = starts_call or not self._blocks or self._blocks[-1].kind is not run.kind
        events = self._start(run) if starts else []
        if text := run.text:
            self._blocks[-1].pieces.append(text)
            events.append(self._block_delta(self._blocks[-1], text))
        return events

    def _start(self, run: Run) -> list[Json]:
        events = self._block_stop(self._blocks[-1]) if self._blocks else []
        call_id, name = (run.call.id, run.call.name) if run.call else (None, None)
        self._blocks.append(Block(len(self._blocks), run.kind, call_id, name))
        return events + self._block_start(self._blocks[-1])

    @abstractmethod
    def _finished(self, completion: Completion) -> Json:
        """Return the whole response."""

    @abstractmethod
    def _opening_events(self) -> list[Json]: ...

    @abstractmethod
    def _block_start(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _block_delta(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def _block_stop(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _closing_events(self, completion: Completion) -> list[Json]: ...
