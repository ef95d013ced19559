"""Starts the resident threads."""

import threading
from collections.abc import Callable

from ..refimpl.errors import Error


def start_thread(name: str, run: Callable[[], None]) -> threading.Thread:
    """Start a thread that does not keep the process alive."""
    thread = threading.Thread(target=run, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError as reason:
        raise Error(
            f"the system refuses another thread ({reason}): raise its limit on threads, or use fewer (-t)"
        ) from None
    return thread
