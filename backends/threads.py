"""Starts the resident threads."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..refimpl.errors import Error


def start_thread(name: str, run: Callable[[], None]) -> threading.Thread:
    """Start a thread that does not keep the process alive."""
    thread = threading.Thread(target=run, name=name, daemon=True)
    with refusing_threads():
        thread.start()
    return thread


@contextmanager
def refusing_threads() -> Iterator[None]:
    """Turn the system's refusal to start a thread into an `Error` that names the remedy."""
    try:
        yield
    except RuntimeError as reason:
        raise Error(
            f"the system refuses another thread ({reason}): raise its limit on threads, or use fewer (-t)"
        ) from None
