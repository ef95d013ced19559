"""Memory that is reserved at once and costs only what is touched."""

import math
import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ...refimpl.errors import Error

ALIGNMENT = 64
HUGE_PAGE = 2 << 20
_MAP_NORESERVE = 0x4000  # Linux's value; the mmap module names it only from Python 3.13


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def reserve(size: int) -> NDArray[np.uint8]:
    """Zeroed memory, in huge pages where Linux has them: a step reads far more than the TLB covers."""
    try:
        if sys.platform == "win32":
            memory = mmap.mmap(-1, size + HUGE_PAGE)
        else:
            flags = mmap.MAP_PRIVATE | (_MAP_NORESERVE if sys.platform == "linux" else 0)
            memory = mmap.mmap(-1, aligned(size, HUGE_PAGE) + HUGE_PAGE, flags)
    except (OSError, OverflowError) as reason:
        raise Error(
            f"cannot reserve {size / 1e9:.1f} GB of memory; use a smaller context or model"
        ) from reason
    if sys.platform == "linux":
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(memory, np.uint8)
    start = -whole.ctypes.data % HUGE_PAGE
    return whole[start : start + size]


@dataclass(eq=False)
class Buffer:
    """An array that is needed from one wave of a step to another. `allocate` gives it its memory."""

    shape: tuple[int, ...]
    dtype: DTypeLike = np.float32
    first: float = -math.inf
    last: float = math.inf
    array: NDArray[Any] = field(init=False, repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def allocate(*owners: Sequence[Buffer]) -> None:
    """Place every buffer in one arena. Buffers of one owner share bytes where their lifetimes do not meet."""
    offsets: dict[Buffer, int] = {}
    end = 0
    for buffers in owners:
        offsets |= _first_fit(buffers, start=end)
        end = max(aligned(offset + buffer.size) for buffer, offset in offsets.items())
    arena = reserve(
        end + ALIGNMENT
    )  # attention may read, but never uses, a vector past the cache's last value
    for buffer, offset in offsets.items():
        buffer.array = arena[offset : offset + buffer.size].view(buffer.dtype).reshape(buffer.shape)


def _first_fit(buffers: Sequence[Buffer], start: int) -> dict[Buffer, int]:
    offsets: dict[Buffer, int] = {}
    live: list[Buffer] = []
    for buffer in sorted(buffers, key=lambda buffer: buffer.first):
        live = sorted((other for other in live if other.last >= buffer.first), key=offsets.__getitem__)
        offset = start
        for other in live:
            if offset + buffer.size <= offsets[other]:
                break
            offset = max(offset, aligned(offsets[other] + other.size))
        offsets[buffer] = offset
        live.append(buffer)
    return offsets
