"""Builds a chat's messages from the items or blocks in which the agents' APIs hold a conversation."""

from dataclasses import dataclass, field

from .parsing import Json

# An agent cannot take a result back, so a refusal of one would end its session for good.
NOT_TEXT = "[Content that is not text was left out here.]"


@dataclass
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    call_id: str | None = None  # of the call that a tool's turn answers

    def message(self) -> Json:
        optional = {
            "reasoning_content": "\n".join(self.reasoning),
            "tool_calls": self.calls,
            "tool_call_id": self.call_id,
        }
        given = {name: value for name, value in optional.items() if value}
        return {"role": self.role, "content": "\n".join(self.texts), **given}


class Transcript:
    """Makes one message of all that a role adds in a row, since many templates want roles to alternate."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def add_text(self, role: str, text: str) -> None:
        self._turn("system" if role == "developer" else role).texts.append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant").reasoning.append(text)

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        function = {"name": name, "arguments": arguments}
        self._turn("assistant").calls.append({"id": call_id, "type": "function", "function": function})

    def add_result(self, call_id: str, texts: list[str]) -> None:
        self._turns.append(_Turn("tool", texts, call_id=call_id))

    def messages(self) -> list[Json]:
        return [turn.message() for turn in self._turns]

    def _turn(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]
