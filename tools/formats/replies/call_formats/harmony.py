"""Describes gpt-oss's format, Harmony, in which a call is a message of its own. A turn has one.

<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}
"""

from .format import CallFormat

HARMONY = CallFormat(
    name="harmony",
    is_used_by=lambda probe: "to=functions.probe" in probe.text,
    opener="<|channel|>commentary to=functions.",
    call="$name <|constrain|>json<|message|>$arguments",
    between=None,
    bare_calls=(  # the recipient may come before the channel
        " to=functions.$name<|channel|>commentary <|constrain|>json<|message|>$arguments",
        " to=functions.$name<|channel|>commentary json<|message|>$arguments",
    ),
)
