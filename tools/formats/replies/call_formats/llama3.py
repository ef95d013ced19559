"""Describes the format of Llama 3.1 to 3.3: one call a turn, with or without a token before it.

{"name": "weather", "parameters": {"city": "Oslo"}}
"""

import re

from .format import CallFormat

_CALL = '{"name": "$name", "parameters": $arguments}'

LLAMA3 = CallFormat(
    name="llama3",
    is_used_by=lambda probe: (
        probe.shows_calls and bool(re.search(r'\{"name": "\w+", "parameters"', probe.text))
    ),
    opener="<|python_tag|>",
    call=_CALL,
    between=None,
    bare_calls=(_CALL, '{"type": "function", "name": "$name", "parameters": $arguments}'),
)
