"""A step as data: a table of phases, each a few calls to be made on every item."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...checkpoint import Progress, no_progress
from ...codegen.call import Call, Count, address
from ...codegen.jit import function_address
from ...codegen.targets import Target

# The words of a phase, and of a call, in the tables that the thread pool reads.
ITEMS, CALLS, CALL_COUNT, WAITS, FIRST_ITEM = range(PHASE_WORDS := 5)
FUNCTION, ARGUMENTS = range(CALL_WORDS := 2)


@dataclass(frozen=True)
class Phase:
    calls: Sequence[Call]  # made in order on one item, by one thread
    items: Count
    waits: bool = True  # for every earlier phase to finish
    first_item: int = 0  # where the phase is one part of an operation


class Program:
    def __init__(self, target: Target, phases: Sequence[Phase], progress: Progress = no_progress) -> None:
        self.phases = phases  # the tables hold bare addresses of their arrays
        calls = [call for phase in phases for call in phase.calls]
        distinct = {(call.emitter, call.constants): call for call in calls}
        functions = {}
        for done, (kernel, call) in enumerate(distinct.items(), 1):
            functions[kernel] = function_address(target, call)
            progress("Compiling kernels", done, len(distinct))

        self._arguments = [np.array(call.words(), np.int64) for call in calls]
        self._calls = np.zeros((len(calls), CALL_WORDS), np.int64)
        self._calls[:, FUNCTION] = [functions[call.emitter, call.constants] for call in calls]
        self._calls[:, ARGUMENTS] = [address(words) for words in self._arguments]

        sizes = np.array([len(phase.calls) for phase in phases])
        self._first_calls = np.cumsum(sizes) - sizes
        self._table = np.zeros((len(phases), PHASE_WORDS), np.int64)
        self._table[:, ITEMS] = [address(phase.items) for phase in phases]
        self._table[:, CALLS] = address(self._calls) + self._calls.strides[0] * self._first_calls
        self._table[:, CALL_COUNT] = sizes
        self._table[:, WAITS] = [phase.waits for phase in phases]
        self._table[:, FIRST_ITEM] = [phase.first_item for phase in phases]
        self.address = address(self._table)

    def __len__(self) -> int:
        return len(self.phases)

    def point(self, phase: int, call: int, parameter: str, at: int) -> None:
        """Give one of a call's pointers another address, between runs."""
        words = self._arguments[int(self._first_calls[phase]) + call]
        words[self.phases[phase].calls[call].position(parameter)] = at
