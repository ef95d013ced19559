"""Describes the format of Qwen3-Coder and Qwen3.5, in which a string is written as it is.

<tool_call>
<function=weather>
<parameter=city>
Oslo
</parameter>
</function>
</tool_call>
"""

from dataclasses import replace

from .hermes import HERMES

QWEN35 = replace(
    HERMES,
    name="qwen35",
    is_used_by=lambda probe: "<function=probe>\n<parameter=" in probe.text,
    call="<function=$name>\n$arguments</function>",
    syntax="tags",
    system_message=None,
)
