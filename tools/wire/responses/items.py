"""Turns the items of `input` into a chat's messages."""

from typing import Any

from ..errors import ApiError
from ..parsing import Json
from ..transcript import NOT_TEXT, Transcript

_SHAPES = {
    "message": "needs content, and a role: one of system, developer, user, assistant",
    "function_call": "needs a call_id, a name and arguments, which are all strings",
    "function_call_output": "needs a call_id and an output",
    "item_reference": "refers to a stored item, but this server stores nothing: send the item itself",
}


def chat_messages(instructions: str, given: str | list[Any]) -> list[Json]:
    transcript = Transcript()
    if instructions:
        transcript.add_text("system", instructions)
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    for index, item in enumerate(items):
        if not isinstance(item, dict):
            raise ApiError(f"input[{index}] must be an object", param="input")
        _add_item(transcript, {"type": "message"} | item, f"input[{index}]")
    return transcript.messages()


def _add_item(transcript: Transcript, item: Json, place: str) -> None:
    match item:
        case {"type": "message", "role": "system" | "developer" | "user" | "assistant", "content": content}:
            for index, text in enumerate(_texts(content)):
                if text is None:
                    message = f"{place}.content[{index}] is not text, and this server takes nothing else"
                    raise ApiError(f"{message}: leave it out", param="input")
                transcript.add_text(item["role"], text)
        case {"type": "reasoning"}:
            for text in _texts(item.get("content") or item.get("summary", [])):
                transcript.add_reasoning(text or "")
        case {"type": "function_call", "call_id": str(call_id), "name": str(name), "arguments": str(text)}:
            transcript.add_call(call_id, name, text)
        case {"type": "function_call_output", "call_id": str(call_id), "output": str() | list() as output}:
            transcript.add_result(call_id, [NOT_TEXT if text is None else text for text in _texts(output)])
        case _:
            unknown = f"has the type {item['type']!r:.60}, which is not supported here: leave it out"
            raise ApiError(f"{place} {_SHAPES.get(str(item['type']), unknown)}", param="input")


def _texts(content: object) -> list[str | None]:
    """Return the text of each part, or None for a part that is something else."""
    return [_text(part) for part in (content if isinstance(content, list) else [content])]


def _text(part: object) -> str | None:
    match part:
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return text
    return None
