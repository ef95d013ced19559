"""Writes a response, whose output has an item for each block, and the events that stream it."""

import time
from itertools import count

from ...engine.request import Request
from ...engine.results import Completion
from ..errors import ApiError
from ..output.blocks import Block, BlocksCall
from ..output.call import new_id
from ..output.runs import Kind
from ..parsing import Json

_ID_PREFIXES = {Kind.REASONING: "rs", Kind.TEXT: "msg", Kind.CALL: "fc"}
_STREAMS = {Kind.REASONING: "reasoning_text", Kind.TEXT: "output_text", Kind.CALL: "function_call_arguments"}


class ResponseCall(BlocksCall):
    """`repeated` holds the fields of the request that its response must have too."""

    def __init__(self, request: Request, stream: bool, model: str, repeated: Json) -> None:
        super().__init__(request, stream)
        self._id = new_id("")
        self._sequence = count()
        self._head = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "temperature": request.params.temperature,
            "top_p": request.params.top_p,
            "max_output_tokens": request.params.max_tokens,
            "store": False,
            **repeated,
        }

    @property
    def bulky(self) -> bool:
        return not self._begun or self.done  # the first and last events repeat the tools

    def error_events(self, error: ApiError) -> list[Json]:
        """OpenAI's SDKs raise for the first event, and Codex reads only the second."""
        details = error.body["error"]
        failure = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        events = [] if self._begun else self._opening_events()
        events.append(details | error.body | {"type": "error", "sequence_number": next(self._sequence)})
        return [*events, self._event("failed", response=self._response("failed", error=failure))]

    def _finished(self, completion: Completion) -> Json:
        stats = completion.stats
        usage = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": stats.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": stats.reasoning_tokens},
            "total_tokens": stats.prompt_tokens + stats.generated_tokens,
        }
        output = [self._item(block, done=True) for block in self._blocks]
        if completion.finish_reason == "length":
            details = {"reason": "max_output_tokens"}
            return self._response("incomplete", output=output, usage=usage, incomplete_details=details)
        return self._response("completed", output=output, usage=usage)

    def _opening_events(self) -> list[Json]:
        response = self._response("in_progress")
        return [self._event("created", response=response), self._event("in_progress", response=response)]

    def _block_start(self, block: Block) -> list[Json]:
        item = self._item(block, done=False)
        events = [self._event("output_item.added", output_index=block.index, item=item)]
        if block.kind is not Kind.CALL:
            events.append(self._block_event(block, "content_part.added", part=_part(block)))
        return events

    def _block_delta(self, block: Block, text: str) -> Json:
        return self._stream_event(block, "delta", delta=text)

    def _block_stop(self, block: Block) -> list[Json]:
        if block.kind is Kind.CALL:
            events = [self._stream_event(block, "done", name=block.name, arguments=block.text)]
        else:
            events = [self._stream_event(block, "done", text=block.text)]
            events.append(self._block_event(block, "content_part.done", part=_part(block)))
        item = self._item(block, done=True)
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def _closing_events(self, completion: Completion) -> list[Json]:
        response = self._finished(completion)
        return [self._event(response["status"], response=response)]

    def _response(self, status: str, **fields: object) -> Json:
        unset: Json = {"output": [], "usage": None, "error": None, "incomplete_details": None}
        return self._head | {"status": status} | unset | fields

    def _item(self, block: Block, done: bool) -> Json:
        ending = "incomplete" if block.cut_short else "completed"
        head = {"id": self._item_id(block), "status": ending if done else "in_progress"}
        if block.kind is Kind.CALL:
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return {"type": "function_call", **head, **call}
        content = [_part(block)] if done else []
        if block.kind is Kind.REASONING:
            return {"type": "reasoning", **head, "summary": [], "content": content}
        return {"type": "message", **head, "role": "assistant", "content": content}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _stream_event(self, block: Block, stage: str, **fields: object) -> Json:
        if block.kind is Kind.TEXT:
            fields["logprobs"] = []
        return self._block_event(block, f"{_STREAMS[block.kind]}.{stage}", **fields)

    def _block_event(self, block: Block, kind: str, /, **fields: object) -> Json:
        if block.kind is not Kind.CALL:
            fields["content_index"] = 0
        return self._event(kind, item_id=self._item_id(block), output_index=block.index, **fields)

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields}


def _part(block: Block) -> Json:
    if block.kind is Kind.REASONING:
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}
