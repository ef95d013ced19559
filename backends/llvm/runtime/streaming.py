"""A step whose matrices come a chunk at a time, from memory or through two slots (spec MEMORY-5).

Weight pointers are placeholders until their chunk is read. Each product is split by panels, and its
calls are pointed at wherever their panels are. A panel's outputs depend on no other panel, so no bit changes.
"""

import os
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....refimpl.memory import SLOTS, Piece, Use, cut
from ...checkpoint import Progress
from ...codegen.arena import reserve
from ...codegen.call import address, count
from ...codegen.embed import _emit_embed
from ...codegen.panels import Packed
from ...codegen.targets import Target
from ...threads import refusing_threads
from ..kernels.linear import _emit_linear
from .program import Phase, Program
from .weight_file import WeightFile

Frame = NDArray[np.uint8]

_PANELS, _TABLE, _TOKENS = 3, 0, 3  # which arguments these are, of `linear` and of `embed`


class Site(NamedTuple):
    """A call that reads a matrix, which lies at `offset` in the file."""

    phase: int
    call: int
    matrix: Packed
    offset: int


class Sites:
    """Where a step reads its matrices, in order."""

    def __init__(self, phases: Sequence[Phase], matrices: Mapping[int, Packed]) -> None:
        """`matrices` goes by offset."""
        self.phases, self.products, self.lookups = phases, list[Site](), list[Site]()
        offsets = {id(matrix.panels): offset for offset, matrix in matrices.items()}
        kinds = {_emit_linear: self.products, _emit_embed: self.lookups}
        for index, phase in enumerate(phases):
            for position, call in enumerate(phase.calls):
                for offset in (offsets[id(given)] for given in call.arguments if id(given) in offsets):
                    kinds[call.emitter].append(Site(index, position, matrices[offset], offset))
        self.uses = [Use(*site.matrix.panels.shape) for site in self.products]

    @property
    def lookup_bytes(self) -> int:
        return sum(site.matrix.panels[: len(self.tokens(site))].nbytes for site in self.lookups)

    def tokens(self, lookup: Site) -> NDArray[np.int32]:
        """Where a step lists the rows that it wants of that table."""
        return np.asarray(self.phases[lookup.phase].calls[lookup.call].arguments[_TOKENS])


class Slots:
    """Two frames, each with a thread that fills it. Models that are loaded together take turns with them."""

    def __init__(self, frame: int) -> None:
        self.frames = [reserve(frame) for _ in range(SLOTS)]
        self._process, self._readers = 0, list[ThreadPoolExecutor]()

    def fill(self, slot: int, read: Callable[[Frame], None]) -> Future[None]:
        """A slot's reads run in order, so one that an interrupted step left behind harms nothing."""
        if self._process != os.getpid():  # a fork keeps no threads
            self._readers = [ThreadPoolExecutor(1, "tritspec-reader") for _ in self.frames]
            self._process = os.getpid()
        with refusing_threads():
            return self._readers[slot].submit(read, self.frames[slot])


class Stream:
    """One model's program, and those of its chunks that are in memory."""

    def __init__(
        self, target: Target, sites: Sites, file: WeightFile, slots: Slots, progress: Progress
    ) -> None:
        self.file, self._sites, self._slots, self._frame = file, sites, slots, len(slots.frames[0])
        self.chunks = cut(sites.uses, self._frame)
        self._kept: dict[int, Frame] = {}

        parts: dict[int, list[Piece]] = {site.phase: [] for site in sites.products}
        for piece in (piece for chunk in self.chunks for piece in chunk):
            parts[sites.products[piece.use].phase].append(piece)
        phases: list[Phase] = []
        self._starts, self._phase_of = list[int](), dict[Piece, int]()  # in the program, after the splits
        for index, phase in enumerate(sites.phases):
            self._starts.append(len(phases))
            for piece in parts.get(index, ()):
                self._phase_of[piece] = len(phases)
                items, waits = count(piece.stop - piece.start), phase.waits and not piece.start
                phases.append(replace(phase, items=items, waits=waits, first_item=piece.start))
            if index not in parts:
                phases.append(phase)
        self._starts.append(len(phases))
        self._spans = [
            range(self._phase_of[chunk[0]], self._phase_of[chunk[-1]] + 1) for chunk in self.chunks
        ]

        self.program = Program(target, phases, progress)
        self._lookups = [
            _Lookup(sites, site, self.program.words(self._starts[site.phase], site.call))
            for site in sites.lookups
        ]

    def keep(self, chunk: int) -> None:
        if chunk not in self._kept:
            frame = reserve(self._frame)
            self._read(chunk, frame)
            self._point(chunk, frame)
            self._kept[chunk] = frame

    def drop(self, chunk: int) -> None:
        self._kept.pop(chunk, None)

    def run(self, recorded: range, compute: Callable[[range], None]) -> float:
        """Have `compute` run the program's phases that stand for the recorded ones, as their weights come.

        Returns the seconds spent waiting for them.
        """
        for lookup in self._lookups:
            if lookup.site.phase in recorded:
                lookup.gather(self.file)
        done, stop = self._starts[recorded.start], self._starts[recorded.stop]
        streamed = [
            chunk
            for chunk, span in enumerate(self._spans)
            if chunk not in self._kept and span.start < stop and span.stop > done
        ]

        def fetch(turn: int) -> Future[None]:
            return self._slots.fill(turn % SLOTS, lambda frame: self._read(streamed[turn], frame))

        reads, waited = deque(map(fetch, range(min(SLOTS, len(streamed))))), 0.0
        for turn, chunk in enumerate(streamed):
            first, last = max(done, self._spans[chunk].start), min(stop, self._spans[chunk].stop)
            if done < first:
                compute(range(done, first))
            start = time.perf_counter()
            reads.popleft().result()
            waited += time.perf_counter() - start
            self._point(chunk, self._slots.frames[turn % SLOTS])
            compute(range(first, last))
            done = last
            if turn + SLOTS < len(streamed):
                reads.append(fetch(turn + SLOTS))
        compute(range(done, stop))
        return waited

    def _read(self, chunk: int, frame: Frame) -> None:
        for use, start, stop, offset in self.chunks[chunk]:
            size = self._sites.uses[use].panel_bytes
            into = frame[offset : offset + (stop - start) * size]
            self.file.read(self._sites.products[use].offset + start * size, into)

    def _point(self, chunk: int, frame: Frame) -> None:
        """The kernel counts panels from the matrix's first, so it is told where that one would be."""
        for piece in self.chunks[chunk]:
            before = piece.start * self._sites.uses[piece.use].panel_bytes
            self.program.words(self._phase_of[piece])[_PANELS] = address(frame) + piece.offset - before


class _Lookup:
    """Stands in for an embedding table: the few panels that hold a step's tokens."""

    def __init__(self, sites: Sites, site: Site, words: NDArray[np.int64]) -> None:
        self.site, self._rows, self._tokens = site, sites.phases[site.phase].items, sites.tokens(site)
        self._panels = np.empty_like(site.matrix.panels[: len(self._tokens)])
        self._places = np.zeros_like(self._tokens)
        words[_TABLE], words[_TOKENS] = address(self._panels), address(self._places)

    def gather(self, file: WeightFile) -> None:
        tokens, width = self._tokens[: self._rows[0]].tolist(), self.site.matrix.panel
        places = {panel: place for place, panel in enumerate({token // width for token in tokens})}
        for panel, place in places.items():
            file.read(self.site.offset + panel * self._panels.shape[1], self._panels[place])
        self._places[: len(tokens)] = [places[token // width] * width + token % width for token in tokens]
