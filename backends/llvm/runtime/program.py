"""A step as data: a table of parallel loops, each a few calls to be made on every work item."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...checkpoint import Progress, no_progress
from ...codegen.call import Call, Count, address
from ...codegen.jit import function_address
from ...codegen.targets import Target

# The words of a loop, and of a call, in the tables that the thread pool reads.
ITEMS, CALLS, CALL_COUNT, WAITS, FIRST_ITEM = range(LOOP_WORDS := 5)
FUNCTION, ARGUMENTS = range(CALL_WORDS := 2)


@dataclass(frozen=True)
class ParallelLoop:
    calls: Sequence[Call]  # made in order on one item, by one thread
    items: Count
    waits: bool = True  # at a barrier, for every earlier loop to finish
    first_item: int = 0  # where the loop is one part of an operation


class Program:
    def __init__(
        self, target: Target, loops: Sequence[ParallelLoop], progress: Progress = no_progress
    ) -> None:
        self.loops = loops  # the tables hold bare addresses of their arrays
        calls = [call for loop in loops for call in loop.calls]
        distinct = {(call.emitter, call.constants): call for call in calls}
        functions = {}
        for done, (kernel, call) in enumerate(distinct.items(), 1):
            functions[kernel] = function_address(target, call)
            progress("Compiling kernels", done, len(distinct))

        self._arguments = [np.array(call.words(), np.int64) for call in calls]
        self._calls = np.zeros((len(calls), CALL_WORDS), np.int64)
        self._calls[:, FUNCTION] = [functions[call.emitter, call.constants] for call in calls]
        self._calls[:, ARGUMENTS] = [address(words) for words in self._arguments]

        sizes = np.array([len(loop.calls) for loop in loops])
        self._first_calls = np.cumsum(sizes) - sizes
        self._table = np.zeros((len(loops), LOOP_WORDS), np.int64)
        self._table[:, ITEMS] = [address(loop.items) for loop in loops]
        self._table[:, CALLS] = address(self._calls) + self._calls.strides[0] * self._first_calls
        self._table[:, CALL_COUNT] = sizes
        self._table[:, WAITS] = [loop.waits for loop in loops]
        self._table[:, FIRST_ITEM] = [loop.first_item for loop in loops]
        self.address = address(self._table)

    def __len__(self) -> int:
        return len(self.loops)

    def point(self, loop: int, call: int, parameter: str, at: int) -> None:
        """Give one of a call's pointers another address, between runs."""
        words = self._arguments[int(self._first_calls[loop]) + call]
        words[self.loops[loop].calls[call].position(parameter)] = at
