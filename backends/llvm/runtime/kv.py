"""Keys and values in pages that all sequences draw from, and the tables that tell kernels where they are.

A page holds 64 slots of a group of layers: [layers, kv_heads, (keys, values), 64 * head_dim]. Values are
[slot, head_dim]. Keys are transposed, as [4, head_dim, 16 slots], so that a vector scores many slots at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ....refimpl.arithmetic import Floats, Halves
from ....refimpl.kv import Place
from ...codegen.arena import Buffer
from ...codegen.arithmetic import to_half
from ...codegen.call import Call, FloatPointer, HalfPointer, Int, IntPointer, Kernel, ceil_div
from ...codegen.vector import Pointer, Value

PAGE = 64
KEY_PANEL = 16
Slot = TypeVar("Slot", int, Value)

# The words of a row's record. LENGTH counts the slots that it sees, and REACH is one past the highest.
PAGES, SLOT, PREFIX, LENGTH, REACH, BRANCH = range(ROW_WORDS := 6)


def pages_for(slots: int) -> int:
    return ceil_div(slots, PAGE)


def key_offset(slot: Slot, head_dim: int) -> Slot:
    """Where a slot of a page has the first dimension of its key."""
    return slot // KEY_PANEL * (head_dim * KEY_PANEL) + slot % KEY_PANEL


@dataclass(frozen=True)
class Storage:
    pages: Halves  # [pages, layers, kv_heads, 2, PAGE * head_dim]
    page_table: NDArray[np.int32]  # [sequences, pages of one context]
    rows: NDArray[np.int32]  # [rows, ROW_WORDS]
    branches: NDArray[np.int32]  # the branches of all rows, end to end

    @staticmethod
    def plan(
        layers: int, kv_heads: int, head_dim: int, context: int, sequences: int, capacity: int, rows: int
    ) -> list[Buffer]:
        """A buffer for each field. Every sequence may leave the end of its last page empty."""
        return [
            Buffer((capacity // PAGE + sequences, layers, kv_heads, 2, PAGE * head_dim), np.float16),
            Buffer((sequences, pages_for(context)), np.int32),
            Buffer((rows, ROW_WORDS), np.int32),
            Buffer((rows * context,), np.int32),
        ]

    @property
    def kv_heads(self) -> int:
        return int(self.pages.shape[2])

    @property
    def head_dim(self) -> int:
        return int(self.pages.shape[4]) // PAGE

    def layer(self, layer: int) -> tuple[Halves, int]:
        """Where a layer starts in page 0, and the halves from one page to the next."""
        return self.pages[0, layer], self.pages[0].size

    def describe(self, places: Sequence[Place]) -> None:
        """Write the records of a step's rows."""
        records: list[int] = []
        branches: list[int] = []
        for sequence, slot, _, (prefix, branch) in places:
            pages, reach = sequence * self.page_table.shape[1], branch[-1] + 1 if branch else prefix
            records += pages, slot, prefix, prefix + len(branch), reach, len(branches)
            branches += branch
        self.rows.reshape(-1)[: len(records)] = records
        self.branches[: len(branches)] = branches


@dataclass(frozen=True)
class HeadPages:
    """Inside a kernel: one head's keys and values, in one layer of one sequence."""

    layer: Pointer
    page_size: Value
    page_table: Pointer
    head: Value
    head_dim: int

    def keys(self, page: Value) -> Pointer:
        physical = self.layer.k.index(self.page_table[page])
        return self.layer + (physical * self.page_size + self.head * (2 * PAGE * self.head_dim))

    def key(self, slot: Value) -> Pointer:
        """The key's first dimension. The others follow at steps of KEY_PANEL."""
        return self.keys(slot // PAGE) + key_offset(slot % PAGE, self.head_dim)

    def values(self, page: Value) -> Pointer:
        return self.keys(page) + PAGE * self.head_dim

    def value(self, slot: Value) -> Pointer:
        return self.values(slot // PAGE) + slot % PAGE * self.head_dim


def store(key: Floats, value: Floats, storage: Storage, layer: int) -> Call:
    """An item is one row, and a part is some of its heads."""
    where = *storage.layer(layer), storage.page_table, storage.rows
    call = Call(_emit_store, key, value, storage.kv_heads, *where, head_dim=storage.head_dim)
    return call.in_parts(key.shape[1], storage.head_dim)


def _emit_store(
    k: Kernel,
    key: FloatPointer,
    value: FloatPointer,
    kv_heads: Int,
    layer: HalfPointer,
    page_size: Int,
    page_table: IntPointer,
    rows: IntPointer,
    *,
    head_dim: int,
) -> None:
    row = rows + k.item * ROW_WORDS
    slot = k.index(row[SLOT])
    with k.loop(kv_heads.at_most(k.stop // head_dim), start=k.start // head_dim) as head:
        pages = HeadPages(layer, page_size, page_table + row[PAGES], head, head_dim)
        key_at, value_at, source = pages.key(slot), pages.value(slot), (k.item * kv_heads + head) * head_dim
        for first in range(0, head_dim, k.target.lanes):
            lanes = min(k.target.lanes, head_dim - first)
            value_at[first] = to_half(k, (value + source + first).load(lanes))
            halves = to_half(k, (key + source + first).load(lanes))
            for lane in range(lanes):
                key_at[(first + lane) * KEY_PANEL] = halves.lane(lane)
