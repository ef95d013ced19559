"""Reads one open file from several threads."""

import os
import sys
import threading
from io import BufferedRandom, BufferedReader

_SEEKING = threading.Lock()  # Python on Windows cannot read at an offset


def read_at(file: BufferedReader | BufferedRandom, offset: int, into: memoryview) -> int:
    """Read from an offset, and return how many bytes came. Several threads may read one file at once."""
    if sys.platform == "win32":
        with _SEEKING:
            file.seek(offset)
            return file.readinto(into)
    return os.preadv(file.fileno(), [into], offset)  # a forked process shares the file's position
