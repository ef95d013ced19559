"""A model whose whole step is one native call."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ....refimpl.arithmetic import Floats
from ....refimpl.kv import Row
from ...checkpoint import Progress
from ...codegen.arena import Buffer, allocate
from ...codegen.repack import Weights, load_weights
from ...codegen.targets import Target
from ...contract import Model, ModelPlan, Outputs
from ...graph import StepInput, trace
from ..kernels.trits import packing_kernels
from ..lowering import Schedule, loops_of
from ..task import Task
from .kv import PagedCache
from .pool import Pool
from .program import ParallelLoop, Program
from .step import StepInputs


def load_native(target: Target, plans: Sequence[ModelPlan], threads: int, progress: Progress) -> list[Model]:
    checkpoints = [plan.checkpoint for plan in plans]
    kernels = packing_kernels(target)
    weights = [
        load_weights(one, target.panel, threads, progress, checkpoints, kernels) for one in checkpoints
    ]
    steps = [LoweredStep(target, plan, its, threads) for plan, its in zip(plans, weights, strict=True)]
    allocate(*(step.buffers() for step in steps))
    pool = Pool(target, threads)
    return [NativeModel(step, pool, Program(target, step.loops, progress)) for step in steps]


class LoweredStep:
    """A model's graph as tasks, with the part of them that each of the model's three calls runs."""

    def __init__(self, target: Target, plan: ModelPlan, weights: Weights, threads: int) -> None:
        graph = trace(plan.checkpoint.config)
        self.plan = plan
        self.inputs = StepInputs(plan, threads)
        self.schedule = Schedule(graph.nodes, target, weights, self.inputs)

        task_of = self.schedule.task_of
        self.embedding = task_of[graph.embedding]
        self.selected = task_of[graph.selected]
        self.logits = task_of[graph.logits]
        self.top = task_of[graph.top]
        self.taps = [task_of[graph.states[layer]] for layer in plan.taps]
        for output in self.logits, self.top, *self.taps:  # these outlive the call, and any `embed` after it
            output.result.first = -math.inf
            output.result.last = math.inf
        self.groups = self.schedule.groups(range(self.top.stage + 1))

    def buffers(self) -> list[Buffer]:
        return [*self.inputs.buffers(), *(task.result for task in self.schedule.tasks)]

    def loops_until(self, task: Task) -> range:
        """The loops from the start of the step to the end of a task's stage."""
        return range(sum(group[0].stage <= task.stage for group in self.groups))

    @cached_property
    def loops(self) -> Sequence[ParallelLoop]:
        """One for each group of tasks. They exist once the buffers are allocated."""
        return loops_of(self.groups)


class NativeModel(Model):
    def __init__(self, lowered: LoweredStep, pool: Pool, program: Program) -> None:
        super().__init__(lowered.plan, PagedCache(lowered.inputs.storage, lowered.plan.context))
        self._lowered = lowered
        self._pool = pool
        self._program = program
        self._embedding = lowered.loops_until(lowered.embedding)
        self._body = lowered.loops_until(lowered.selected)
        self._whole = lowered.loops_until(lowered.top)

    def _run(self, loops: range) -> None:
        """Run some of the step's loops."""
        self._pool.run(self._program, loops)

    def _step(self, rows: Sequence[Row]) -> Outputs:
        wanted = self._lowered.inputs.describe(rows, self.cache.place(rows))
        self._run(self._whole if wanted else self._body)
        return self._outputs(wanted, tuple(tap.array[: len(rows)] for tap in self._lowered.taps))

    def _head(self, hidden: Floats) -> Outputs:
        self._lowered.selected.array[: len(hidden)] = hidden
        self._lowered.inputs.wanted_count.array[0] = len(hidden)
        self._run(self._whole[len(self._body) :])
        return self._outputs(len(hidden))

    def _embed(self, tokens: NDArray[np.int32]) -> Floats:
        inputs = self._lowered.inputs
        inputs.row_count.array[0] = len(tokens)
        inputs.buffer_for(StepInput.TOKENS).array[: len(tokens)] = tokens
        self._run(self._embedding)
        return self._lowered.embedding.array[: len(tokens)].copy()

    def _outputs(self, rows: int, hidden: tuple[Floats, ...] = ()) -> Outputs:
        return Outputs(self._lowered.logits.array[:rows], self._lowered.top.array[:rows], hidden)
