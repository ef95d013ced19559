"""Text and JSON files, as editors and shells on any system save them."""

import codecs
import io
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from ...refimpl.errors import Error

SIZE_LIMIT = 256 * 2**20  # bytes; it also ends a read of /dev/zero

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "UTF-8",
    codecs.BOM_UTF32_LE: "UTF-32-LE",
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
}


def detect_encoding(data: bytes) -> tuple[str, bytes]:
    """The encoding of a file that starts with `data`, and `data` without its byte order mark."""
    mark = next((mark for mark in _BYTE_ORDER_MARKS if data.startswith(mark)), b"")
    return _BYTE_ORDER_MARKS[mark] if mark else _unmarked_encoding(data), data.removeprefix(mark)


def decode_blocks(blocks: Iterable[bytes], source: str) -> Iterator[str]:
    """The text in a file's blocks, with LF line ends. `source` names the file in errors."""
    blocks = iter(blocks)
    encoding, first = detect_encoding(next(blocks, b""))
    decoder, with_lf = codecs.getincrementaldecoder(encoding)(), io.IncrementalNewlineDecoder(None, True)
    line = column = 1
    for block in chain([first], blocks, [None]):
        try:
            text, byte = with_lf.decode(decoder.decode(block or b"", block is None), block is None), None
        except UnicodeDecodeError as error:
            text = with_lf.decode(error.object[: error.start].decode(encoding), final=True)
            byte = error.object[error.start]
        text, nul, _ = text.partition("\0")
        line += text.count("\n")
        column = len(text) - text.rfind("\n") if "\n" in text else column + len(text)
        place = f"line {line}, column {column}"
        if nul:
            raise Error(f"{source} is not text (a NUL at {place}): give a text file saved as UTF-8")
        if byte is not None:
            raise Error(f"{source} is not {encoding} text (byte 0x{byte:02X} at {place}): save it as UTF-8")
        yield text


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the system's errors into ones that name the file and the remedy."""
    try:
        yield
    except FileNotFoundError:
        raise Error(f"{path} does not exist: check the path") from None
    except IsADirectoryError:
        raise Error(f"{path} is a folder: name a file") from None
    except OSError as error:
        raise Error(f"cannot read {path} ({error.strerror}): check the path and its permissions") from None


def read_text(path: Path) -> str:
    """The text of a file or a pipe."""
    with reading(path), path.open("rb") as file:
        return _read_all(file, str(path))


def read_standard_input() -> str:
    return _read_all(sys.stdin.buffer, "standard input")


def _read_all(file: BinaryIO, source: str) -> str:
    blocks, size = [], 0
    while block := file.read(2**20):
        blocks.append(block)
        if (size := size + len(block)) > SIZE_LIMIT:
            raise Error(f"{source} is over the limit of {SIZE_LIMIT >> 20} MiB for text: give a smaller file")
    return "".join(decode_blocks(blocks, source))


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    remedy = "correct it or download it again"
    try:
        value = json.loads(read_text(path))
    except RecursionError:
        raise Error(f"{path} nests its JSON too deeply: {remedy}") from None
    except ValueError as error:
        raise Error(f"{path} is not valid JSON ({error}): {remedy}") from None
    if not isinstance(value, dict):
        raise Error(f"{path} does not hold a JSON object: {remedy}")
    return value


def _unmarked_encoding(data: bytes) -> str:
    """UTF-8 text has no zero bytes. UTF-16 has one in each ASCII character, always on the same side."""
    sample = data[:4096]
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if len(data) % 2 == 0 and abs(even - odd) > len(sample) / 4:
        return "UTF-16-BE" if even > odd else "UTF-16-LE"
    return "UTF-8"
