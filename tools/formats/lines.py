"""The lines of a text of any size, one at a time. A line that is not text spoils no other."""

import codecs
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass

from .text import detect_encoding

LINE_LIMIT = 2**24  # characters: several times the text that the longest context holds

# No decoder gives a lone surrogate, so one can stand for the bytes that would not decode.
codecs.register_error("tritspec.mark", lambda error: ("\udcff", error.end))
_NOT_TEXT = re.compile("[\0\udcff]")


@dataclass(frozen=True)
class Line:
    number: int  # from 1, as an editor counts
    text: str  # without the line end
    fault: str | None = None  # why there is no text


def read_lines(file: io.BufferedReader) -> Iterator[Line]:
    """The lines that are not blank, each as soon as it has come. It takes what `read_text` takes."""
    start = file.peek(4096)
    encoding, rest = detect_encoding(start)
    file.read(len(start) - len(rest))
    reader, number = io.TextIOWrapper(file, encoding, "tritspec.mark"), 0
    try:
        while text := reader.readline(LINE_LIMIT + 1):
            number += 1
            text = text.removesuffix("\n")
            if len(text) > LINE_LIMIT:
                yield Line(number, "", f"it is over the limit of {LINE_LIMIT:,} characters: shorten it")
                while text and not text.endswith("\n"):
                    text = reader.readline(LINE_LIMIT)
            elif found := _NOT_TEXT.search(text):
                yield Line(number, "", f"column {found.end()} is not {encoding} text: save the file as UTF-8")
            elif (text := text.removeprefix("\ufeff")).strip():  # files that were joined keep their marks
                yield Line(number, text)
    finally:
        if not file.closed:
            reader.detach()  # or it would close the caller's file
