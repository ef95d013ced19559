"""The native side of the thread pool: how threads share a program's parts.

Each thread works through its own share of a stage from the front. If the stage is not finished soon after
that, it takes what is left of the others' shares from the back. Threads wait for parts to be finished, never
for each other, so one that is asleep or has yielded its core delays nobody.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ...codegen.call import Kernel, LongPointer
from ...codegen.vector import I64, Loop, Pointer, Value, Variable
from .lookahead import Address, Lookahead
from .program import ITEM_BYTES, PARTS
from .stages import Part, Stages

# The words of the control block. Those that change during a run have two cache lines each.
THREADS, YIELD, TABLE, FIRST, STOP, TICKETS, CANCELLATION, DISMISSED = range(8)
OPEN, RECORDS = 16, 32
# The words of each thread's record. CLAIMS has one for each stage: the parts taken from the thread's share.
FINISHED, INSIDE, CLAIMS = 0, 16, 32
MAX_LOOPS = 1 << 14
RECORD_WORDS = CLAIMS + MAX_LOOPS + 16  # an odd number of line pairs, so records fall in different cache sets

PATIENCE = 30  # looks at a barrier before a thread steals: a part's owner is often about to take it
PAUSES = 100  # before a waiting thread starts to yield: with more threads than cores, spinning costs ms
# Before a worker goes to sleep. On a free core they last a few milliseconds, which bridges the gap between
# steps. On a busy one each yield gives away a time slice, so they last seconds and cost next to nothing.
IDLE_ROUNDS = 10000
FROM_BACK = 1 << 32  # a claims word counts the parts taken from the front, and above that from the back


def control_block(threads: int) -> NDArray[np.int64]:
    words = np.zeros(RECORDS + threads * RECORD_WORDS + 16, np.int64)
    control = words[-words.ctypes.data % 128 // 8 :]  # at the start of a pair of cache lines
    control[THREADS] = threads
    return control


def emit_lead(k: Kernel, control: LongPointer) -> None:
    """Open the run to the workers, take part as thread 0, and return once none of them is inside it."""
    _stages(k, control).plan()
    with k.loop(control[THREADS]) as thread:
        _record(control, thread)[FINISHED] = 0
        with k.loop(control[STOP], start=control[FIRST]) as index:
            _record(control, thread)[index + CLAIMS] = 0
    control[TICKETS] += 1
    (control + OPEN).atomic("xchg", control[TICKETS])

    _take_part(k, control, control[TICKETS])

    (control + OPEN).atomic("xchg", 0)
    rounds = k.zeros(I64)
    with k.loop(control[THREADS]) as thread, k.forever() as waiting:
        waiting.leave_if((_record(control, thread) + INSIDE).atomic_load().equals(0))
        _relax(k, rounds, partial(_yield, k, control))


def emit_serve(k: Kernel, control: LongPointer) -> None:
    """Take part in every run that opens, and return after a while with none, or once dismissed."""
    served = k.zeros(I64)
    rounds = k.zeros(I64)
    with k.forever() as serving:
        serving.leave_if((rounds > IDLE_ROUNDS) | ((control + DISMISSED).atomic_load() > 0))
        ticket = (control + OPEN).atomic_load()
        with k.when(ticket > served):
            _take_part(k, control, ticket)
            served.set(ticket)
            rounds.set(0)
        _relax(k, rounds, partial(_yield, k, control))


def _stages(k: Kernel, control: Pointer) -> Stages:
    return Stages(k, (control + TABLE).follow(I64), control[FIRST], control[STOP], control[THREADS])


def _record(control: Pointer, thread: Value) -> Pointer:
    return control + (thread * RECORD_WORDS + RECORDS)


def _relax(k: Kernel, rounds: Variable, give_way: Callable[[], None]) -> None:
    rounds += 1
    with k.either(rounds < PAUSES) as (briefly, at_length):
        with briefly:
            k.target.pause(k)
        with at_length:
            give_way()


def _yield(k: Kernel, control: Pointer) -> None:
    k.call_address(control + YIELD)


def _take_part(k: Kernel, control: Pointer, ticket: Value) -> None:
    with k.forever() as run:
        _step_inside(k, control, ticket, run)
        worker = _Worker(k, control, ticket, run)
        stage = Variable(worker.stages.first)
        with k.forever():
            run.leave_if(stage >= worker.stages.stop)
            worker.run_stage(stage.get())
            stage.set(worker.stages.after(stage))
    _step_outside(k, control)


def _step_inside(k: Kernel, control: Pointer, ticket: Value, run: Loop) -> None:
    """A thread may read the run's tables only while it is inside. The run may have closed before that."""
    (_record(control, k.thread) + INSIDE).atomic("xchg", 1)
    run.leave_if(~(control + OPEN).atomic_load().equals(ticket))


def _step_outside(k: Kernel, control: Pointer) -> None:
    (_record(control, k.thread) + INSIDE).atomic("xchg", 0)


class _Worker:
    """One thread's state in a run, which it leaves through `run`."""

    def __init__(self, k: Kernel, control: Pointer, ticket: Value, run: Loop) -> None:
        self._k = k
        self._control = control
        self._ticket = ticket
        self._run = run
        self.stages = _stages(k, control)
        self._lookahead = Lookahead(k, self.stages)

    def run_stage(self, stage: Value) -> None:
        """Visit each share, its own first. Wait briefly after the first, and to the end after the last."""
        k, threads = self._k, self.stages.threads
        first, due = self.stages.parts(stage)
        self._lookahead.enter(stage)
        rounds = k.zeros(I64)
        distance = k.zeros(I64)
        waited = k.zeros(I64)
        with k.when(due > first), k.forever() as working:
            with k.when(distance < threads):
                self._run_share(stage, (k.thread + distance) % threads)
                distance += 1
            with k.when(distance.equals(1) | distance.equals(threads)), k.forever() as waiting:
                working.leave_if(self._finished() >= due)
                self._leave_if_cancelled()
                waiting.leave_if((distance < threads) & (waited >= PATIENCE))
                waited += 1
                self._wait(rounds)

    def _run_share(self, stage: Value, owner: Value) -> None:
        k = self._k
        start, stop = self.stages.share(stage, owner)
        claims = _record(self._control, owner) + (stage + CLAIMS)
        is_own = owner.equals(k.thread)
        finished = k.zeros(I64)

        def is_spent(word: Value) -> Value:
            return word % FROM_BACK + word // FROM_BACK >= stop - start

        with k.when(stop > start), k.forever() as share:
            self._leave_if_cancelled()
            # Looking first leaves the cache line with its owner when there is nothing to take.
            share.leave_if(is_spent(claims.atomic_load()))
            word = claims.atomic("add", is_own.select(k.index(1), FROM_BACK))
            share.leave_if(is_spent(word))
            number = is_own.select(start + word % FROM_BACK, stop - 1 - word // FROM_BACK)
            part = self.stages.part(stage, number)
            part.run(k, self._upcoming(stage, part, number, stop, is_own))
            finished += 1
        with k.when(finished > 0):
            (_record(self._control, k.thread) + FINISHED).atomic("add", finished)

    def _upcoming(self, stage: Value, part: Part, number: Value, stop: Value, is_own: Value) -> Pointer:
        """The weights of the thread's next item, or those of this one where that is not known."""
        k = self._k
        upcoming = Address(part.weights)
        with k.when(is_own & (part.loop[ITEM_BYTES] > 0)):
            following = number - part.index + part.loop[PARTS]
            with k.either(following < stop) as (in_the_share, in_a_later_stage):
                with in_the_share:
                    upcoming.set(self.stages.part(stage, following).weights)
                with in_a_later_stage:
                    self._lookahead.hand_over(part.loop[ITEM_BYTES], upcoming)
        return upcoming.get()

    def _finished(self) -> Value:
        """Count the run's finished parts. Each thread has its own counter, so none queues to add to it."""
        total = self._k.zeros(I64)
        with self._k.loop(self.stages.threads) as thread:
            total += (_record(self._control, thread) + FINISHED).atomic_load()
        return total

    def _wait(self, rounds: Variable) -> None:
        k = self._k
        with k.either(self._lookahead.has_more) as (usefully, idly):
            with usefully:
                self._lookahead.fetch()
            with idly:
                _relax(k, rounds, self._yield)

    def _yield(self) -> None:
        """Give the core to any thread that wants it. The run may end meanwhile, and need not wait for us."""
        _step_outside(self._k, self._control)
        _yield(self._k, self._control)
        _step_inside(self._k, self._control, self._ticket, self._run)

    def _leave_if_cancelled(self) -> None:
        self._run.leave_if((self._control + CANCELLATION).follow(I64).atomic_load() > 0)
