"""Writes one request's output as an entry of `choices`, whole or a piece at a time."""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain

from ...engine.request import Request
from ...engine.results import Completion, FinishReason, Logprob
from ...formats.tokenizers.tokenizer import Tokenizer
from ..output.runs import Kind, Run, runs_of, take_chunks
from ..parsing import Json

UNLIKELY = -9999.0  # JSON has no infinity


class Spellings(dict[int, str]):
    """Caches, for one call, the text that stands for each token in `logprobs`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def __missing__(self, token: int) -> str:
        data = self.tokenizer.token_bytes(token)
        try:
            self[token] = data.decode()
        except UnicodeDecodeError:  # part of a character
            self[token] = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        return self[token]


class Choice(ABC):
    """Writes a request's entries, with iterators for their longest lists, as `lazy_json` describes."""

    ID_PREFIX: str
    OBJECT: str
    CHUNK_OBJECT: str

    def __init__(self, request: Request, index: int, spellings: Spellings) -> None:
        self.request = request
        self._index = index
        self._spellings = spellings
        self._tokenizer = spellings.tokenizer
        self._scored = request.params.logprobs is not None
        self._begun = False
        self.bulky = self._scored  # its entries can be far longer than its output

    def whole(self) -> Json:
        assert self.request.completion is not None
        return self._whole(self.request.completion)

    def pieces(self) -> Iterator[Json]:
        """Yield the output since the last call. The finish reason has a piece to itself, as at OpenAI."""
        chunks = take_chunks(self.request)
        for run in runs_of(chunks):
            if self._shows(run) or not self._begun:
                yield self._piece(run, None)
                self._begun = True
        if chunks and (completion := chunks[-1].completion):
            yield self._piece(Run(Kind.TEXT, []), completion.finish_reason)

    def _shows(self, run: Run) -> bool:
        return not run.is_empty or bool(run.logprobs)

    @abstractmethod
    def _whole(self, completion: Completion) -> Json: ...

    @abstractmethod
    def _piece(self, run: Run, reason: FinishReason | None) -> Json: ...


class ChatChoice(Choice):
    ID_PREFIX = "chatcmpl-"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, request: Request, index: int, spellings: Spellings, with_sources: bool) -> None:
        super().__init__(request, index, spellings)
        self._with_sources = with_sources

    def _whole(self, completion: Completion) -> Json:
        message: Json = {"role": "assistant", "content": completion.text, "refusal": None}
        if completion.reasoning:
            message["reasoning_content"] = completion.reasoning
        if calls := completion.tool_calls:
            message["content"] = completion.text or None
            message["tool_calls"] = [_call(call.id, call.name, call.arguments) for call in calls]
        return self._entry({"message": message}, completion.logprobs or [], completion.finish_reason)

    def _shows(self, run: Run) -> bool:
        return super()._shows(run) or bool(self._with_sources and _sources(run))

    def _piece(self, run: Run, reason: FinishReason | None) -> Json:
        opening = {} if self._begun else {"role": "assistant", "content": "", "refusal": None}
        piece: Json = {"delta": opening | ({} if reason else _delta(run))}
        if self._with_sources:
            piece["sources"] = _sources(run)
        return self._entry(piece, run.logprobs, reason)

    def _entry(self, output: Json, logprobs: list[Logprob], reason: FinishReason | None) -> Json:
        content = (
            self._token(entry.token, entry.logprob)
            | {"top_logprobs": [self._token(*other) for other in entry.top.items()]}
            for entry in logprobs
        )
        return {
            "index": self._index,
            **output,
            "logprobs": {"content": content, "refusal": None} if self._scored else None,
            "finish_reason": reason,
        }

    def _token(self, token: int, logprob: float) -> Json:
        data = list(self._tokenizer.token_bytes(token))
        return {"token": self._spellings[token], "logprob": _finite(logprob), "bytes": data}


def _call(call_id: str | None, name: str | None, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _delta(run: Run) -> Json:
    """Write a run. Only a call's first piece has its id and name, since clients join all strings."""
    call = run.call
    if call is None:
        return {"reasoning_content" if run.kind is Kind.REASONING else "content": run.text}
    piece = _call(call.id, call.name, run.text) if call.id else {"function": {"arguments": run.text}}
    return {"tool_calls": [{"index": call.index} | piece]}


def _sources(run: Run) -> list[Json]:
    """List the drafter of each token. Text that was held back may come with no token of its own."""
    reasoning = run.kind is Kind.REASONING
    return [
        {"text": chunk.reasoning + chunk.text, "reasoning": reasoning, "drafter": chunk.source}
        for chunk in run.chunks
        if chunk.tokens or chunk.reasoning or chunk.text
    ]


class TextChoice(Choice):
    ID_PREFIX = "cmpl-"
    OBJECT = "text_completion"
    CHUNK_OBJECT = "text_completion"

    def __init__(self, request: Request, index: int, spellings: Spellings, echo: str | None) -> None:
        super().__init__(request, index, spellings)
        self._echo = echo  # the prompt's text, if it goes before the output
        self._prompt = request.prompt
        self.bulky |= echo is not None

    def _whole(self, completion: Completion) -> Json:
        return self._entry(completion.text, completion.logprobs or [], completion.finish_reason, first=True)

    def _piece(self, run: Run, reason: FinishReason | None) -> Json:
        return self._entry(run.text, run.logprobs, reason, first=not self._begun)

    def _entry(self, text: str, logprobs: list[Logprob], reason: FinishReason | None, first: bool) -> Json:
        echoed = self._echo if first and self._echo else ""
        return {
            "index": self._index,
            "text": echoed + text,
            "logprobs": self._logprobs(logprobs, echoed, first, bool(reason)) if self._scored else None,
            "finish_reason": reason,
        }

    def _logprobs(self, entries: list[Logprob], echoed: str, first: bool, last: bool) -> Json:
        if first:
            self._decoder = self._tokenizer.stream(self._prompt)
            self._offset = len(echoed)
        echoing = self._echo is not None
        if last and echoing and self.request.end_logprob:
            # Evaluation harnesses drop the last entry as the generated token's, whatever that token was.
            entries = [*entries, self.request.end_logprob]
        lengths = (len(self._decoder.push(entry.token)) for entry in entries)
        *offsets, self._offset = accumulate(lengths, initial=self._offset)

        unscored = self._prompt[:1] if first and echoing else []  # nothing comes before it
        if unscored:
            entries = [*self.request.prompt_logprobs, *entries]
            offsets = [*self._prompt_offsets(len(echoed)), *offsets]
        return {
            "tokens": [self._spellings[token] for token in (*unscored, *(entry.token for entry in entries))],
            "token_logprobs": [None] * len(unscored) + [_finite(entry.logprob) for entry in entries],
            "top_logprobs": chain([None] * len(unscored), map(self._top, entries)),
            "text_offset": offsets,
        }

    def _prompt_offsets(self, length: int) -> Iterable[int]:
        """Find where each token starts, counting from the end because encoding may add a BOS or a space."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        lengths = (len(decoder.decode(self._tokenizer.token_bytes(token))) for token in self._prompt)
        *starts, end = accumulate(lengths, initial=0)
        end += len(decoder.decode(b"", final=True))
        return (max(0, start + length - end) for start in starts)

    def _top(self, entry: Logprob) -> dict[str, float]:
        """Map the likeliest tokens, and the chosen one, by spelling. Of two alike, the likelier stays."""
        top: dict[str, float] = {}
        for token, logprob in (*entry.top.items(), (entry.token, entry.logprob)):
            top.setdefault(self._spellings[token], _finite(logprob))
        return top


def _finite(logprob: float) -> float:
    return logprob if logprob > UNLIKELY else UNLIKELY
