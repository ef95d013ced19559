"""A model whose whole step is one native call."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ....refimpl.arithmetic import Floats
from ....refimpl.decoder import decoder
from ....refimpl.kv import Row
from ...checkpoint import Progress
from ...codegen.arena import Buffer, allocate
from ...codegen.repack import Weights, load_weights
from ...codegen.targets import Target
from ...contract import Model, ModelPlan, Outputs
from ..kernels.trits import packing_kernels
from ..lowering import Graph
from .kv import PagedCache
from .pool import Pool
from .program import Phase, Program
from .step import StepInputs


def load_native(target: Target, plans: Sequence[ModelPlan], threads: int, progress: Progress) -> list[Model]:
    checkpoints = [plan.checkpoint for plan in plans]
    kernels = packing_kernels(target)
    weights = [
        load_weights(one, target.panel, threads, progress, checkpoints, kernels) for one in checkpoints
    ]
    recordings = [Recording(target, plan, its, threads) for plan, its in zip(plans, weights, strict=True)]
    allocate(*(recording.buffers() for recording in recordings))
    pool = Pool(target, threads)
    return [
        NativeModel(recording, pool, Program(target, recording.phases, progress)) for recording in recordings
    ]


class Recording:
    """A model's graph, and which of its results a step hands back."""

    def __init__(self, target: Target, plan: ModelPlan, weights: Weights, threads: int) -> None:
        self.plan, self.inputs = plan, StepInputs(plan, threads)
        self.graph = Graph(target, weights, self.inputs)
        states, self.logits = decoder(self.graph, plan.checkpoint.config)
        self.top = self.graph.top_k(self.logits)
        self.taps = [states[layer] for layer in plan.taps]
        for output in self.logits, self.top, *self.taps:  # these outlive the call, and any `embed` after it
            output.result.first, output.result.last = -math.inf, math.inf

    def buffers(self) -> list[Buffer]:
        return [*self.inputs.buffers(), *(node.result for node in self.graph.nodes)]

    # These two exist once the buffers are allocated.
    @cached_property
    def body(self) -> Sequence[Phase]:
        return self.graph.phases(range(self.graph.selected.wave + 1))

    @cached_property
    def phases(self) -> Sequence[Phase]:
        """The body's, and then the head's."""
        return [*self.body, *self.graph.phases(range(self.graph.selected.wave + 1, self.top.wave + 1))]


class NativeModel(Model):
    def __init__(self, recording: Recording, pool: Pool, program: Program) -> None:
        super().__init__(recording.plan, PagedCache(recording.inputs.storage, recording.plan.context))
        self._recording, self._pool, self._program = recording, pool, program
        self._whole, self._body = range(len(recording.phases)), range(len(recording.body))

    def _run(self, phases: range) -> None:
        """Run some of the recording's phases."""
        self._pool.run(self._program, phases)

    def _step(self, rows: Sequence[Row]) -> Outputs:
        wanted = self._recording.inputs.describe(rows, self.cache.place(rows))
        self._run(self._whole if wanted else self._body)
        return self._outputs(wanted, tuple(tap.array[: len(rows)] for tap in self._recording.taps))

    def _head(self, hidden: Floats) -> Outputs:
        self._recording.graph.selected.array[: len(hidden)] = hidden
        self._recording.inputs.wanted_count.array[0] = len(hidden)
        self._run(self._whole[len(self._body) :])
        return self._outputs(len(hidden))

    def _embed(self, tokens: NDArray[np.int32]) -> Floats:
        inputs = self._recording.inputs
        inputs.row_count.array[0], inputs.tokens.array[: len(tokens)] = len(tokens), tokens
        self._run(range(1))
        return self._recording.graph.nodes[0].array[: len(tokens)].copy()

    def _outputs(self, rows: int, hidden: tuple[Floats, ...] = ()) -> Outputs:
        return Outputs(self._recording.logits.array[:rows], self._recording.top.array[:rows], hidden)
