"""The native side of the thread pool: how threads share a program's items.

Each thread works through its own share of a parallel loop from the front, which keeps its reads in one
stream, and then takes what is left of the others' shares from the back. Threads wait for items to be
finished, never for each other, so one that is asleep or descheduled delays nobody unless it holds an item.
"""

from ...codegen.call import Kernel, LongPointer
from ...codegen.vector import I8, I64, Pointer, Value, Variable
from .program import ARGUMENTS, CALL_COUNT, CALL_WORDS, CALLS, FIRST_ITEM, FUNCTION, ITEMS, LOOP_WORDS, WAITS

# The words of the control block. Those that change during a run have two cache lines each.
THREADS, YIELD, TABLE, FIRST, STOP, TICKETS, CANCELLATION, DISMISSED = range(8)
OPEN, INSIDE, FINISHED, CLAIMS = 16, 32, 48, 64  # CLAIMS: [threads, MAX_LOOPS], items taken from each share
MAX_LOOPS = 1 << 14

PAUSES = 100  # before a waiting thread starts to yield: with more threads than cores, spinning costs ms
# Before a worker goes to sleep. On a free core they last a few milliseconds, which bridges the gap between
# steps. On a busy one each yield gives away a time slice, so they last seconds and cost next to nothing.
IDLE_ROUNDS = 10000
FROM_BACK = 1 << 32  # a claims word counts the items taken from the front, and above that from the back


def emit_lead(k: Kernel, control: LongPointer) -> None:
    """Open the run to the workers, take part as thread 0, and return once they have all left it."""
    with k.loop(control[THREADS]) as thread, k.loop(control[STOP], start=control[FIRST]) as index:
        control[thread * MAX_LOOPS + index + CLAIMS] = 0
    control[FINISHED] = 0
    control[TICKETS] += 1
    (control + OPEN).atomic("xchg", control[TICKETS])

    _take_part(k, control)

    (control + OPEN).atomic("xchg", 0)
    rounds = k.zeros(I64)
    with k.forever() as waiting:
        waiting.leave_if((control + INSIDE).atomic_load().equals(0))
        _relax(k, control, rounds)


def emit_serve(k: Kernel, control: LongPointer) -> None:
    """Take part in every run that opens, and return after a while with none, or once dismissed."""
    served = k.zeros(I64)
    rounds = k.zeros(I64)
    with k.forever() as serving:
        serving.leave_if((rounds > IDLE_ROUNDS) | ((control + DISMISSED).atomic_load() > 0))
        ticket = (control + OPEN).atomic_load()
        with k.when(ticket > served):
            (control + INSIDE).atomic("add", 1)
            with k.when((control + OPEN).atomic_load().equals(ticket)):  # or it closed before we were counted
                _take_part(k, control)
            (control + INSIDE).atomic("add", -1)
            served.set(ticket)
            rounds.set(0)
        _relax(k, control, rounds)


def _take_part(k: Kernel, control: Pointer) -> None:
    threads = control[THREADS]
    table = (control + TABLE).follow(I64)
    due = k.zeros(I64)  # the items of the loops so far
    with k.loop(control[STOP], start=control[FIRST]) as index:
        loop = table + index * LOOP_WORDS
        with k.when(loop[WAITS] > 0):
            _wait_until_finished(k, control, due)
        items = (loop + ITEMS).follow(I64)[0]
        due += items

        finished = k.zeros(I64)
        with k.loop(threads) as distance:
            owner = (k.thread + distance) % threads
            start, stop = ((items * share + threads - 1) // threads for share in (owner, owner + 1))
            claims = control + (owner * MAX_LOOPS + index + CLAIMS)
            with k.when(stop > start):
                _run_share(k, control, loop, claims, start, stop, distance.equals(0), finished)
        with k.when(finished > 0):
            (control + FINISHED).atomic("add", finished)
    _wait_until_finished(k, control, due)


def _run_share(
    k: Kernel,
    control: Pointer,
    loop: Pointer,
    claims: Pointer,
    start: Value,
    stop: Value,
    own: Value,
    finished: Variable,
) -> None:
    def taken(word: Value) -> Value:
        return word % FROM_BACK + word // FROM_BACK

    with k.forever() as share:
        # Looking first leaves the cache line with its owner when there is nothing to take.
        share.leave_if((taken(claims.atomic_load()) >= stop - start) | _cancelled(control))
        word = claims.atomic("add", own.select(k.index(1), FROM_BACK))
        share.leave_if(taken(word) >= stop - start)
        item = loop[FIRST_ITEM] + own.select(start + word % FROM_BACK, stop - 1 - word // FROM_BACK)
        with k.loop(loop[CALL_COUNT]) as position:
            call = (loop + CALLS).follow(I64) + position * CALL_WORDS
            k.call_address(call + FUNCTION, (call + ARGUMENTS).follow(I8), item, k.thread)
        finished += 1


def _wait_until_finished(k: Kernel, control: Pointer, due: Value) -> None:
    rounds = k.zeros(I64)
    with k.forever() as waiting:
        waiting.leave_if(((control + FINISHED).atomic_load() >= due) | _cancelled(control))
        _relax(k, control, rounds)


def _cancelled(control: Pointer) -> Value:
    return (control + CANCELLATION).follow(I64).atomic_load() > 0


def _relax(k: Kernel, control: Pointer, rounds: Variable) -> None:
    rounds += 1
    with k.either(rounds < PAUSES) as (briefly, at_length):
        with briefly:
            k.target.pause(k)
        with at_length:
            k.call_address(control + YIELD)
