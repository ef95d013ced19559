"""The process that a backend runs in, so that the kit outlives a crash or a hang."""

import os
import signal
import traceback
from multiprocessing.connection import Connection
from typing import NamedTuple

from ...backends.registry import get_backend
from ...refimpl.errors import Error
from .suite import features, run_check
from .vectors import Vector


class Ready(NamedTuple):
    name: str
    features: set[str]


class Finished(NamedTuple):
    complaint: str = ""  # empty after a pass
    steps: str = ""  # that a state machine took


def serve(backend_name: str | None, examples: int, shrink: bool, pipe: Connection) -> None:
    """Say `Ready`. Then answer each `Check` with what its watch sees, and at last with `Finished`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    os.dup2(2, 1)  # a kernel's prints must not mix with the report
    try:
        backend = get_backend(backend_name)
    except Exception as error:
        reason = str(error) if isinstance(error, Error) else f"the backend did not load: {_summary(error)}"
        pipe.send(Finished(reason))
        return
    pipe.send(Ready(backend.name, features(backend)))

    def watch(vector: Vector | None) -> None:
        # The contract goes by name, because its strategy does not pickle.
        pipe.send(vector and (vector.contract.name, vector.arguments, vector.results))

    while True:
        check = pipe.recv()
        try:
            run_check(backend, check, examples, shrink, watch)
        except Exception as error:
            steps = getattr(error, "__notes__", ()) if check.stage == "machine" else ()
            pipe.send(Finished(_summary(error), "\n".join(steps)))
        else:
            pipe.send(Finished())


def _summary(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):  # Hypothesis saw a failure that did not happen again
        return f"{_summary(error.exceptions[0])}, though not on every call"
    if isinstance(error, AssertionError) and str(error):
        return str(error)
    where = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({where.filename}, line {where.lineno})"
