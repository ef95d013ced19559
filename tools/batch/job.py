"""From rows of the input to rows of the output. A row's bytes depend on nothing but the job and that row."""

import hashlib
import json
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..engine.engine import Engine
from ..engine.params import SamplingParams
from ..engine.request import Request
from ..formats.model import short_name
from ..wire import ApiError, Call, Json, prepare
from .rows import BadRow, CustomId, Entry, read_row

ID_PREFIX = "batch_req_"
MAX_HELD = 256  # finished rows that wait for an earlier one; then no more start until it is done
_PATHS = ("model", "draft_model", "ngram_static", "ngram_dynamic")
_CHANGE_ANSWERS = ("model", "quant", "inputs", "context")
# Version 1 ids hash exactly these fields of SamplingParams, whatever fields it gains.
_VERSION_1_PARAMS = (
    *("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop", "ignore_eos"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias", "logprobs"),
)


@dataclass(frozen=True)
class _Task:
    entry: Entry
    custom_id: CustomId
    call: Call | BadRow

    @property
    def requests(self) -> Sequence[Request]:
        return self.call.requests if isinstance(self.call, Call) else ()


class Job:
    """`model` holds the arguments of `LLM`, and `defaults` stand in for the fields that a row leaves out."""

    def __init__(self, model: dict[str, Any], defaults: SamplingParams) -> None:
        # An actor has another working folder, and so may the run that resumes.
        paths = {name: os.path.expanduser(model[name]) for name in _PATHS if model.get(name)}
        found = {name: os.path.abspath(path) for name, path in paths.items() if os.path.exists(path)}
        self.model: dict[str, Any] = model | found
        self._name, self._defaults = short_name(model["model"]), defaults

    @cached_property
    def id_prefix(self) -> str:
        """What every row's id starts with."""
        params = {name: getattr(self._defaults, name) for name in _VERSION_1_PARAMS}
        return ID_PREFIX + _digest([*map(self.model.get, _CHANGE_ANSWERS), params])[:8]

    def row_id(self, entry: Entry) -> str:
        return self.id_prefix + _digest([entry.row, entry.line.text.strip(), entry.line.fault])[:24]

    def answer(self, engine: Engine, entries: Iterable[Entry]) -> Generator[str, None, None]:
        """A line of JSON for each entry, in their order. They run side by side."""
        entries, held, due = iter(entries), dict[int, str](), 0

        def tasks() -> Iterator[_Task]:
            nonlocal due
            while len(held) < MAX_HELD and (entry := next(entries, None)):
                due = due or entry.row
                yield self._task(engine, entry)

        before = None
        while due != before:  # a round ends with the entries, or because too many rows were held
            before = due
            for task in engine.as_finished(tasks()):
                held[task.entry.row] = json.dumps(self._output_row(task))
                while due in held:
                    yield held.pop(due)
                    due += 1

    def _task(self, engine: Engine, entry: Entry) -> _Task:
        row, defaults = read_row(entry.line), self._defaults
        if isinstance(row, BadRow):
            return _Task(entry, row.custom_id, row)
        if defaults.seed is not None:  # so that a prompt that is repeated gets another sample each time
            defaults = replace(defaults, seed=((defaults.seed << 32) + entry.row) % 2**64)
        try:
            return _Task(entry, row.custom_id, prepare(engine, row.url, row.body, self._name, defaults))
        except ApiError as error:
            return _Task(entry, row.custom_id, _refused(row.custom_id, error))

    def _output_row(self, task: _Task) -> Json:
        """OpenAI's shape, with the id first."""
        row_id, line = self.row_id(task.entry), task.entry.line.number
        row = {"id": row_id, "custom_id": task.custom_id, "response": None, "error": None}
        if isinstance(task.call, BadRow):
            bad = task.call
        else:
            try:
                return row | {"response": _repeatable(task.call.response(), row_id.removeprefix(ID_PREFIX))}
            except ApiError as error:
                bad = _refused(task.custom_id, error)
        message = f"line {line}: {bad.message}"
        return row | {"error": {"code": bad.code, "message": message, "param": bad.param, "line": line}}


def _repeatable(body: Json, digest: str) -> Json:
    """Without what changes from run to run: a random id, the time, and what other rows left in the cache."""
    del body["usage"]["prompt_tokens_details"]
    body |= {"id": f"{body['id'].partition('-')[0]}-{digest}", "created": 0}
    return {"status_code": 200, "request_id": f"req_{digest}", "body": body}


def _refused(custom_id: CustomId, error: ApiError) -> BadRow:
    return BadRow(custom_id, error.code or "invalid_request", str(error), error.param)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
