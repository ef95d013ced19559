"""Recognises which format of tool calls a chat template uses. Each format has a file."""

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from .....refimpl.errors import Error
from ...templates.chat import plain_text
from .format import CallFormat, Probe
from .gemma4 import GEMMA4
from .granite3 import GRANITE3
from .harmony import HARMONY
from .hermes import HERMES
from .lfm2 import LFM2
from .llama3 import LLAMA3
from .ministral3 import MINISTRAL3, MISTRAL_SMALL
from .mistral_nemo import MISTRAL_NEMO
from .phi4_mini import PHI4_MINI
from .qwen35 import QWEN35
from .smollm2 import SMOLLM2

FORMATS = (
    SMOLLM2,
    HERMES,
    QWEN35,
    GEMMA4,
    HARMONY,
    LFM2,
    MISTRAL_NEMO,
    MINISTRAL3,
    MISTRAL_SMALL,
    GRANITE3,
    PHI4_MINI,
    LLAMA3,
)

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "TOOL!", "parameters": _PARAMETERS}}
_CALL = {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": {"key": "CALL!"}}}
_CONVERSATION: list[dict[str, Any]] = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "RESULT!", "name": "probe", "tool_call_id": _CALL["id"]},
]


@lru_cache(maxsize=8)
def call_format(source: str) -> tuple[CallFormat, Probe]:
    """Return a template's format, and which parts of a conversation with tools may be left to it.

    One with no format that is known here gets Hermes's. It is then left none of them.
    """
    probe = _probe(source)
    for known in FORMATS:
        if known.is_used_by(probe) and (probe.shows_tools or known.system_message):
            # SmolLM2's template writes any role, though the model has never seen this one.
            return known, replace(probe, shows_results=probe.shows_results and known is not SMOLLM2)
    return HERMES, replace(probe, shows_tools=False, shows_calls=False, shows_results=False)


def tool_variables(source: str, definitions: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the variables through which a template takes tools. SmolLM3's first one had its own name."""
    return dict.fromkeys(["tools", "xml_tools"] if "xml_tools" in source else ["tools"], definitions)


def _probe(source: str) -> Probe:
    text = ""
    for length in 1, len(_CONVERSATION):
        with suppress(Error):  # many templates refuse a role that they do not know
            text = plain_text(source, _CONVERSATION[:length], tool_variables(source, [_TOOL]))
    return Probe(source, text, "TOOL!" in text, "CALL!" in text, "RESULT!" in text)
