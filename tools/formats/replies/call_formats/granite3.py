"""Describes the format of Granite 3, whose template lists the tools but leaves earlier calls out.

<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]
"""

from .format import CallFormat

GRANITE3 = CallFormat(
    name="granite3",
    is_used_by=lambda probe: "<|tool_call|>" in probe.source and "<|/tool_call|>" not in probe.source,
    opener="<|tool_call|>",
    start="[",
    between=", ",
    end="]",
)
