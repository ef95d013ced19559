"""Describes the format of Hermes, which Qwen2.5, Qwen3, SmolLM3 and Granite 4 share.

<tool_call>
{"name": "weather", "arguments": {"city": "Oslo"}}
</tool_call>
"""

import re
from collections.abc import Sequence

from ...templates.messages import Message
from ..tools import Tool
from .format import CallFormat, Mark, Probe, as_json, with_instructions

_BEFORE_TOOLS = "You can call these functions. Each line between the tags describes one:\n<tools>\n"
_AFTER_TOOLS = """
</tools>

To call a function, write its name and its arguments in this form, and nothing after the last call:
<tool_call>
{"name": "the function's name", "arguments": {"an argument's name": "its value"}}
</tool_call>
Its result will come back between <tool_response> tags. If you need no function, just answer."""


def _is_used_by(probe: Probe) -> bool:
    # Other families put XML between the same tags.
    has_json = re.search(r'<tool_call>\s*\{"name": "probe"', probe.text) or not probe.shows_calls
    return "<tool_call>" in probe.source and bool(has_json)


def _system_message(system: Message, tools: Sequence[Tool], mark: Mark) -> Message:
    listed = "\n".join(as_json(tool.definition) for tool in tools)
    return with_instructions(system, mark(_BEFORE_TOOLS) + listed + mark(_AFTER_TOOLS))


HERMES = CallFormat(
    name="hermes",
    is_used_by=_is_used_by,
    opener="<tool_call>",
    start="\n",
    between="\n</tool_call>\n<tool_call>\n",
    end="\n</tool_call>",
    system_message=_system_message,
    result="<tool_response>\n$result\n</tool_response>",
)
