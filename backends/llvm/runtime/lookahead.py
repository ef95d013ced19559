"""Inside the pool's native code: the weights that a thread will read in a later stage.

Between two matrix products lie stages that read little, and barriers. A thread that waits in those fetches
the start of its share of the next product, so that memory stays busy.
"""

from ...codegen.call import Kernel
from ...codegen.vector import I8, I64, Pointer, Value, Variable
from ..kernels.prefetch import CACHE_LINE
from .program import CALLS, ITEM_BYTES, LOOP_WORDS, PARTS, STOP_PART
from .stages import Stages

BURST = 16 * CACHE_LINE  # bytes that are asked for between two looks at a barrier
MOST = 1 << 18  # bytes, which must stay in a core's L2 cache until they are used
_LOOPS_AHEAD = 8  # of the table: enough to reach the next product


class Lookahead:
    """Knows the thread's first part in the next product, and how much of its share has been fetched."""

    def __init__(self, k: Kernel, stages: Stages) -> None:
        self._k = k
        self._stages = stages
        self._stage = Variable(stages.first)
        self._part = k.zeros(I64)
        self._fetched = k.zeros(I64)
        self._size = k.zeros(I64)

    def enter(self, stage: Value) -> None:
        """Look past this stage, unless that has been done."""
        k, stages = self._k, self._stages
        with k.when(self._stage <= stage):
            self._fetched.set(0)
            self._size.set(0)
            with k.forever() as searching:
                self._stage.set(stages.after(self._stage))
                searching.leave_if(self._stage >= stages.stop)
                with k.when(stages.loop(self._stage)[ITEM_BYTES] > 0):
                    self._measure_share()
                    searching.leave_if(self._size > 0)
        # A step's weights push its own tables out of the caches.
        with k.loop(_LOOPS_AHEAD * LOOP_WORDS, step=CACHE_LINE // 8) as word:
            (stages.loop(stage + 1) + word).prefetch()
            ((stages.loop(stage) + CALLS).follow(I64) + word).prefetch()

    def _measure_share(self) -> None:
        start, stop = self._stages.share(self._stage, self._k.thread)
        with self._k.when(stop > start):
            loop = self._stages.part(self._stage, start).loop
            items = (stop.at_most(loop[STOP_PART]) - start).ceil_div(loop[PARTS])
            self._part.set(start)
            self._size.set(items * loop[ITEM_BYTES])

    def hand_over(self, size: Value, into: "Address") -> None:
        """Have a kernel prefetch the first bytes, if there are any."""
        with self._k.when(self._size > 0):
            into.set(self._weights())
            if self._k.target.streams > 1:  # or a lone row's kernel fetches only just ahead of itself
                self._fetched.set(size)

    @property
    def has_more(self) -> Value:
        return self._fetched < self._size.at_most(MOST)

    def fetch(self) -> None:
        start = self._weights() + self._fetched
        for offset in range(0, BURST, CACHE_LINE):
            (start + offset).prefetch(level=2)
        self._fetched += BURST

    def _weights(self) -> Pointer:
        return self._stages.part(self._stage, self._part).weights


class Address:
    """A pointer to bytes that changes."""

    def __init__(self, initial: Pointer) -> None:
        self._variable = Variable(Value(initial.k, initial.raw))

    def set(self, pointer: Pointer) -> None:
        self._variable.set(Value(pointer.k, pointer.raw))

    def get(self) -> Pointer:
        return Pointer(self._variable.k, self._variable.raw, I8)
