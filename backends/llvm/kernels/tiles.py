"""How a step's queries are dealt into the items of attention.

A query is one head of one row. An item is a tile of queries that share a sequence and a KV head, and so
share one pass over the cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....refimpl.arithmetic import Floats
from ....refimpl.kv import Place
from ...codegen.arena import Buffer, aligned
from ...codegen.call import Count, ceil_div
from ..runtime.kv import PAGE

TILE = 4
SHORTEST_SPLIT = 3 * PAGE  # positions; a shorter view takes less time than the barrier between two phases

Phase = Literal["whole", "scores", "mix"]


@dataclass(frozen=True)
class Scratch:
    """Where one query's floats are. It starts with the query itself, rounded to float16."""

    head_dim: int

    @property
    def mixed(self) -> int:  # the weighted sum of values
        return aligned(self.head_dim, 16)

    @property
    def total(self) -> int:  # the sum of the weights, in every lane of a vector
        return 2 * self.mixed

    @property
    def sink(self) -> int:  # the weight of the head's sink, or 0, with which the total starts
        return self.total + 16

    @property
    def scores(self) -> int:  # which the weights then replace
        return self.sink + 16


class TileBuffers(NamedTuple):
    """A buffer for each field of `Tiles`."""

    table: Buffer
    whole_items: Buffer
    split_items: Buffer
    scratch: Buffer

    @classmethod
    def plan(cls, queries: int, threads: int, head_dim: int, context: int) -> "TileBuffers":
        # The softmax writes whole vectors from a window's start, so it may pass the end by under a page.
        floats = Scratch(head_dim).scores + aligned(context, PAGE) + PAGE
        return cls(
            Buffer((queries, 2), np.int32),
            Buffer((1,), np.int64),
            Buffer((1,), np.int64),
            Buffer((threads, TILE, floats)),
        )

    def new_scores(self) -> Buffer:
        """Make room for what one phase leaves for the next. Each split item's is laid out like a scratch."""
        threads, *scratch = self.scratch.shape
        return Buffer((threads // 2, *scratch))


def are_split(items: int, threads: int, prefix: int) -> bool:
    return 2 * items <= threads and prefix >= SHORTEST_SPLIT


@dataclass(frozen=True)
class Tiles:
    """One of the two counts of items is zero."""

    table: NDArray[np.int32]  # [tiles, (first query, queries)], counting the queries of one KV head
    whole_items: Count
    split_items: Count
    scratch: Floats  # [threads, TILE, floats of one query]

    def deal(self, places: Sequence[Place], kv_heads: int, group_size: int) -> None:
        table: list[int] = []
        first = 0
        for _, rows in groupby(place.sequence for place in places):
            stop = first + len(list(rows)) * group_size
            for left in range(ceil_div(stop - first, TILE), 0, -1):
                size = ceil_div(stop - first, left)
                table += first, size
                first += size
        self.table.reshape(-1)[: len(table)] = table

        items = len(table) // 2 * kv_heads
        is_split = are_split(items, len(self.scratch), max(place.view.prefix for place in places))
        self.whole_items[0] = 0 if is_split else items
        self.split_items[0] = items if is_split else 0

    @property
    def phases(self) -> tuple[Phase, ...]:
        return ("scores", "mix") if self.split_items[0] else ("whole",)
