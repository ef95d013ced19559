"""The resident threads. They are Python threads that spend their working life inside one native call."""

import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable

import numpy as np

from ...refimpl.errors import Error
from . import workers
from .jit import bind
from .kernel import Call
from .program import Program
from .targets import Target


class Pool:
    """Runs one program at a time, on the calling thread and `threads - 1` workers."""

    def __init__(self, target: Target, threads: int) -> None:
        self.target, self.threads = target, threads
        self._start()

    def _start(self) -> None:
        self._process, self._running = os.getpid(), threading.Lock()
        self._control = np.zeros(workers.CLAIMS + self.threads * workers.MAX_PHASES, np.int64)
        self._control[workers.THREADS], self._control[workers.YIELD] = self.threads, _yield_address()
        self._lead = bind(self.target, Call(workers.emit_lead, self._control))
        serve = bind(self.target, Call(workers.emit_serve, self._control))
        self._workers = [_Worker(serve, thread) for thread in range(1, self.threads)]
        for worker in self._workers:
            weakref.finalize(self, worker.retire)

    def run(self, program: Program, phases: range | None = None, long: bool = False) -> None:
        """Run the program, or some of its phases. Ctrl-C stops a `long` run after the items in hand."""
        phases = range(len(program)) if phases is None else phases
        if not 0 <= phases.start <= phases.stop <= min(len(program), workers.MAX_PHASES):
            raise Error(
                f"cannot run phases {phases.start} to {phases.stop}: the limit is {workers.MAX_PHASES}"
            )
        if self._process != os.getpid():  # a fork keeps the code but not the threads
            self._start()
        with self._running:
            control = self._control
            control[workers.TABLE], control[workers.ABORT] = program.address, 0
            control[workers.FIRST], control[workers.STOP] = phases.start, phases.stop
            for worker in self._workers:
                worker.wake()
            if long and threading.current_thread() is threading.main_thread():
                self._lead_from_another_thread(program)
            else:
                self._lead()

    def _lead_from_another_thread(self, program: Program) -> None:
        """Python handles signals only in the main thread, and only outside native code."""
        returned = threading.Event()

        def lead(keep_alive: Program) -> None:
            self._lead()
            returned.set()

        leader = threading.Thread(target=lead, args=(program,), name="tritspec-0", daemon=True)
        try:
            leader.start()
            while not returned.wait(0.1):  # on Windows, a wait with no limit ignores Ctrl-C
                pass
        except BaseException:
            self._control[workers.ABORT] = 1
            if leader.ident is not None:
                returned.wait()
            raise


class _Worker:
    """It holds no reference to its pool, so that dropping the pool ends it."""

    def __init__(self, serve: Callable[..., None], thread: int) -> None:
        self._alarm, self._retired = threading.Event(), False
        threading.Thread(
            target=self._live, args=(serve, thread), name=f"tritspec-{thread}", daemon=True
        ).start()

    def _live(self, serve: Callable[..., None], thread: int) -> None:
        while self._alarm.wait():
            self._alarm.clear()
            if self._retired:
                return
            serve(thread=thread)

    def wake(self) -> None:
        """Even if it seems awake: it may have left `serve`, and be waiting for the GIL to go to sleep."""
        if not self._alarm.is_set():
            self._alarm.set()

    def retire(self) -> None:
        self._retired = True
        self._alarm.set()


def _yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
