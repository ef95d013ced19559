"""Describes the format of Gemma 4, whose keys are bare and whose strings have a token for their quotes.

<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>
"""

from .format import CallFormat

GEMMA4 = CallFormat(
    name="gemma4",
    is_used_by=lambda probe: "<|tool_call>call:probe{" in probe.text,
    opener="<|tool_call>",
    call="call:$name{$arguments}",
    syntax="gemma",
    between="<tool_call|><|tool_call>",
    end="<tool_call|>",
)
