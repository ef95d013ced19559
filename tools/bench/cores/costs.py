"""Measures what a simulation replays: each part of a real step, and the pool's own overheads."""

import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....backends.codegen.arena import allocate, reserve
from ....backends.codegen.call import Call, Int, Kernel, LongPointer, count
from ....backends.codegen.jit import bind
from ....backends.codegen.targets import Target
from ....backends.codegen.vector import I64
from ....backends.llvm.runtime import workers
from ....backends.llvm.runtime.model import LoweredStep, NativeModel
from ....backends.llvm.runtime.pool import Pool
from ....backends.llvm.runtime.program import ParallelLoop, Program
from ....refimpl.errors import Error
from ....refimpl.kv import chain
from ..harness.timing import seconds
from .simulator import Overheads

_MOST_PARTS = 1 << 24  # of one step
_RELAY_STAGES = 500
_RELAY_ROUNDS = 41
_ROW_WORDS = 320  # of a quantised row of 2,048 inputs


class StepCosts(NamedTuple):
    """In seconds."""

    stages: list[NDArray[np.float64]]  # for each part, with the claim that it takes
    python: float  # around the native call

    @property
    def total(self) -> float:
        return self.python + sum(float(parts.sum()) for parts in self.stages)


def median_costs(steps: Sequence[StepCosts]) -> StepCosts:
    """Take each part's median over some repetitions of one step, which removes the host's interruptions."""
    stages = [np.median(parts, axis=0) for parts in zip(*(step.stages for step in steps), strict=True)]
    return StepCosts(stages, median(step.python for step in steps))


def _emit_stamp(k: Kernel, stamps: LongPointer, written: LongPointer, stage: Int) -> None:
    stamp = stamps + written[0].at_most(_MOST_PARTS - 1) * 2
    stamp[0] = stage
    stamp[1] = k.call("llvm.readcyclecounter", I64)
    written[0] += 1


class TimedModel(NativeModel):
    """A model whose step is lowered and cut for many threads, but run by one, which times each part."""

    def __init__(self, model: NativeModel, threads: int) -> None:
        target = model._pool.target
        lowered = LoweredStep(target, model.plan, dict(model._lowered.schedule.weights), threads)
        allocate(lowered.buffers())
        self._stamps = reserve(16 * _MOST_PARTS).view(np.int64).reshape(-1, 2)  # [parts, (stage, ticks)]
        self._written = count(0)
        self._stamp = bind(target, Call(_emit_stamp, self._stamps, self._written, 0), hold_gil=True)
        self._native_seconds = 0.0
        stages = np.cumsum([loop.waits for loop in lowered.loops]).tolist()
        loops = [self._timed(*pair, threads) for pair in zip(lowered.loops, stages, strict=True)]
        super().__init__(lowered, Pool(target, 1), Program(target, loops))

    def _timed(self, loop: ParallelLoop, stage: int, threads: int) -> ParallelLoop:
        """The one thread asks for the parts of all the threads, so the pool makes the very same cuts."""
        cut = loop.cut and loop.cut._replace(parts_a_thread=loop.cut.parts_a_thread * threads)
        stamp = Call(_emit_stamp, self._stamps, self._written, stage)
        return replace(loop, calls=[*loop.calls, stamp], cut=cut)

    def _run(self, loops: range) -> None:
        self._written[0] = 0
        start = time.perf_counter()
        self._stamp()
        super()._run(loops)
        self._stamp()
        self._native_seconds = time.perf_counter() - start

    def time_step(self, tokens: Sequence[int]) -> StepCosts:
        """Run a step, and take it back."""
        python = seconds(self.step, chain(tokens)) - self._native_seconds
        self.cache.rollback(0)
        if self._written[0] > _MOST_PARTS:
            raise Error(f"a step has more than {_MOST_PARTS} parts: simulate fewer cores")
        stages, ticks = self._stamps[: self._written[0]].T
        costs = np.diff(ticks) * (self._native_seconds / (ticks[-1] - ticks[0]))
        stage_starts = np.flatnonzero(np.diff(stages[1:-1])) + 1
        return StepCosts(np.split(costs[:-1], stage_starts), python + float(costs[-1]))


def _emit_relay(k: Kernel, source: LongPointer, out: LongPointer, items: Int, words: Int) -> None:
    """Copy the row that the next item wrote in the stage before."""
    with k.loop(words, step=8) as i:
        out[k.item * _ROW_WORDS + i] = (source + ((k.item + 1) % items * _ROW_WORDS + i)).load(8)


def _emit_pauses(k: Kernel, pauses: Int) -> None:
    with k.loop(pauses):
        k.target.pause(k)


def measure_overheads(target: Target, threads: int) -> Overheads:
    """Time stages of one item a thread, on real cores.

    A barrier is a stage in which each thread copies a row that another has just written. A theft moves one
    cache line between cores, as a stage does that copies nothing.
    """
    pool = Pool(target, threads)
    rows = reserve(2 * threads * _ROW_WORDS * 8).view(np.int64).reshape(2, -1)

    def stage_seconds(words: int) -> float:
        calls = [
            Call(_emit_relay, rows[i % 2], rows[1 - i % 2], threads, words) for i in range(_RELAY_STAGES)
        ]
        program = Program(target, [ParallelLoop([call], count(threads)) for call in calls])
        return median(seconds(pool.run, program) for _ in range(_RELAY_ROUNDS)) / _RELAY_STAGES

    wait = bind(target, Call(_emit_pauses, 1000 * workers.PATIENCE))
    patience = median(seconds(wait) for _ in range(5)) / 1000
    return Overheads(stage_seconds(_ROW_WORDS), patience, stage_seconds(0))
