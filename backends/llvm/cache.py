"""The disk cache of compiled code and repacked weights. Whatever goes wrong with it is only a miss."""

import logging
import os
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cache
from io import BufferedReader
from pathlib import Path

import platformdirs
import xxhash

from ...refimpl.errors import Error
from ..files import replacing

CHUNK = 1 << 20  # read and hashed while it is still in the CPU's cache
DIGEST = 16


def cache_folder() -> Path:
    return Path(os.environ.get("TRITSPEC_CACHE") or platformdirs.user_cache_dir("tritspec", appauthor=False))


def make_cache_folder() -> Path:
    cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds code that we run
    return cache_folder()


def digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


@cache
def source_digest(*patterns: str) -> str:
    """A hash of the package's own files, so that no entry outlives the code that made it."""
    root = Path(__file__).parents[2]
    paths = [path for pattern in patterns for path in sorted(root.glob(pattern))]
    return xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in paths))


class Entry:
    """A file that holds the hash of its key, a payload, and the hash of that payload."""

    def __init__(self, name: str, key: str) -> None:
        self.path = cache_folder() / name
        self._key = xxhash.xxh3_128_digest(key.encode())

    def read(self) -> bytes | None:
        try:
            payload = bytearray(max(0, self.path.stat().st_size - 2 * DIGEST))
        except OSError:
            return None
        return bytes(payload) if self.read_into(memoryview(payload)) else None

    def read_into(self, payload: memoryview) -> bool:
        """Fill `payload` and return True, if the entry is there, current and whole."""
        if file := self._open(payload[start : start + CHUNK] for start in range(0, len(payload), CHUNK)):
            file.close()
        return file is not None

    def open(self, size: int) -> BufferedReader | None:
        """The checked file, at the start of its payload of `size` bytes. None of it is kept in memory."""
        chunk = memoryview(bytearray(CHUNK))
        return self._open(chunk[: size - start] for start in range(0, size, CHUNK))

    def _open(self, chunks: Iterable[memoryview]) -> BufferedReader | None:
        checksum = xxhash.xxh3_128()
        try:
            with ExitStack() as unless_whole:
                file = unless_whole.enter_context(self.path.open("rb"))
                if len(key := file.read(DIGEST)) == DIGEST and key != self._key:
                    return None  # another version of the code wrote it
                for chunk in chunks:
                    checksum.update(chunk[: file.readinto(chunk)])
                if file.read(DIGEST + 1) == checksum.digest():
                    file.seek(DIGEST)
                    unless_whole.pop_all()
                    return file
        except OSError:
            return None
        _warn_once(f"a file in the cache {cache_folder()} is damaged; rebuilding it")
        return None

    def write(self, payload: memoryview) -> None:
        """Store the payload if that can be done, and otherwise warn."""
        try:
            self.store([payload])
        except (OSError, Error) as error:
            _warn_once(cannot_write(error, "so starts will be slow"))

    def store(self, parts: Iterable[memoryview]) -> None:
        checksum = xxhash.xxh3_128()
        make_cache_folder()
        self.path.parent.mkdir(mode=0o700, exist_ok=True)
        with replacing(self.path) as file:
            file.write(self._key)
            for part in parts:
                file.write(part)
                checksum.update(part)
            file.write(checksum.digest())


def cannot_write(error: Exception, consequence: str) -> str:
    return (
        f"cannot write to the cache {cache_folder()} ({getattr(error, 'strerror', error)}), {consequence}; "
        "set TRITSPEC_CACHE to another folder"
    )


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("tritspec").warning(message)
