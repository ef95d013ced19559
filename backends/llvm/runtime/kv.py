"""Keys and values in pages that all sequences draw from, and the tables that tell kernels where they are.

A page holds 64 slots of every layer: [layers, kv_heads, (keys, values), 64 * head_dim]. Values are
[slot, head_dim]. Keys are transposed, as [4, head_dim, 16 slots], so that a vector scores many slots at once.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ....refimpl.arithmetic import Floats, Halves
from ....refimpl.errors import Error
from ....refimpl.kv import Ledger, Place, Row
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


class PagedCache(Ledger):
    """A rollback only resets a length, and a commit moves only the rows that left the first branch."""

    def __init__(self, storage: Storage, context: int) -> None:
        super().__init__(context)
        self._storage = storage
        self._free = list(range(len(storage.pages)))  # a heap: the lowest pages have been touched already
        self._held: list[list[int]] = [[] for _ in storage.page_table]

    def place(self, rows: Sequence[Row]) -> list[Place]:
        places = super().place(rows)
        for sequence in {row.sequence for row in rows}:
            held = self._held[sequence]
            while len(held) < pages_for(self.used(sequence)):
                if not self._free:
                    raise Error("the KV cache is full; run fewer or shorter sequences at once")
                held.append(heapq.heappop(self._free))
                self._storage.page_table[sequence, len(held) - 1] = held[-1]
        return places

    def _resize(self, sequence: int, length: int) -> None:
        super()._resize(sequence, length)
        held = self._held[sequence]
        while len(held) > pages_for(length):
            heapq.heappush(self._free, held.pop())

    def _move(self, sequence: int, source: int, destination: int) -> None:
        for old, new in zip(self.slot(sequence, source), self.slot(sequence, destination), strict=True):
            new[...] = old

    def _copy_out(self, sequence: int) -> Halves:
        pages = self._storage.pages[self._held[sequence]]
        both = [self._by_slot(pages, part) for part in range(2)]
        return np.stack(both, axis=1).reshape(pages.shape[1], 2, len(pages) * PAGE, -1)

    def _copy_in(self, sequence: int, snapshot: Halves) -> None:
        held, (layers, _, positions, width) = self._held[sequence], snapshot.shape
        pages = self._storage.pages[held]
        if (layers, width) != (pages.shape[1], self._storage.kv_heads * self._storage.head_dim):
            raise Error("the snapshot is of another model")
        padded = np.pad(snapshot, [(0, 0), (0, 0), (0, len(held) * PAGE - positions), (0, 0)])
        for part in range(2):
            slots = self._by_slot(pages, part)
            slots[...] = padded[:, part].reshape(slots.shape)
        self._storage.pages[held] = pages

    def _by_slot(self, pages: Halves, part: int) -> Halves:
        """A view of the keys (0) or values (1): [layers, pages, panels, KEY_PANEL, kv_heads, head_dim]."""
        head_dim, halves = self._storage.head_dim, pages[:, :, :, part]
        if part:
            panels = halves.reshape(*halves.shape[:3], -1, KEY_PANEL, head_dim)
        else:
            panels = halves.reshape(*halves.shape[:3], -1, head_dim, KEY_PANEL).swapaxes(4, 5)
        return panels.transpose(1, 0, 3, 4, 2, 5)

    def slot(self, sequence: int, slot: int) -> tuple[Halves, Halves]:
        """Views of one slot's keys and values: [layers, kv_heads, head_dim] each."""
        page, head_dim = self._storage.pages[self._held[sequence][slot // PAGE]], self._storage.head_dim
        keys = page[:, :, 0].reshape(*page.shape[:2], -1, head_dim, KEY_PANEL)
        values = page[:, :, 1].reshape(*page.shape[:2], PAGE, head_dim)
        return keys[:, :, slot % PAGE // KEY_PANEL, :, slot % KEY_PANEL], values[:, :, slot % PAGE]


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
