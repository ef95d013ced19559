"""Describes the format of Ministral 3, and that of Mistral Small 3.2, which adds an id.

[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}
"""

from dataclasses import replace

from .format import CallFormat

MINISTRAL3 = CallFormat(
    name="ministral3",
    is_used_by=lambda probe: "[ARGS]" in probe.source and "[CALL_ID]" not in probe.source,
    opener="[TOOL_CALLS]",
    call="$name[ARGS]$arguments",
    between="[TOOL_CALLS]",
)

MISTRAL_SMALL = replace(
    MINISTRAL3,
    name="mistral_small",
    is_used_by=lambda probe: "[ARGS]" in probe.source and "[CALL_ID]" in probe.source,
    call="$name[CALL_ID]$id[ARGS]$arguments",
)
