"""The pages of the attention layers that have one shape and one window, and which sequence holds each."""

import heapq
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....refimpl.arithmetic import Halves
from ....refimpl.errors import Error
from ....refimpl.kv import CHECKPOINTS, RECENT
from ....refimpl.kv_format import quantize_heads
from ...codegen.arena import release
from ..runtime.kv import KEY_PANEL, KEYS, PAGE, VALUES, Storage, pages_for


def most_sliding_pages(window: int, step_rows: int) -> int:
    """Count what a sequence may hold if it commits after each step. Each run may start within a page."""
    return pages_for(window + RECENT + step_rows) + 1 + CHECKPOINTS * (pages_for(window) + 1)


class PagePool:
    """A sequence numbers its pages by position. Under a window it has gaps, which no kernel reads."""

    def __init__(self, storage: Storage, window: int) -> None:
        self.storage = storage
        self.window = window
        self._elements = [
            storage.format.elements(storage.pages[..., part, :], part) for part in (KEYS, VALUES)
        ]
        self._scales = storage.format.scales(storage.pages) if storage.format.is_scaled else None
        self.touched = 0  # pages that may take memory
        self._free = list(range(len(storage.pages)))  # a heap: the lowest pages have been touched already
        self._held: list[dict[int, int]] = [{} for _ in storage.page_table]  # by rising number

    def grow(self, sequence: int, slots: int, first: int = 0) -> None:
        """Give a sequence pages for so many slots. An empty one needs none before the slot `first`."""
        held = self._held[sequence]
        for number in range(next(reversed(held), first // PAGE - 1) + 1, pages_for(slots)):
            if not self._free:
                raise Error("the KV cache is full; run fewer or shorter sequences at once")
            held[number] = self.storage.page_table[sequence, number] = heapq.heappop(self._free)

    def shrink(self, sequence: int, slots: int) -> None:
        held = self._held[sequence]
        while held and next(reversed(held)) >= pages_for(slots):
            heapq.heappush(self._free, held.popitem()[1])

    def window_start(self, length: int) -> int:
        return max(0, length - self.window) if self.window else 0

    def slide(self, sequence: int, earliest: int, checkpoints: Sequence[int]) -> None:
        """Free the pages before the window of the length `earliest`, except those in a checkpoint's."""
        held = self._held[sequence]
        first = self.window_start(earliest) // PAGE
        saved = [range(self.window_start(length) // PAGE, pages_for(length)) for length in checkpoints]
        for number in [number for number in held if number < first]:
            if not any(number in numbers for numbers in saved):
                heapq.heappush(self._free, held.pop(number))

    def trim(self) -> int:
        """Give the system back the pages above the highest in use, and count those that still take memory.

        The lowest free page is always the next to be taken, so few below the highest are free.
        """
        in_use = max((max(held.values()) + 1 for held in self._held if held), default=0)
        if in_use < self.touched and release(self.storage.pages[in_use : self.touched]):
            self.touched = in_use
        return max(in_use, self.touched)

    def move(self, sequence: int, source: int, destination: int) -> None:
        for old, new in zip(self._slot(sequence, source), self._slot(sequence, destination), strict=True):
            new[...] = old

    def copy_out(self, sequence: int) -> Halves:
        """Return [layers, 2, slots of whole pages, kv_heads * head_dim], with zeros in the gaps."""
        held = self._held[sequence]
        _, layers, kv_heads, *_ = self.storage.pages.shape
        snapshot = np.zeros(
            (layers, 2, max(held) + 1, PAGE, kv_heads, self.storage.format.head_dim), np.float16
        )
        for (number, page), part in product(held.items(), (KEYS, VALUES)):
            heads = snapshot[:, part, number].swapaxes(1, 2)  # [layers, kv_heads, slots, head_dim]
            heads[...] = self._elements[part][page].reshape(heads.shape)
            if self._scales is not None:
                heads *= self._scales[page, :, :, part, :, None]
        return snapshot.reshape(layers, 2, (max(held) + 1) * PAGE, -1)

    def copy_in(self, sequence: int, snapshot: Halves) -> None:
        """Fill a sequence's pages from [layers, 2, positions, kv_heads * head_dim]."""
        _, layers, kv_heads, *_ = self.storage.pages.shape
        for (number, page), part in product(self._held[sequence].items(), (KEYS, VALUES)):
            slots = snapshot[:, part, number * PAGE :][:, :PAGE]
            if missing := PAGE - slots.shape[1]:
                slots = np.pad(slots, [(0, 0), (0, missing), (0, 0)])
            heads: NDArray[Any] = slots.reshape(layers, PAGE, kv_heads, -1).swapaxes(1, 2)
            if self._scales is not None:
                heads, self._scales[page, :, :, part] = quantize_heads(heads)
            elements = self._elements[part][page]
            elements[...] = heads.reshape(elements.shape)

    def _slot(self, sequence: int, slot: int) -> list[NDArray[Any]]:
        """Views of all that one slot holds."""
        page, within = self._held[sequence][slot // PAGE], slot % PAGE
        views = [part[page, :, :, within // KEY_PANEL, within % KEY_PANEL] for part in self._elements]
        return views if self._scales is None else [*views, self._scales[page, ..., within]]
