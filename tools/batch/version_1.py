"""Resume a job whose rows have version 1 ids.

Those hash the model's name or path, and neither its content nor the context in effect. So a few of the rows
are answered again, and compared. The old rows stay as they are, and the new ones get version 2 ids.
"""

import json
import logging
import re
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from ..wire import Json
from .ids import digest
from .job import Answerer, Job
from .rows import Entry, Row, read_row

SAMPLE_ROWS = 4  # from each end of the output

# What version 1 hashes, whatever `LoadOptions` and `SamplingParams` have gained since.
_LOADING = ("model", "quant", "inputs", "context")
_SAMPLING = (
    *("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop", "ignore_eos"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias", "logprobs"),
)
# Version 1 left a model's reasoning in the content, between these markers and with white space around them.
_REASONING_FRAME = re.compile(r"</?think>|\[/?THINK\]|\s")


class Answered(NamedTuple):
    entry: Entry
    row: Json  # of the output


def settings_digest(job: Job) -> str:
    sampling = {name: getattr(job.defaults, name) for name in _SAMPLING}
    loading = [getattr(job.options, name) for name in _LOADING]
    if job.options.kv != "f16":
        loading.append(job.options.kv)
    # No job of version 1 had a later default, so one that is set must give another digest.
    return digest([*loading, job.changed_defaults() | sampling])[:8]


class Sample:
    """Keeps the rows to answer again: the first, the last, and those that a shorter context would change."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._first: list[Answered] = []
        self._last: deque[Answered] = deque(maxlen=SAMPLE_ROWS)
        self._longest: Answered | None = None
        self._too_long: Answered | None = None

    def add(self, entry: Entry, row: Json) -> None:
        answered = Answered(entry, row)
        if row["error"]:
            is_shorter = not self._too_long or len(entry.line.text) < len(self._too_long.entry.line.text)
            if row["error"]["code"] == "context_length_exceeded" and is_shorter:
                self._too_long = answered
        elif _is_repeatable(entry, self._job):
            (self._first if len(self._first) < SAMPLE_ROWS else self._last).append(answered)
            if not self._longest or _tokens(row, "total") > _tokens(self._longest.row, "total"):
                self._longest = answered

    def rows(self) -> list[Answered]:
        kept = filter(None, [*self._first, *self._last, self._longest, self._too_long])
        return list({answered.entry.row: answered for answered in kept}.values())


def differing_row(answerer: Answerer, sample: Sequence[Answered]) -> int | None:
    """Return the number of a row that shows another model or context, or None if no row does."""
    template = answerer.engine.files.chat_template
    if template and "strftime_now" in template.source:  # such a prompt holds the day on which it ran
        sample = [old for old in sample if old.row["error"] or not _is_chat(old.row)]

    confirmed = False
    doubtful = None  # a row whose difference may be a fault of version 1
    answers = [json.loads(text) for text in answerer.answer(old.entry for old in sample)]
    for (entry, old), new in zip(sample, answers, strict=True):
        if new["error"]:  # as before, or a request that version 1 should not have answered
            if new["error"]["code"] == "context_length_exceeded" and not old["error"]:
                return entry.row
        elif old["error"]:
            return entry.row
        elif _tokens(old, "prompt") != _tokens(new, "prompt"):
            doubtful = doubtful or entry.row
        elif list(map(_text, _choices(old))) == list(map(_text, _choices(new))):
            confirmed = True
        elif any(map(_stopped_in_the_reasoning, _choices(old), _choices(new))):
            continue
        elif all(map(_differ_only_by_an_end_token, _choices(old), _choices(new))):
            doubtful = doubtful or entry.row
        else:
            return entry.row

    if confirmed:
        return None
    if doubtful is None:
        logging.getLogger("tritspec").warning(
            "the earlier rows do not record their model's content, and none can be repeated to check it"
        )
    return doubtful


def _is_repeatable(entry: Entry, job: Job) -> bool:
    """False for a request that has a fresh seed, and for the kinds that version 1 answered wrongly."""
    row = read_row(entry.line)
    if not isinstance(row, Row):
        return False
    samples = row.body.get("temperature", job.defaults.temperature) != 0
    if samples and row.body.get("seed", job.defaults.seed) in (None, -1):
        return False
    match row.body.get("messages"):
        case [*_, {"role": "assistant"}]:  # it was closed, and is now continued
            return False
    has_control_bytes = "\\u00" in json.dumps(row.body, ensure_ascii=False)  # some tokenizers dropped them
    return not has_control_bytes and "reasoning_effort" not in row.body


def _differ_only_by_an_end_token(old: Json, new: Json) -> bool:
    """Version 1 ran past some end tokens, and stopped at some tokens that are none."""
    shorter, longer = sorted((old, new), key=lambda choice: len(_text(choice)))
    if shorter["finish_reason"] == "stop":
        return _text(longer).startswith(_text(shorter))
    return _text(longer) == _text(shorter)


def _stopped_in_the_reasoning(old: Json, new: Json) -> bool:
    """Version 1 looked for stop strings in the reasoning too."""
    reasoning = _REASONING_FRAME.sub("", new.get("message", {}).get("reasoning_content", ""))
    return bool(reasoning) and old["finish_reason"] == "stop" and reasoning.startswith(_text(old))


def _text(choice: Json) -> str:
    if message := choice.get("message"):
        return _REASONING_FRAME.sub("", message.get("reasoning_content", "") + (message["content"] or ""))
    return str(choice["text"]).lstrip(" ")  # version 1 left a space before a SentencePiece model's reply


def _choices(row: Json) -> list[Json]:
    return list(row["response"]["body"]["choices"])


def _tokens(row: Json, kind: str) -> int:
    return int(row["response"]["body"]["usage"][f"{kind}_tokens"])


def _is_chat(row: Json) -> bool:
    return "message" in _choices(row)[0]
