"""Writes one request's output as an entry of `choices`, whole or a piece at a time."""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain

from ..engine.request import Request
from ..engine.results import Chunk, FinishReason, Logprob
from ..formats.tokenizers.tokenizer import Tokenizer
from .parsing import Json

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

    def __init__(
        self, request: Request, index: int, spellings: Spellings, echo: str | None, sources: bool
    ) -> None:
        self._sources = sources
        self.request = request
        self._index = index
        self._spellings = spellings
        self._tokenizer = spellings.tokenizer
        self._echo = echo  # the prompt's text, if it goes before the output
        self._prompt = request.prompt
        self._scored = request.params.logprobs is not None
        self._begun = False
        self.bulky = self._scored or echo is not None  # its entries can be far longer than its output

    def whole(self) -> Json:
        completion = self.request.completion
        assert completion is not None
        return self._entry(completion.text, completion.logprobs or [], completion.finish_reason, whole=True)

    def pieces(self) -> Iterator[Json]:
        """Yield the output since the last call. The finish reason has a piece to itself, as at OpenAI."""
        chunks = [self.request.chunks.popleft() for _ in range(len(self.request.chunks))]
        text = "".join(chunk.text for chunk in chunks)
        logprobs = [entry for chunk in chunks for entry in chunk.logprobs or ()]
        if text or logprobs or (chunks and (self._sources or not self._begun)):
            yield self._entry(text, logprobs, None, whole=False) | self._sources_of(chunks)
            self._begun = True
        if chunks and (completion := chunks[-1].completion):
            yield self._entry("", [], completion.finish_reason, whole=False) | self._sources_of([])

    def _sources_of(self, chunks: list[Chunk]) -> Json:
        if not self._sources:
            return {}
        shown = (chunk for chunk in chunks if chunk.tokens or chunk.text)
        return {"sources": [{"text": one.text, "reasoning": False, "drafter": one.source} for one in shown]}

    @abstractmethod
    def _entry(
        self, text: str, logprobs: list[Logprob], reason: FinishReason | None, whole: bool
    ) -> Json: ...


class ChatChoice(Choice):
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def _entry(self, text: str, logprobs: list[Logprob], reason: FinishReason | None, whole: bool) -> Json:
        message = {"role": "assistant", "content": text, "refusal": None}
        if self._begun and not whole:
            message = {} if reason else {"content": text}
        content = (
            self._token(entry.token, entry.logprob)
            | {"top_logprobs": [self._token(*other) for other in entry.top.items()]}
            for entry in logprobs
        )
        return {
            "index": self._index,
            "message" if whole else "delta": message,
            "logprobs": {"content": content, "refusal": None} if self._scored else None,
            "finish_reason": reason,
        }

    def _token(self, token: int, logprob: float) -> Json:
        data = list(self._tokenizer.token_bytes(token))
        return {"token": self._spellings[token], "logprob": _finite(logprob), "bytes": data}


class TextChoice(Choice):
    ID_PREFIX = "cmpl"
    OBJECT = "text_completion"
    CHUNK_OBJECT = "text_completion"

    def _entry(self, text: str, logprobs: list[Logprob], reason: FinishReason | None, whole: bool) -> Json:
        first = whole or not self._begun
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
