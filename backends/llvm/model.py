"""A model whose whole step is one native call."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ...refimpl.arithmetic import Floats
from ...refimpl.decoder import decoder
from ...refimpl.kv import Row
from ..checkpoint import Progress
from ..contract import Model, ModelPlan, Outputs
from .arena import Buffer, allocate
from .graph import Graph
from .kv import PagedCache
from .pool import Pool
from .program import Program
from .repack import load_weights
from .step import StepInputs
from .targets import Target

LONG_STEP = 2**33  # multiplications, roughly: a step this big may take long enough to need Ctrl-C


def load_native(target: Target, plans: Sequence[ModelPlan], threads: int, progress: Progress) -> list[Model]:
    recordings = [_Recording(target, plan, threads, progress) for plan in plans]
    allocate(*(recording.buffers() for recording in recordings))
    pool = Pool(target, threads)
    return [
        NativeModel(plan, recording, pool, progress)
        for plan, recording in zip(plans, recordings, strict=True)
    ]


class _Recording:
    """A model's graph, and which of its results a step hands back."""

    def __init__(self, target: Target, plan: ModelPlan, threads: int, progress: Progress) -> None:
        self.inputs = StepInputs(plan, threads)
        self.graph = Graph(
            target, load_weights(plan.checkpoint, target.panel, threads, progress), self.inputs
        )
        states, self.logits = decoder(self.graph, plan.checkpoint.config)
        self.top = self.graph.top_k(self.logits)
        self.taps = [states[layer] for layer in plan.taps]
        for output in self.logits, self.top, *self.taps:  # these outlive the call, and any `embed` after it
            output.result.first, output.result.last = -math.inf, math.inf

    def buffers(self) -> list[Buffer]:
        return [*self.inputs.buffers(), *(node.result for node in self.graph.nodes)]


class NativeModel(Model):
    def __init__(self, plan: ModelPlan, recording: _Recording, pool: Pool, progress: Progress) -> None:
        super().__init__(plan, PagedCache(recording.inputs.storage, plan.context))
        self._recording, self._pool = recording, pool
        graph, head_wave = recording.graph, recording.graph.selected.wave + 1
        body, head = graph.phases(range(head_wave)), graph.phases(range(head_wave, recording.top.wave + 1))
        self._program = Program(pool.target, [*body, *head], progress)
        self._body, self._head_alone = range(len(body)), range(len(body), len(self._program))
        self._weights = plan.checkpoint.weight_count

    def _step(self, rows: Sequence[Row]) -> Outputs:
        places, config = self.cache.place(rows), self.config
        wanted = self._recording.inputs.describe(rows, places)
        # An attention product costs about as much as four of a weight's.
        work = len(rows) * (
            self._weights + 8 * places[-1].slot * config.layers * config.heads * config.head_dim
        )
        self._pool.run(self._program, None if wanted else self._body, long=work > LONG_STEP)
        return self._outputs(wanted, tuple(tap.array[: len(rows)] for tap in self._recording.taps))

    def _head(self, hidden: Floats) -> Outputs:
        self._recording.graph.selected.array[: len(hidden)] = hidden
        self._recording.inputs.wanted_count.array[0] = len(hidden)
        self._pool.run(self._program, self._head_alone)
        return self._outputs(len(hidden))

    def _embed(self, tokens: NDArray[np.int32]) -> Floats:
        inputs = self._recording.inputs
        inputs.row_count.array[0], inputs.tokens.array[: len(tokens)] = len(tokens), tokens
        self._pool.run(self._program, range(1))
        return self._recording.graph.nodes[0].array[: len(tokens)].copy()

    def _outputs(self, rows: int, hidden: tuple[Floats, ...] = ()) -> Outputs:
        return Outputs(self._recording.logits.array[:rows], self._recording.top.array[:rows], hidden)
