"""How fast this machine's threads can read memory, which is the ceiling for decoding."""

import time

import numpy as np

from .arena import reserve
from .jit import best_target
from .kernel import Call, Int, Kernel, LongPointer, count
from .pool import Pool
from .program import Phase, Program
from .vector import I64

SIZE = 1 << 30  # bytes: several times any last-level cache
ITEM_WORDS = 1 << 17


class BandwidthMeter:
    def __init__(self, threads: int) -> None:
        data, target = reserve(SIZE).view(np.int64), best_target()
        data[:] = 1  # untouched pages would all be one page of zeros
        items = len(data) // ITEM_WORDS
        self._pool = Pool(target, threads)
        self._programs = [  # some CPUs do better with a software prefetch, and some without
            Program(target, [Phase([Call(_emit_read, data, ahead, np.zeros(items, np.int64))], count(items))])
            for ahead in (0, 256)
        ]

    def measure(self) -> float:
        """Bytes a second."""
        seconds = []
        for program in self._programs:
            start = time.perf_counter()
            self._pool.run(program)
            seconds.append(time.perf_counter() - start)
        return SIZE / min(seconds)


def _emit_read(k: Kernel, data: LongPointer, ahead: Int, out: LongPointer) -> None:
    seen, data = k.zeros(I64, 8), data + k.item * ITEM_WORDS
    with k.loop(ITEM_WORDS, step=8) as i:
        (data + i + ahead).prefetch()
        seen.set(seen ^ (data + i).load(8))
    out[k.item] = seen.reduce("xor")
