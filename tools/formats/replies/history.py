"""Rewrites a conversation's tools, calls and results into what its template and its model understand."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ....refimpl.errors import Error
from ..field_error import FieldError
from ..templates.chat import ChatTemplate
from ..templates.messages import JsonCopier, Message, joined_user_messages
from .call_formats import call_format, tool_variables
from .call_formats.format import CallFormat, Mark, Probe
from .tools import Tool, Toolset


@dataclass(frozen=True)
class ToolHistory:
    """Adds to the messages whatever the template would leave out."""

    format: CallFormat
    probe: Probe
    tools: Sequence[Tool]  # to show to the model

    @property
    def variables(self) -> dict[str, Any]:
        """Return the variables through which the template gets the tools, if it shows them itself."""
        if not (self.tools and self.probe.shows_tools):
            return {}
        source = self.probe.source
        return tool_variables(source, [_definition(tool, source) for tool in self.tools])

    @property
    def texts(self) -> list[str]:
        """List the texts whose markers `rewrite` may write."""
        empty = {"role": "system", "content": ""}
        system = self.format.system_message(empty, [], str) if self.format.system_message else empty
        return [*self.format.texts, system["content"]]

    def rewrite(self, conversation: list[Message], mark: Mark) -> list[Message]:
        messages = [
            new for index, old in enumerate(conversation) for new in self._rewritten(old, index, mark)
        ]
        if self.format.between is None:
            messages = _with_results_after_their_calls(messages)
        if "tool_calls" in conversation[-1]:  # with this key, it is not taken for a message to continue
            messages[-1].setdefault("tool_calls", [])
        if not self.probe.shows_results and self.format.result:
            messages = joined_user_messages(messages, "\n")
        if self.tools and not self.probe.shows_tools and self.format.system_message:
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": ""})
            messages[0] = self.format.system_message(messages[0], self.tools, mark)
        return messages

    def _rewritten(self, message: Message, index: int, mark: Mark) -> Iterator[Message]:
        if message["role"] == "tool":
            yield self._result(message, mark)
            return
        if "tool_calls" not in message:
            yield message
            return

        calls = self._calls(message["tool_calls"], index)
        if not self.probe.shows_calls:
            content = "\n".join(filter(None, [message["content"], self.format.write(calls, mark)]))
            yield {key: field for key, field in message.items() if key != "tool_calls"} | {"content": content}
        elif self.format.between is None:
            yield message | {"tool_calls": calls[:1]}
            yield from ({"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:])
        else:
            yield message | {"tool_calls": calls}

    def _result(self, message: Message, mark: Mark) -> Message:
        if self.probe.shows_results or not self.format.result:
            return self._with_id(message, "tool_call_id")
        before, _, after = self.format.result.partition("$result")
        return {"role": "user", "content": mark(before) + message["content"] + mark(after)}

    def _calls(self, given: object, index: int) -> list[dict[str, Any]]:
        calls = []
        for call in given if isinstance(given, list) else [None]:
            match call:
                case {"function": {"name": str()} as function} if isinstance(call, dict):
                    function = function | {"arguments": _arguments(function.get("arguments"))}
                    calls.append(self._with_id({**call, "function": function}, "id"))
                case _:
                    shape = '{"id": ..., "function": {"name": ..., "arguments": ...}}'
                    raise FieldError(f"messages[{index}].tool_calls must be a list of {shape}", "messages")
        return calls

    def _with_id(self, fields: dict[str, Any], key: str) -> dict[str, Any]:
        """Give Mistral's templates the nine letters or digits that they insist on."""
        given = str(fields.get(key))
        if "$id" not in self.format.call or (len(given) == 9 and given.isalnum()):
            return fields
        return fields | {key: hashlib.sha256(given.encode()).hexdigest()[:9]}


def tool_history(template: ChatTemplate, tools: Toolset | None, has_calls: bool) -> ToolHistory:
    """Choose the tools to show. Those that cannot be called would only tempt the model.

    But after a call they explain it, and leaving them out would have the whole conversation read again.
    """
    shown = tools.offered if tools and (tools.allowed or has_calls) else ()
    source = (template.tool_source if shown else None) or template.source
    return ToolHistory(*call_format(source), shown)


def _definition(tool: Tool, source: str) -> dict[str, Any]:
    """Fill in the optional fields that a template reads, since it would fail without them."""
    function = tool.definition["function"]
    defaults = {"description": "", "parameters": tool.parameters}
    missing = {name: value for name, value in defaults.items() if name not in function and name in source}
    return tool.definition | {"function": function | missing}


def _with_results_after_their_calls(messages: list[Message]) -> list[Message]:
    """Pair calls that were made together with their results, since a template may tell them only by order."""
    places: dict[str, int] = {}
    order = []
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            places[str(message["tool_calls"][0].get("id"))] = index
        order.append(
            places.get(str(message.get("tool_call_id")), index) if message["role"] == "tool" else index
        )
    return [messages[index] for index in sorted(range(len(messages)), key=order.__getitem__)]


def _arguments(given: object) -> object:
    """Parse arguments that came as JSON text, which a template would otherwise escape a second time."""
    if not isinstance(given, str) or not given.strip():
        return given if isinstance(given, dict | list) else {}
    try:
        return JsonCopier().copy(json.loads(given))
    except (
        ValueError,
        RecursionError,
        Error,
    ):  # agents send back a call that was cut short, to have it mended
        return given
