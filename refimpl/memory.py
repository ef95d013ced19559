"""Where a model's bytes go: which buffers share addresses, and which weights stay in memory."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .costs import Growth, StepCosts, expert_growth, no_growth
from .decoder import DecoderConfig
from .models.mixture import MixtureConfig

ALIGNMENT = 64
PAGE = 64  # slots; a sequence's keys and values cost whole pages
LARGEST_FRAME = 8 << 20  # long enough a read for a disk, and two of them fit in a CPU's last cache
FEWEST_CHUNKS = 32  # so that a small model also streams in a small part of its size
SLOTS = 2  # one is being read while the other is in use


class Lifetime(NamedTuple):
    """A buffer that is needed from the stage `first` to the stage `last`."""

    size: int
    first: float
    last: float


class Use(NamedTuple):
    """A matrix, each time that a step multiplies by it. A panel is a few of its rows."""

    panels: int
    panel_bytes: int


class Piece(NamedTuple):
    """The panels `start` to `stop - 1` of one use, which lie `offset` bytes into their chunk."""

    use: int
    start: int
    stop: int
    offset: int


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def place(buffers: Sequence[Lifetime]) -> list[int]:
    """Each buffer's offset: the lowest that is clear of the earlier buffers still alive (spec MEMORY-1).

    >>> place([Lifetime(100, 0, 1), Lifetime(64, 1, 2), Lifetime(128, 2, 3)])  # the third follows the first
    [0, 128, 0]
    """
    offsets = [0] * len(buffers)
    alive: list[int] = []
    for new in sorted(range(len(buffers)), key=lambda index: buffers[index].first):
        alive = [old for old in alive if buffers[old].last >= buffers[new].first]
        for old in sorted(alive, key=offsets.__getitem__):
            if offsets[new] + buffers[new].size <= offsets[old]:
                break
            offsets[new] = max(offsets[new], aligned(offsets[old] + buffers[old].size))
        alive.append(new)
    return offsets


def frame_size(uses: Sequence[Use]) -> int:
    """The bytes that hold one chunk: a power of two, with room for any panel (spec MEMORY-2).

    >>> frame_size([Use(panels=1000, panel_bytes=100)])  # 100,000 / 32 is 3,125
    4096
    """
    share = sum(use.panels * use.panel_bytes for use in uses) // FEWEST_CHUNKS
    needed = max(min(share, LARGEST_FRAME), *(use.panel_bytes for use in uses))
    return 1 << (needed - 1).bit_length()


def cut(uses: Sequence[Use], frame: int) -> list[list[Piece]]:
    """Chunks of whole panels, in their order of use, each as full as a frame allows (spec MEMORY-2).

    >>> [[tuple(piece) for piece in chunk] for chunk in cut([Use(3, 40), Use(2, 30)], frame=100)]
    [[(0, 0, 2, 0)], [(0, 2, 3, 0), (1, 0, 2, 40)]]
    """
    chunks: list[list[Piece]] = []
    filled = frame
    for index, (panels, panel_bytes) in enumerate(uses):
        start = 0
        while start < panels:
            if filled + panel_bytes > frame:
                chunks.append([])
                filled = 0
            stop = min(panels, start + (frame - filled) // panel_bytes)
            chunks[-1].append(Piece(index, start, stop, filled))
            start, filled = stop, filled + (stop - start) * panel_bytes
    return chunks


def keeping_order(chunk_counts: Sequence[int]) -> list[tuple[int, int]]:
    """Every (model, chunk), from the first to be kept in memory to the last (spec MEMORY-3).

    A smaller model comes first, since a draft model runs several times for each step of its target. Within
    a model, chunks go by their reversed bits. However many are kept, they are then spread through the step,
    and the disk has something to read while they are computed.

    >>> keeping_order([6, 2])
    [(1, 0), (1, 1), (0, 0), (0, 4), (0, 2), (0, 1), (0, 5), (0, 3)]
    """
    return [
        (model, chunk)
        for model in sorted(range(len(chunk_counts)), key=chunk_counts.__getitem__)
        for chunk in sorted(range(chunk_counts[model]), key=lambda chunk: f"{chunk:b}"[::-1])
    ]


def least_budget(held: int, frame: int) -> int:
    """What cannot be streamed, and the slots for all that can (spec MEMORY-4).

    >>> least_budget(held=500, frame=100)
    700
    """
    return held + SLOTS * frame


def kept_chunks(budget: int, held: int, frame: int) -> int:
    """How many chunks may stay in memory beside `held` other bytes. Below 0, nothing can run (spec MEMORY-4).

    >>> [kept_chunks(budget, held=500, frame=100) for budget in (699, 700, 1050)]
    [-1, 0, 3]
    """
    return (budget - least_budget(held, frame)) // frame


def least_expert_room(frame: int, largest_expert: int) -> int:
    """The bytes for two batches of experts' matrices, in a budget whose models have any (spec MEMORY-8).

    >>> [least_expert_room(frame=100, largest_expert=size) for size in (0, 30, 150)]
    [0, 200, 300]
    """
    return SLOTS * max(frame, largest_expert) if largest_expert else 0


def spare_bytes(budget: int, held: int, frame: int, chunks: int) -> int:
    """What is left for more experts once all the chunks stay, which every step needs (spec MEMORY-8).

    >>> [spare_bytes(budget, held=500, frame=100, chunks=3) for budget in (950, 1050)]
    [0, 50]
    """
    return max(0, budget - least_budget(held, frame) - chunks * frame)


def _read_growth(config: DecoderConfig | None) -> Growth:
    """Other weights stay in memory first, so reads grow as the number of chosen experts does."""
    if not isinstance(config, MixtureConfig) or not config.experts:
        return no_growth
    unchosen = 1 - config.experts_used / config.experts
    return lambda rows: (1 - unchosen**rows) / (1 - unchosen)


class StreamedCosts(StepCosts):
    """The planner's costs, for a model that tells how long each step waited for the disk (spec MEMORY-7).

    From whole steps alone it takes hundreds to learn that rows are nearly free. Here it takes a few.

    >>> costs = StreamedCosts(waited=lambda: 0.96)
    >>> for _ in range(10):
    ...     costs.observe(rows=1, seconds=1.0)
    >>> [round(costs.seconds(rows), 2) for rows in (1, 32, 128)]
    [1.0, 1.01, 1.59]
    """

    def __init__(self, waited: Callable[[], float], *, config: DecoderConfig | None = None) -> None:
        self._waited = waited
        self._computing = StepCosts(growth=expert_growth(config) if config else no_growth)
        self._growth = _read_growth(config)
        self._reading = 0.0  # seconds, for one row

    def seconds(self, rows: int) -> float:
        return math.cbrt((self._reading * self._growth(rows)) ** 3 + self._computing.seconds(rows) ** 3)

    def observe(self, rows: int, seconds: float) -> None:
        computing = max(0.0, seconds - self._waited())
        self._computing.observe(rows, computing)
        reading = math.cbrt(seconds**3 - computing**3)
        # A step of many rows hides the disk, and so says little about it.
        expected = self._reading * self._growth(rows)
        trust = min(1.0, max(reading, expected) / max(seconds, 1e-9)) ** 3
        self._reading += 0.5 * trust * (reading - expected) / self._growth(rows)
