"""The KV cache on the device: one pool of slots for all sequences, which doubles as it fills."""

from collections.abc import Sequence

import numpy as np

from ...refimpl.arithmetic import Halves
from ...refimpl.errors import Error
from ...refimpl.kv import Ledger, Place, Row
from ..codegen.arithmetic import to_half
from ..codegen.call import Call, FloatPointer, HalfPointer, Int, IntPointer
from ..contract import ModelPlan
from .attention import Seen, upload_views
from .device import Device, DeviceArray
from .thread import Thread

FIRST_SLOTS = 256


class DeviceCache(Ledger):
    """Each sequence lists the slots of the pool that it holds, so a commit moves no key or value."""

    def __init__(self, device: Device, plan: ModelPlan) -> None:
        super().__init__(plan.context)
        config = plan.checkpoint.config
        self._device, self._size, self._limit = device, 0, plan.sequences * plan.context
        self._free: list[int] = []
        self._held: list[list[int]] = [[] for _ in range(plan.sequences)]
        shape = 0, config.kv_heads, config.head_dim
        self._layers = [[device.empty(shape, np.float16) for _ in range(2)] for _ in range(config.layers)]

    def place(self, rows: Sequence[Row]) -> list[Place]:
        places = super().place(rows)
        for row in rows:
            if row.rewrites is not None:
                continue
            if not self._free:
                self._grow()
            self._held[row.sequence].append(self._free.pop())
        return places

    def _grow(self) -> None:
        size = min(max(2 * self._size, FIRST_SLOTS), self._limit)
        for layer in self._layers:  # one at a time, so that the old pool and the new never both exist
            layer[:] = [self._device.lengthen(array, size) for array in layer]
        self._free += range(self._size, size)[::-1]
        self._size = size

    def _move(self, sequence: int, source: int, destination: int) -> None:
        held = self._held[sequence]
        held[source], held[destination] = held[destination], held[source]

    def _resize(self, sequence: int, length: int) -> None:
        super()._resize(sequence, length)
        self._free += self._held[sequence][length:][::-1]
        del self._held[sequence][length:]

    def _copy_out(self, sequence: int) -> Halves:
        held = self._held[sequence]
        slots = np.array([[self._device.download(pool)[held] for pool in layer] for layer in self._layers])
        return slots.reshape(*slots.shape[:3], -1)

    def _copy_in(self, sequence: int, snapshot: Halves) -> None:
        _, kv_heads, head_dim = self._layers[0][0].shape
        if (len(snapshot), snapshot.shape[3]) != (len(self._layers), kv_heads * head_dim):
            raise Error("the snapshot is of another model")
        slots = self._device.upload(np.array(self._held[sequence], np.int32))
        for layer, keys_and_values in enumerate(snapshot.astype(np.float32)):
            self.store(layer, slots, *map(self._device.upload, keys_and_values))

    def describe(self, places: Sequence[Place], window: int) -> tuple[DeviceArray, Seen]:
        """In the pool, the slot that each row is stored in, and those that it sees."""
        tables = {i: np.array(self._held[i], np.int32) for i in {place.sequence for place in places}}
        own = np.array([tables[place.sequence][place.slot] for place in places], np.int32)
        views = [place.view for place in places]
        by_row = [tables[place.sequence] for place in places]
        return self._device.upload(own), upload_views(self._device, views, by_row, window)

    def store(
        self, layer: int, slots: DeviceArray, key: DeviceArray, value: DeviceArray
    ) -> list[DeviceArray]:
        """Returns the layer's keys and values: float16 [slots, kv_heads, head_dim] each."""
        self._device.run(Call(_emit_store, key, value, key.shape[1], slots, *self._layers[layer]), key.size)
        return self._layers[layer]


def _emit_store(
    k: Thread,
    key: FloatPointer,
    value: FloatPointer,
    width: Int,
    slots: IntPointer,
    keys: HalfPointer,
    values: HalfPointer,
) -> None:
    row, column = k.row_and_column(width)
    at = k.index(slots[row]) * width + column
    keys[at], values[at] = to_half(k, key[k.item]), to_half(k, value[k.item])
