"""Writes a message, and the events that stream it."""

import json

from ...engine.request import Request
from ...engine.results import Completion
from ..errors import ApiError
from ..output.blocks import Block, BlocksCall
from ..output.call import new_id
from ..output.lazy_json import Encoded
from ..output.runs import Kind
from ..parsing import Json
from .errors import anthropic_error

_SIGNATURE = "unsigned"  # never checked, but clients send thinking back as text unless it has one
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {  # the type, and the field that holds the text
    Kind.REASONING: ("thinking_delta", "thinking"),
    Kind.TEXT: ("text_delta", "text"),
    Kind.CALL: ("input_json_delta", "partial_json"),
}


class MessageCall(BlocksCall):
    KEEP_ALIVE = 'event: ping\ndata: {"type":"ping"}\n\n'

    def __init__(self, request: Request, stream: bool, model: str) -> None:
        super().__init__(request, stream)
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}

    def error_events(self, error: ApiError) -> list[Json]:
        return [anthropic_error(error)]

    def _finished(self, completion: Completion) -> Json:
        content = [_content(block, done=True) for block in self._blocks]
        return self._head | {"content": content, **_ending(completion), "usage": self._usage()}

    def _opening_events(self) -> list[Json]:
        unset: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = self._usage() | {"output_tokens": 0}
        return [{"type": "message_start", "message": self._head | unset | {"usage": usage}}]

    def _block_start(self, block: Block) -> list[Json]:
        content = _content(block, done=False)
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def _block_delta(self, block: Block, text: str) -> Json:
        kind, name = _DELTAS[block.kind]
        return _delta_event(block, {"type": kind, name: text})

    def _block_stop(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind is Kind.REASONING:
            return [_delta_event(block, {"type": "signature_delta", "signature": _SIGNATURE}), stop]
        return [stop]

    def _closing_events(self, completion: Completion) -> list[Json]:
        delta = {"type": "message_delta", "delta": _ending(completion), "usage": self._usage()}
        return [delta, {"type": "message_stop"}]

    def _usage(self) -> Json:
        stats = self._request.stats
        cached = stats.cached_tokens  # read once, since the request may start meanwhile
        return {
            "input_tokens": stats.prompt_tokens - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": stats.generated_tokens,
        }


def _delta_event(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _content(block: Block, done: bool) -> Json:
    if block.kind is Kind.CALL:
        arguments = _input(block) if done else {}
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
    if block.kind is Kind.REASONING:
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if done else ""}
    return {"type": "text", "text": block.text}


def _input(block: Block) -> Json | Encoded:
    """Return a call's arguments. They must be an object, so a call that was cut inside them has none."""
    if block.cut_short:
        try:
            json.loads(block.text)
        except (ValueError, RecursionError):
            return {}
    return Encoded(block.text)


def _ending(completion: Completion) -> Json:
    reason = _STOP_REASONS[completion.finish_reason]
    if reason == "end_turn" and completion.stop_string is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": completion.stop_string}
    return {"stop_reason": reason, "stop_sequence": None}
