"""The two encoders of plain text: merge lists, run by `tokenizers`, and SentencePiece's scores."""

import heapq
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import tokenizers

from ....refimpl.errors import Error
from .vocabulary import SPACE

# Before tokenizers 1.0, only a batch lets other threads run meanwhile. It also starts a thread pool.
LONG_TEXT = 2**16


def merge_list_encoder(
    model: Mapping[str, Any], normalizer: Any, pre_tokenizer: Any, source: str
) -> Callable[[str], list[int]]:
    """An encoder from three parts of a tokenizer.json: JSON is what tokenizers 0.x and 1.x both take."""
    parts = {"model": model, "normalizer": normalizer, "pre_tokenizer": pre_tokenizer}
    with _blaming(source):
        built: Any = tokenizers.Tokenizer.from_str(
            json.dumps({"version": "1.0", "added_tokens": [], **parts})
        )
        if hasattr(built, "compile"):  # from 1.0 on
            built = built.compile()

    def encode(text: str) -> list[int]:
        with _blaming(source):  # the library finds some faults only when a text meets them
            if len(text) > LONG_TEXT:
                return list(built.encode_batch([text], add_special_tokens=False)[0].ids)
            return list(built.encode(text, add_special_tokens=False).ids)

    return encode


@contextmanager
def _blaming(source: str) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except (
        BaseException
    ) as error:  # the library raises a plain Exception, and Rust's panics are not even that
        raise Error(f"{source} is damaged ({' '.join(str(error).split()):.200}): download it again") from None


def encode_by_scores(text: str, ids: Mapping[str, int], scores: Sequence[float], unknown: int) -> list[int]:
    """Join the neighbours that spell the best-scoring token, the leftmost on a tie, until none do."""
    text = text.replace(" ", SPACE)
    # A piece is text[start : ends[start]]. One that has joined its left neighbour has the end 0.
    ends = list(range(1, len(text) + 1))
    previous = list(range(-1, len(text)))
    queue: list[tuple[float, int, int, int]] = []

    def offer(start: int) -> None:
        if start >= 0 and (middle := ends[start]) < len(text):
            token = ids.get(text[start : ends[middle]])
            if token is not None:
                heapq.heappush(queue, (-scores[token], start, middle, ends[middle]))

    for start in range(len(text)):
        offer(start)
    while queue:
        _, start, middle, end = heapq.heappop(queue)
        if ends[start] == middle and ends[middle] == end:
            ends[start], ends[middle], previous[end] = end, 0, start
            offer(previous[start])
            offer(start)

    tokens = []
    for piece in (text[start:end] for start, end in enumerate(ends) if end):
        if piece in ids:
            tokens.append(ids[piece])
        else:
            tokens += [ids.get(f"<0x{byte:02X}>", unknown) for byte in piece.encode()]
    return tokens
