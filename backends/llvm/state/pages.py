"""The pages of the attention layers that have one shape and one window, and which sequence holds each."""

import heapq
from collections.abc import Sequence

import numpy as np

from ....refimpl.arithmetic import Halves
from ....refimpl.errors import Error
from ....refimpl.kv import CHECKPOINTS, RECENT
from ...codegen.arena import release
from ..runtime.kv import KEY_PANEL, PAGE, Storage, pages_for


def most_sliding_pages(window: int, step_rows: int) -> int:
    """Count what a sequence may hold if it commits after each step. Each run may start within a page."""
    return pages_for(window + RECENT + step_rows) + 1 + CHECKPOINTS * (pages_for(window) + 1)


class PagePool:
    """A sequence numbers its pages by position. Under a window it has gaps, which no kernel reads."""

    def __init__(self, storage: Storage, window: int) -> None:
        self.storage = storage
        self.window = window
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
        pages = self.storage.pages[list(held.values())]
        both = np.stack([self._by_slot(pages, part) for part in range(2)], axis=1)
        if len(held) <= max(held):
            whole = np.zeros((*both.shape[:2], max(held) + 1, *both.shape[3:]), np.float16)
            whole[:, :, list(held)] = both
            both = whole
        return both.reshape(*both.shape[:2], both.shape[2] * PAGE, -1)

    def copy_in(self, sequence: int, snapshot: Halves) -> None:
        """Fill a sequence's pages, which have no gap between them, from [layers, 2, positions, width]."""
        held = self._held[sequence]
        wanted = snapshot[:, :, min(held, default=0) * PAGE :]
        padded = np.pad(wanted, [(0, 0), (0, 0), (0, len(held) * PAGE - wanted.shape[2]), (0, 0)])
        pages = self.storage.pages[list(held.values())]
        for part in range(2):
            slots = self._by_slot(pages, part)
            slots[...] = padded[:, part].reshape(slots.shape)
        self.storage.pages[list(held.values())] = pages

    def _by_slot(self, pages: Halves, part: int) -> Halves:
        """A view of the keys (0) or values (1): [layers, pages, panels, KEY_PANEL, kv_heads, head_dim]."""
        head_dim, halves = self.storage.head_dim, pages[:, :, :, part]
        if part:
            panels = halves.reshape(*halves.shape[:3], PAGE // KEY_PANEL, KEY_PANEL, head_dim)
        else:
            panels = halves.reshape(*halves.shape[:3], PAGE // KEY_PANEL, head_dim, KEY_PANEL).swapaxes(4, 5)
        return panels.transpose(1, 0, 3, 4, 2, 5)

    def _slot(self, sequence: int, slot: int) -> tuple[Halves, Halves]:
        """Views of one slot's keys and values: [layers, kv_heads, head_dim] each."""
        page, head_dim = self.storage.pages[self._held[sequence][slot // PAGE]], self.storage.head_dim
        keys = page[:, :, 0].reshape(*page.shape[:2], -1, head_dim, KEY_PANEL)
        values = page[:, :, 1].reshape(*page.shape[:2], PAGE, head_dim)
        return keys[:, :, slot % PAGE // KEY_PANEL, :, slot % KEY_PANEL], values[:, :, slot % PAGE]
