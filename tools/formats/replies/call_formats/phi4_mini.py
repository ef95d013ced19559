"""Describes the format of Phi-4-mini, whose template takes the tools from a field of the system message.

<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]<|/tool_call|>
"""

from collections.abc import Sequence

from ...templates.messages import Message
from ..tools import Tool
from .format import CallFormat, Mark, as_json, with_instructions

_INSTRUCTIONS = (
    "You have some functions. To use them, reply only with "
    '<|tool_call|>[{"name": "function_name", "arguments": {"argument_name": "value"}}]<|/tool_call|>'
)


def _system_message(system: Message, tools: Sequence[Tool], mark: Mark) -> Message:
    listed = as_json([tool.definition["function"] for tool in tools])
    return with_instructions(system, mark(_INSTRUCTIONS)) | {"tools": listed}


PHI4_MINI = CallFormat(
    name="phi4_mini",
    is_used_by=lambda probe: "<|/tool|>" in probe.source or "<|/tool_call|>" in probe.source,
    opener="<|tool_call|>",
    start="[",
    between=", ",
    end="]<|/tool_call|>",
    system_message=_system_message,
)
