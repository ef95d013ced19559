"""Describes a way to write tool calls. One description gives the grammar, the reader and the writer."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ...templates.messages import Message
from ..arguments.syntax import SYNTAXES
from ..tools import Tool

Mark = Callable[[str], str]  # makes the markers in the format's own text into tokens
PLACEHOLDER = re.compile(r"(\$name|\$arguments|\$id|\$space)")


@dataclass(frozen=True)
class Probe:
    """Holds a template's source, and what it wrote for a conversation with one call."""

    source: str
    text: str
    shows_tools: bool
    shows_calls: bool
    shows_results: bool


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Says that a turn's calls are `opener + start + call + between + call + ... + end`.

    In these texts `$name` and `$arguments` stand for the tool's name and its arguments, `$id` for nine
    letters or digits, and `$space` for a space that may be missing.
    """

    name: str
    is_used_by: Callable[[Probe], bool]
    opener: str
    start: str = ""
    call: str = '{"name": "$name", "arguments": $arguments}'
    syntax: str = (
        "json"  # of the arguments; or one of `SYNTAXES`, and then they have no brackets of their own
    )
    between: str | None  # None if a turn has one call at most
    end: str = ""
    bare_calls: tuple[str, ...] = ()  # spellings of a call that need no opener, if it is all of the answer
    no_call: str | None = None  # what follows the opener if the model decides to call nothing

    # How a prompt is made, where the template does not do it.
    system_message: Callable[[Message, Sequence[Tool], Mark], Message] | None = None  # adds the tools to it
    result: str | None = None  # a user's message around `$result`, for a model that knows no "tool" role

    @property
    def texts(self) -> list[str]:
        """List all of the format's own text, in which its markers are."""
        texts = [self.opener, self.start, self.call, self.between, self.end, self.no_call, self.result]
        quote = SYNTAXES[self.syntax].quote if self.syntax in SYNTAXES else None
        return [text for text in (*texts, *self.bare_calls, quote) if text]

    def write(self, calls: Sequence[dict[str, Any]], mark: Mark) -> str:
        """Write earlier calls as the model would have. Their names and arguments stay text."""
        written = [self._filled(mark, call) for call in calls]
        start = mark(self.opener + self.start.replace("$space", ""))
        return start + mark(self.between or "\n").join(written) + mark(self.end)

    def _filled(self, mark: Mark, call: dict[str, Any]) -> str:
        arguments = call["function"]["arguments"]
        written = as_json(arguments)
        if self.syntax == "python" and isinstance(arguments, dict):  # no other's templates leave calls out
            written = ", ".join(
                f"{key}={as_json(value) if isinstance(value, str) else value}"
                for key, value in arguments.items()
            )
        values = {
            "$name": call["function"]["name"],
            "$arguments": written,
            "$id": call.get("id", ""),
            "$space": "",
        }
        return "".join(values.get(part, mark(part)) for part in PLACEHOLDER.split(self.call))

    def bare_openers(self, tools: Sequence[Tool]) -> list[str]:
        return [bare_opener(call, tool) for call in self.bare_calls for tool in tools]


def bare_opener(call: str, tool: Tool) -> str:
    """Return a bare call as far as its arguments. Anything shorter could begin an answer in JSON."""
    return call.partition("$arguments")[0].rstrip().replace("$name", tool.name)


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def with_instructions(system: Message, instructions: str) -> Message:
    return system | {"content": "\n\n".join(filter(None, [system["content"], instructions]))}
