"""Describes the format of SmolLM2, whose template has no place for tools and whose markers are plain text.

<tool_call>[{"name": "weather", "arguments": {"city": "Oslo"}}]</tool_call>
"""

from collections.abc import Sequence

from ...templates.messages import Message
from ..tools import Tool
from .format import CallFormat, Mark, Probe, as_json, with_instructions

_BEFORE_TOOLS = "You have these functions:\n<tools>"
_AFTER_TOOLS = """</tools>

When a function can help with the user's request, reply with the calls only, as a JSON list in this form:
<tool_call>[{"name": "function_name", "arguments": {"argument_name": "value"}}]</tool_call>
Once you have the results, or if no function fits, answer the user in plain words."""


def _is_used_by(probe: Probe) -> bool:
    is_smollm2 = "named SmolLM," in probe.source and "<think>" not in probe.source
    return "<tool_call>[" in probe.source or (is_smollm2 and not probe.shows_tools)


def _system_message(system: Message, tools: Sequence[Tool], mark: Mark) -> Message:
    listed = as_json([tool.definition for tool in tools])
    return with_instructions(system, mark(_BEFORE_TOOLS) + listed + mark(_AFTER_TOOLS))


SMOLLM2 = CallFormat(
    name="smollm2",
    is_used_by=_is_used_by,
    opener="<tool_call>",
    start="[",
    between=", ",
    end="]</tool_call>",
    no_call="[]</tool_call>",
    system_message=_system_message,
    result="The function returned: $result",  # the model would copy tags that it has never seen
)
