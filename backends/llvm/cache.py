"""The disk cache of compiled code and repacked weights. Whatever goes wrong with it is only a miss."""

import logging
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import platformdirs
import xxhash

from ...refimpl.errors import Error
from ..files import replacing

CHUNK = 1 << 20  # read and hashed while it is still in the CPU's cache
DIGEST = 16


def cache_folder() -> Path:
    return Path(os.environ.get("TRITSPEC_CACHE") or platformdirs.user_cache_dir("tritspec", appauthor=False))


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
        checksum = xxhash.xxh3_128()
        try:
            with self.path.open("rb") as file:
                if len(key := file.read(DIGEST)) == DIGEST and key != self._key:
                    return False  # another version of the code wrote it
                for chunk in _chunks(payload):
                    checksum.update(chunk[: file.readinto(chunk)])
                if file.read(DIGEST + 1) == checksum.digest():
                    return True
        except OSError:
            return False
        _warn_once(f"a file in the cache {cache_folder()} is damaged; rebuilding it")
        return False

    def write(self, payload: memoryview) -> None:
        try:
            cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds code that we run
            self.path.parent.mkdir(mode=0o700, exist_ok=True)
            with replacing(self.path) as file:
                file.writelines([self._key, *_chunks(payload), xxhash.xxh3_128_digest(payload)])
        except (OSError, Error) as error:
            reason = getattr(error, "strerror", error)
            _warn_once(
                f"cannot write to the cache {cache_folder()} ({reason}), so starts will be slow; "
                "set TRITSPEC_CACHE to another folder"
            )


def _chunks(payload: memoryview) -> Iterator[memoryview]:
    return (payload[start : start + CHUNK] for start in range(0, len(payload), CHUNK))


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("tritspec").warning(message)
