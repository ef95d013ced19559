"""Run checks on a backend in a worker process, and start another when one crashes or hangs."""

import multiprocessing
import shlex
import signal
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

from ...refimpl.errors import Error
from .check import EXAMPLES
from .report import Outcome, Status, describe
from .suite import Check
from .vectors import BY_NAME, Vector, write_vector
from .worker import Finished, Ready, serve

TIMEOUT = 60.0  # seconds for one example, with any compiling that it needs


class _Lost(Exception):
    def __init__(self, status: Status, complaint: str) -> None:
        super().__init__(complaint)
        self.status = status


class Runner:
    """Close it after use. `backend` is a name that `get_backend` knows."""

    def __init__(
        self, backend: str | None, examples: int = EXAMPLES, shrink: bool = True, timeout: float = TIMEOUT
    ) -> None:
        self._backend, self._examples, self._shrink, self._timeout = backend, examples, shrink, timeout
        name, self.features = self._start()
        self.name = backend or name

    def run(self, check: Check) -> Outcome:
        if self.features.isdisjoint(check.needs):
            return Outcome(check.name, check.clause, "unsupported")
        if not self._process.is_alive():
            self._start()
        self._pipe.send(check)
        call = None
        try:
            while not isinstance(message := self._receive(self._timeout), Finished):
                call = message
        except _Lost as lost:
            return self._failure(check, lost.status, Finished(str(lost)), call)
        if message.complaint:
            return self._failure(check, "fail", message, call)
        return Outcome(check.name, check.clause, "pass")

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _start(self) -> Ready:
        context = multiprocessing.get_context("spawn")  # neither thread pools nor CUDA survive a fork
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=serve, args=(self._backend, self._examples, self._shrink, theirs), daemon=True
        )
        self._process.start()
        theirs.close()
        try:
            greeting = self._receive(max(self._timeout, TIMEOUT))
        except _Lost as lost:
            raise Error(f"the backend did not load ({lost}): try its entry point on its own") from None
        if not isinstance(greeting, Ready):
            self.close()
            raise Error(greeting.complaint)
        return greeting

    def _receive(self, seconds: float) -> Any:
        try:
            if self._pipe.poll(seconds):
                return self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(seconds)
            self.close()
            code = self._process.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise _Lost("crash", f"the process died: {cause}") from None
        self.close()
        raise _Lost("hang", f"no answer in {seconds:g} s")

    def _failure(self, check: Check, status: Status, finished: Finished, call: Any) -> Outcome:
        if call:
            vector = Vector(BY_NAME[call[0]], *call[1:])
            path = Path(check.subject) if check.stage == "replay" else self._save(check, vector)
            shown, options = describe(vector), ["--replay", str(path)]
        else:
            shown, options = finished.steps, ["--only", check.name, "--examples", str(self._examples)]
        replay = shlex.join(["tritspec", "conform", self.name, *options])
        return Outcome(check.name, check.clause, status, finished.complaint, shown, replay)

    def _save(self, check: Check, vector: Vector) -> Path:
        path = self._folder / f"{check.stage}-{check.subject}.safetensors"
        write_vector(path, vector)
        return path

    @cached_property
    def _folder(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="tritspec-conform-"))
