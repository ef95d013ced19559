"""Lets one thread stop the native work of another."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from ..refimpl.errors import Error


class Cancelled(Error):
    """The work stopped early, because its `Cancellation` was set."""


class Cancellation:
    """A flag that any thread may set, and that kernels' threads read between work items."""

    def __init__(self) -> None:
        self.word = np.zeros(1, np.int64)
        self.address = self.word.ctypes.data

    def set(self) -> None:
        self.word[0] = 1

    def check(self) -> None:
        """Raise `Cancelled` if the flag is set."""
        if self.word.item():
            raise Cancelled("the work was cancelled, or its model was closed")

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Make this the flag that the calling thread's steps obey."""
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)


_NEVER_SET = Cancellation()
_CURRENT = ContextVar("cancellation", default=_NEVER_SET)


def current_cancellation() -> Cancellation:
    return _CURRENT.get()
