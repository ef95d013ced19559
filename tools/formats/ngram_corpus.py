"""The tokens of a text file of any size, a piece at a time."""

import codecs
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ...backends.checkpoint import Progress, no_progress
from ...refimpl.errors import Error
from .text import detect_encoding
from .tokenizer import Tokenizer

PIECE = 2**16  # the most characters that are encoded at once
_LAST_WORD_END = re.compile(r".*[^\W_](?=[ \n])", re.DOTALL)  # where pre-tokenizers split anyway


def read_tokens(path: Path, tokenizer: Tokenizer, progress: Progress = no_progress) -> Iterator[list[int]]:
    """The ids of the whole text, unless it has PIECE characters in a row in which no word ends."""
    before = ""
    for piece in _pieces(_decode(path, progress)):
        # A tokenizer may put BOS or a space before a text. The character before the piece takes those.
        yield tokenizer.encode(before + piece)[len(tokenizer.encode(before)) if before else 0 :]
        before = piece[-1]


def _pieces(texts: Iterator[str]) -> Iterator[str]:
    held = ""
    for text in texts:
        held += text
        while len(held) > PIECE:
            word = _LAST_WORD_END.match(held, 0, PIECE)
            cut = word.end() if word else PIECE
            yield held[:cut]
            held = held[cut:]
    if held:
        yield held


def _decode(path: Path, progress: Progress) -> Iterator[str]:
    """The text that `read_text` would give, with no limit on its size."""
    blocks = _blocks(path, progress)
    encoding, data = detect_encoding(next(blocks, b""))
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line, final = 1, False
    while not final:
        try:
            text = decoder.decode(data, final := not data)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(encoding).count("\n")
            byte = error.object[error.start]
            raise Error(
                f"{path} is not {encoding} text (byte 0x{byte:02X} on line {line}): save it as UTF-8"
            ) from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise Error(f"{path} is not text (a NUL on line {line}): give a text file saved as UTF-8")
        yield text
        data, line = next(blocks, b""), line + text.count("\n")


def _blocks(path: Path, progress: Progress) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # zero for a pipe
            while block := file.read(PIECE):
                yield block
                if size and file.seekable():
                    progress(f"Reading {path.name}", file.tell(), size)
    except OSError as error:
        raise Error(f"cannot read {path} ({error.strerror}): check the path and its permissions") from None
