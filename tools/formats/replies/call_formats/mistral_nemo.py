"""Describes the format of Mistral Nemo and of Mistral 7B v0.3, which puts a space before the list.

[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "a1b2c3d4e"}]
"""

from .format import CallFormat

MISTRAL_NEMO = CallFormat(
    name="mistral_nemo",
    is_used_by=lambda probe: "[TOOL_CALLS]" in probe.source and "[ARGS]" not in probe.source,
    opener="[TOOL_CALLS]",
    start="$space[",
    call='{"name": "$name", "arguments": $arguments, "id": "$id"}',
    between=", ",
    end="]",
)
