"""The file of answers, which is also the job's only record of how far it has come.

Rows are appended in the input's order, and each starts with an id that hashes its request and the job's
settings. So a kill can only cut the last row short, and reading both files in step proves that they match.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NoReturn

from ...refimpl.errors import Error
from .job import ID_PREFIX, Job
from .rows import Entry

_OPENING = b'{"id": "'


@dataclass
class Tally:
    """Of every row in the file."""

    rows: int = 0
    resumed: int = 0  # the rows that an earlier run wrote
    failed: int = 0
    cut_short: int = 0  # by max_tokens or the context
    first_error: str | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def add(self, text: str | bytes) -> None:
        row = json.loads(text)
        self.rows += 1
        if row["error"]:
            self.failed += 1
            self.first_error = self.first_error or row["error"]["message"]
        else:
            body = row["response"]["body"]
            self.cut_short += any(choice["finish_reason"] == "length" for choice in body["choices"])
            self.prompt_tokens += body["usage"]["prompt_tokens"]
            self.completion_tokens += body["usage"]["completion_tokens"]


class Output:
    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path, self.tally = file, path, Tally()

    def resume(self, job: Job, entries: Iterator[Entry]) -> Iterator[Entry]:
        """The entries that have no answer yet. The file changes only once all of it has proved to be ours."""
        file = self._file
        file.seek(0)
        for entry in entries:
            start, expected = file.tell(), _OPENING + job.row_id(entry).encode()
            text = file.readline(len(expected))
            if text != expected and not (expected.startswith(text) and len(text) < len(expected)):
                self._refuse(job, text, f"its row {entry.row} does not answer line {entry.line.number}")
            text += file.readline()
            if not text.endswith(b"\n"):
                file.truncate(start)
                return chain([entry], entries)
            try:
                self.tally.add(text)
            except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
                raise Error(
                    f"row {entry.row} of {self._path} is damaged: delete it and the rows after it"
                ) from None
            self.tally.resumed += 1
        if text := file.readline(4096):
            self._refuse(job, text, "it has more rows than this one")
        return entries

    def append(self, text: str) -> None:
        self._file.write(text.encode() + b"\n")
        self._file.flush()
        self.tally.add(text)

    def _refuse(self, job: Job, found: bytes, mismatch: str) -> NoReturn:
        if not found.startswith(_OPENING + ID_PREFIX.encode()):
            cause = f"is not the output of a batch (see its line {self.tally.rows + 1})"
        elif not found.startswith(_OPENING + job.id_prefix.encode()):
            cause = "was written with another model or other flags, and only those can resume it"
        else:
            cause = f"belongs to another input ({mismatch})"
        raise Error(f"{self._path} {cause}: name a new file, or remove that one")


@contextmanager
def open_output(path: Path, source: BinaryIO) -> Iterator[Output]:
    """Locked until the block or the process ends."""
    if str(path) == "-" or (path.exists() and not path.is_file()):
        raise Error(f"{path} is a folder, a device or a pipe: name a file, which a later run can resume")
    try:
        file = path.open("a+b")
    except OSError as error:
        raise Error(f"cannot write {path} ({error.strerror}): check the path and its permissions") from None
    with file:
        if os.path.sameopenfile(file.fileno(), source.fileno()):
            raise Error(f"{path} is the input: name another file for the answers")
        try:
            _lock(file)
        except (BlockingIOError, PermissionError):
            raise Error(f"another run is writing {path}: wait for it to end, or name another file") from None
        yield Output(file, path)
        os.fsync(file.fileno())


def _lock(file: BinaryIO) -> None:
    """The file itself, and not one beside it, so that the lock holds under any name and leaves no litter."""
    if sys.platform == "win32":
        import msvcrt

        file.seek(2**31 - 2)  # locked bytes cannot be read, so take one that few files reach
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
