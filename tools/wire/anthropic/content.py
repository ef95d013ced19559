"""Turns the system prompt and the messages' blocks into a chat's messages."""

from typing import Any

from ..errors import ApiError
from ..parsing import Json
from ..transcript import NOT_TEXT, Transcript

# Claude Code opens its system prompt with a line that differs in each request, so no prefix would be reused.
_BILLING_HEADER = "x-anthropic-billing-header:"
_SHAPES = {
    "text": "needs a text",
    "thinking": "must be in the assistant's message, and hold a text",
    "tool_use": "must be in the assistant's message, with an id, a name, and an object as its input",
    "tool_result": "must be in the user's message, with a tool_use_id",
}


def chat_messages(system: str | list[Any], messages: list[Any]) -> list[Json]:
    transcript = Transcript()
    for index, block in enumerate(_blocks(system)):
        match block:
            case {"type": "text", "text": str(text)}:
                if text := text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text:
                    transcript.add_text("system", text)
            case _:
                raise ApiError(f"system[{index}] must be a text block", param="system")
    for index, message in enumerate(messages):
        match message:
            case {"role": "user" | "assistant" | "system" as role, "content": str() | list() as content}:
                for position, block in enumerate(_blocks(content)):
                    _add_block(transcript, role, block, f"messages[{index}].content[{position}]")
            case _:
                needs = "needs content, and a role: one of user, assistant, system"
                raise ApiError(f"messages[{index}] {needs}", param="messages")
    return transcript.messages()


def _blocks(content: object) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _add_block(transcript: Transcript, role: str, block: Any, place: str) -> None:
    match role, block:
        case _, {"type": "text", "text": str(text)}:
            transcript.add_text(role, text)
        case "assistant", {"type": "thinking", "thinking": str(text)}:
            transcript.add_reasoning(text)
        case "assistant", {"type": "redacted_thinking"}:  # only Anthropic can read it
            pass
        case "assistant", {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(given)}:
            transcript.add_call(call_id, name, given)
        case "user", {"type": "tool_result", "tool_use_id": str(call_id)}:
            failure = ["The tool failed:"] if block.get("is_error") else []  # no template has a place for it
            transcript.add_result(call_id, [*failure, *map(_result_text, _blocks(block.get("content", "")))])
        case _, {"type": str(kind)}:
            unknown = f"has the type {kind!r:.60}, and this server takes only text: leave it out"
            raise ApiError(f"{place} {_SHAPES.get(kind, unknown)}", param="messages")
        case _:
            raise ApiError(f"{place} must be an object with a type", param="messages")


def _result_text(block: object) -> str:
    match block:
        case {"type": "text", "text": str(text)} | {"type": "tool_reference", "tool_name": str(text)}:
            return text
    return NOT_TEXT
