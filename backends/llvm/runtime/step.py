"""The memory through which Python tells a compiled step about its rows."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ....refimpl.encoder import learned_positions
from ....refimpl.kv import Place, Row
from ....refimpl.rope import Rotation
from ...codegen.arena import Buffer
from ...contract import ModelPlan
from ...graph import StepInput
from ..kernels.tiles import TileBuffers, Tiles, are_split
from .kv import Storage


class StepInputs:
    """Holds a buffer for each input that the graph names, and fills exactly those."""

    def __init__(self, plan: ModelPlan, threads: int) -> None:
        config = self._config = plan.checkpoint.config
        self._group_size = config.heads // config.kv_heads
        self.most_rows = plan.step_rows
        self.row_count = Buffer((1,), np.int64)
        self.wanted_count = Buffer((1,), np.int64)
        self._named: dict[StepInput | Rotation, Buffer] = {}

        room = plan.context, plan.sequences, plan.capacity or plan.sequences * plan.context
        self._storage = Storage.plan(config.layers, config.kv_heads, config.head_dim, *room, self.most_rows)
        queries = self.most_rows * self._group_size
        self.tile_buffers = TileBuffers.plan(queries, threads, config.head_dim, plan.context)
        self.may_split_tiles = are_split(config.kv_heads, threads, plan.context)

    def buffer_for(self, source: StepInput | Rotation) -> Buffer:
        if source not in self._named:
            if isinstance(source, Rotation):
                self._named[source] = Buffer((self.most_rows, 2, len(source.frequencies)))
            else:
                self._named[source] = Buffer((self.most_rows,), np.int32)
        return self._named[source]

    def buffers(self) -> list[Buffer]:
        return [self.row_count, self.wanted_count, *self._named.values(), *self.tile_buffers, *self._storage]

    # These two exist once the buffers are allocated.
    @cached_property
    def storage(self) -> Storage:
        return Storage(*(buffer.array for buffer in self._storage))

    @cached_property
    def tiles(self) -> Tiles:
        return Tiles(*(buffer.array for buffer in self.tile_buffers))

    def describe(self, rows: Sequence[Row], places: Sequence[Place]) -> int:
        """Write down a step's rows, and return how many of them want logits."""
        wanted = [index for index, row in enumerate(rows) if row.logits]
        positions = [place.position for place in places]
        self.row_count.array[0] = len(rows)
        self.wanted_count.array[0] = len(wanted)
        for source, buffer in self._named.items():
            match source:
                case StepInput.TOKENS:
                    buffer.array[: len(rows)] = [row.token for row in rows]
                case StepInput.WANTED:
                    buffer.array[: len(wanted)] = wanted
                case StepInput.POSITIONS:
                    buffer.array[: len(rows)] = learned_positions(self._config, positions)
                case Rotation():
                    buffer.array[: len(rows)] = source.table(positions)
        self.storage.describe(places)
        self.tiles.deal(places, self._config.kv_heads, self._group_size)
        return len(wanted)
