"""Describes the format of LFM2 and LFM2.5, which is a list of Python's calls.

<|tool_call_start|>[weather(city='Oslo', hourly=True)]<|tool_call_end|>
"""

from .format import CallFormat

LFM2 = CallFormat(
    name="lfm2",
    is_used_by=lambda probe: "<|tool_call_start|>" in probe.source or "List of tools: " in probe.source,
    opener="<|tool_call_start|>",
    start="[",
    call="$name($arguments)",
    syntax="python",
    between=", ",
    end="]<|tool_call_end|>",
)
