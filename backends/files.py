"""Atomic writes, for caches and for users' files alike."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..refimpl.errors import Error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a new file that takes the place of `path` only if the block finishes.

    A link stays a link, and a file keeps its permissions. A rename would destroy a device or a pipe.
    """
    if path.exists() and not path.is_file():
        raise Error(f"{path} is a folder, a device or a pipe: name a file")
    path = Path(os.path.realpath(path))
    partial = _partial(path)
    try:
        with partial.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, partial)
            yield file
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def require_vacant(path: Path) -> None:
    if path.is_symlink() or (path.exists() and not (path.is_dir() and not any(path.iterdir()))):
        raise Error(f"{path} already exists: name a new folder, or remove that one")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder that gets the name `path` only if the block finishes. Nothing is ever replaced."""
    require_vacant(path)
    path = path.resolve()
    partial = _partial(path)
    try:
        partial.mkdir(parents=True)
        yield partial
        with suppress(FileNotFoundError):
            path.rmdir()  # which fails unless it is still empty
        partial.rename(path)
    except OSError as error:
        raise Error(f"cannot write {path} ({error.strerror}): check the path and the free space") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
