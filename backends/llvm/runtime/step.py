"""The memory through which Python tells a compiled step about its rows."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ....refimpl.encoder import learned_positions
from ....refimpl.kv import Place, Row
from ....refimpl.rope import rope_table
from ...codegen.arena import Buffer
from ...contract import MAX_ROWS, ModelPlan
from ..kernels.attention import Tiles
from .kv import Storage


class StepInputs:
    def __init__(self, plan: ModelPlan, threads: int) -> None:
        config = self._config = plan.checkpoint.config
        self._sharers = config.heads // config.kv_heads
        self.row_count, self.wanted_count = Buffer((1,), np.int64), Buffer((1,), np.int64)
        rows = plan.step_rows
        self.tokens, self.wanted = Buffer((rows,), np.int32), Buffer((MAX_ROWS,), np.int32)
        self.positions = Buffer((rows,), np.int32)
        self.rope_table = Buffer((rows, 2, config.head_dim // 2))

        room = plan.context, plan.sequences, plan.capacity or plan.sequences * plan.context
        self._storage = Storage.plan(config.layers, config.kv_heads, config.head_dim, *room, rows)
        self._tiles = Tiles.plan(rows * self._sharers, threads, config.head_dim, plan.context)
        _, self.tile_items, _ = self._tiles

    def buffers(self) -> list[Buffer]:
        rows = [self.row_count, self.wanted_count, self.tokens, self.wanted, self.positions, self.rope_table]
        return [*rows, *self._tiles, *self._storage]

    # These two exist once the buffers are allocated.
    @cached_property
    def storage(self) -> Storage:
        return Storage(*(buffer.array for buffer in self._storage))

    @cached_property
    def tiles(self) -> Tiles:
        return Tiles(*(buffer.array for buffer in self._tiles))

    def describe(self, rows: Sequence[Row], places: Sequence[Place]) -> int:
        """Write down a step's rows, and return how many of them want logits."""
        wanted = [index for index, row in enumerate(rows) if row.logits]
        self.row_count.array[0], self.wanted_count.array[0] = len(rows), len(wanted)
        self.tokens.array[: len(rows)] = [row.token for row in rows]
        self.wanted.array[: len(wanted)] = wanted
        positions = [place.position for place in places]
        if self._config.encoder:
            self.positions.array[: len(rows)] = learned_positions(self._config, positions)
        else:
            self.rope_table.array[: len(rows)] = rope_table(self._config.rope_frequencies, positions)
        self.storage.describe(places)
        self.tiles.deal([row.sequence for row in rows], self._config.kv_heads, self._sharers)
        return len(wanted)
