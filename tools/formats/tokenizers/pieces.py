"""Encodes a long text in pieces, with the ids of the whole. An encoder needs up to 200 bytes a character."""

import re
from collections.abc import Callable, Iterable, Iterator

from ....refimpl.errors import Error

PIECE = 2**14  # characters that are encoded at once, where the text can be cut
MAX_UNCUT = 2**22  # characters in a row in which no word ends
OVERLAP = 128  # characters that are encoded on each side of a cut, to see that it changes nothing

_WORD_END = re.compile(r"[^\W_](?=\W)")

Encoder = Callable[[str, bool], list[int]]  # (plain text, whether it starts the input) -> ids


class TextTooLong(Error):
    """A text was refused for its size. `size` completes the sentence "it has ..."."""

    def __init__(self, size: str) -> None:
        super().__init__(size)
        self.size = size

    def __str__(self) -> str:
        return f"the text is too long: it has {self.size}; give a shorter one"


def encode_in_pieces(
    encode: Encoder, text: str, first: bool, limit: int | None = None
) -> Iterator[list[int]]:
    """Yield the ids of `encode(text, first)`, a piece at a time.

    A piece is encoded with some text on both sides, whose ids are then dropped. Whatever the encoder does
    at the edge of its input, such as adding a space, thus happens only at the ends of the text.

    A long stretch that cannot be cut is first counted in slices, and refused if it has over `limit` tokens.
    Each slice may count a token or two too many, so the limit should leave some room.
    """
    start = 0
    overlap_ids = 0  # how many ids spell the overlap before `start`
    step = PIECE
    while True:
        cut = _word_end(text, start, step)
        if limit is not None and cut - start > 4 * PIECE:
            slices = (text[at : min(at + PIECE, cut)] for at in range(start, cut, PIECE))
            require_at_most((encode(piece, False) for piece in slices), limit)
        ids = encode(text[max(start - OVERLAP, 0) : cut + OVERLAP], first and start == 0)
        if cut == len(text):
            yield ids[overlap_ids:]
            return

        before = encode(text[cut - OVERLAP : cut], False)
        across = encode(text[cut - OVERLAP : cut + OVERLAP], False)
        after = across[len(before) :]
        if after and across[: len(before)] == before and ids[-len(after) :] == after:
            yield ids[overlap_ids : -len(after)]
            start = cut
            overlap_ids = len(before)
            step = PIECE
        else:  # a token spans the cut; growing the step by a ratio keeps the cost linear
            step = (cut - start) * 5 // 4


def _word_end(text: str, start: int, step: int) -> int:
    """The first end of a word that is `step` past `start`, or else the end of the text."""
    if found := _WORD_END.search(text, start + step, start + MAX_UNCUT):
        return found.end()
    if len(text) - start > MAX_UNCUT:
        raise TextTooLong(f"over {MAX_UNCUT:,} characters in a row in which no word ends")
    return len(text)


def at_most(pieces: Iterable[list[int]], limit: int | None) -> Iterator[list[int]]:
    """Yield the pieces, and raise `TextTooLong` once they have over `limit` ids in all."""
    count = 0
    for piece in pieces:
        count += len(piece)
        if limit is not None and count > limit:
            raise TextTooLong(f"over {limit} tokens")
        yield piece


def require_at_most(pieces: Iterable[list[int]], limit: int) -> None:
    """Count the ids of the pieces as `at_most` does, and keep none of them."""
    for _ in at_most(pieces, limit):
        pass
