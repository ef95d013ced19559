"""A native model's cache: the ledger's transactions, carried out on every kind of state."""

from collections.abc import Sequence

import numpy as np

from ....refimpl.arithmetic import Halves
from ....refimpl.errors import Error
from ....refimpl.kv import Ledger, Place, Row, Snapshot
from .buffers import StateBuffers
from .pages import PagePool
from .recurrent import RecurrentStore


class NativeCache(Ledger):
    """A rollback only resets a length, and a commit moves only the rows that left the first branch.

    A checkpoint copies nothing. It keeps a version of the recurrent state, and the pages of each window.
    """

    def __init__(self, buffers: StateBuffers) -> None:
        super().__init__(buffers.plan.context, states=buffers.states)
        self._buffers = buffers
        self._pools = [PagePool(group.storage, group.state.window) for group in buffers.groups]
        self._recurrent = RecurrentStore(buffers.layout, buffers.walk) if self.recurs else None

    def place(self, rows: Sequence[Row]) -> list[Place]:
        places = super().place(rows)
        for sequence in {row.sequence for row in rows}:
            for pool in self._pools:
                pool.grow(sequence, self.used(sequence))
        if self._recurrent:
            self._recurrent.place(rows)
        return places

    def finish_step(self) -> None:
        """Call this once the rows that were placed last have run to the end."""
        if self._recurrent:
            self._recurrent.finish_step()

    def fit(self, room: int) -> int:
        """Give back unused memory, and count the bytes that the state will take once its rows have run."""
        pages = [pool.trim() for pool in self._pools]
        size = self._buffers.bytes_of(pages)
        if self._recurrent:
            self._recurrent.trim()
            size += self._recurrent.nbytes
        if size > room:
            raise Error("the KV cache has filled the memory budget: raise it, or run less at once")
        for pool, count in zip(self._pools, pages, strict=True):
            pool.touched = count
        return size

    def _resize(self, sequence: int, length: int) -> None:
        super()._resize(sequence, length)
        for pool in self._pools:
            pool.shrink(sequence, length)
            if pool.window:
                pool.slide(sequence, self._earliest[sequence], self._checkpoints[sequence])
        if self._recurrent:
            self._recurrent.drop_pending(sequence)

    def _move(self, sequence: int, source: int, destination: int) -> None:
        for pool in self._pools:
            pool.move(sequence, source, destination)

    def _keep(self, sequence: int, path: Sequence[int]) -> None:
        if self._recurrent and path:
            self._recurrent.keep(sequence, path[-1])

    def _save(self, sequence: int, length: int) -> None:
        if self._recurrent:
            self._recurrent.save(sequence, length)

    def _resume(self, sequence: int, length: int) -> None:
        if self._recurrent:
            self._recurrent.resume(sequence, length)

    def _discard(self, sequence: int, length: int) -> None:
        if self._recurrent:
            self._recurrent.discard(sequence, length)

    def _reserve(self, sequence: int, positions: int) -> None:
        for pool in self._pools:
            pool.grow(sequence, positions, first=pool.window_start(positions))

    def _copy_out(self, sequence: int) -> Snapshot:
        arrays = [pool.copy_out(sequence) for pool in self._pools]
        if self.is_uniform and len(arrays) == 1:
            return arrays[0]
        layers: dict[int, Halves] = {}
        for group, array in zip(self._buffers.groups, arrays, strict=True):
            layers.update(zip(group.layers, array, strict=True))
        if self.is_uniform:
            return np.array([layers[layer] for layer in sorted(layers)])
        return layers | (self._recurrent.read(sequence) if self._recurrent else {})

    def _copy_in(self, sequence: int, snapshot: Snapshot) -> None:
        for group, pool in zip(self._buffers.groups, self._pools, strict=True):
            is_whole = self.is_uniform and len(self._pools) == 1
            pool.copy_in(sequence, snapshot if is_whole else np.array([snapshot[n] for n in group.layers]))
        if self._recurrent:
            self._recurrent.write(sequence, snapshot)
