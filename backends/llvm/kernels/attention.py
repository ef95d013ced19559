"""Attention over paged keys and values, for chains, trees and windows alike.

Scores are computed slot by slot and then moved into logical order. One thread usually takes a tile through
the whole of it. When tiles are few, it is done in two phases with a barrier between: the scores in parts by
position, and then the mix of values in parts by dimension. Neither cuts a sum, as a partial softmax would.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ....refimpl.arithmetic import Floats
from ....refimpl.attention import score_scale
from ...codegen.arithmetic import to_half
from ...codegen.call import Call, Float, FloatPointer, HalfPointer, Int, IntPointer, Kernel, LongPointer
from ...codegen.vector import F32, I64, Pointer, Value, Variable
from ..runtime import kv
from ..runtime.kv import PAGE, HeadPages, Storage
from .attention_passes import Dimensions, Query, mix_alone, mix_shared, score, softmax_weights
from .tiles import TILE, Phase, Scratch, Tiles

_NO_WINDOW = 2**31  # longer than any view
_FRACTIONS = 64  # a part of the scores is so many 64ths of its tile's pages, whatever their number
_LINE = 32  # dimensions of a value in one cache line


def attention(
    phase: Phase,
    queries: Floats,
    storage: Storage,
    layer: int,
    tiles: Tiles,
    shared_scores: Floats,
    out: Floats,
    window: int = 0,
    scale: float | None = None,
    sinks: Floats | None = None,
) -> Call:
    """The phase "scores" writes `shared_scores`, and "mix" reads it. All but "scores" write `out`."""
    head_dim = storage.head_dim
    heads = storage.kv_heads, queries.shape[1] // (storage.kv_heads * head_dim)
    options = window or _NO_WINDOW, float(score_scale(head_dim, scale))
    cache = *storage.layer(layer), storage.page_table, storage.rows, storage.branches
    items = tiles.whole_items if phase == "whole" else tiles.split_items
    work = tiles.table, items, tiles.scratch, shared_scores, tiles.scratch.shape[2]
    arrays = queries, queries if sinks is None else np.ascontiguousarray(sinks), out
    constants = {"head_dim": head_dim, "phase": phase, "has_sinks": sinks is not None}
    call = Call(_emit_attention, *arrays, *heads, *options, *cache, *work, **constants)
    if phase == "scores":
        return call.in_parts(_FRACTIONS, 1)
    return call.in_parts(head_dim, _mix_grain(head_dim)) if phase == "mix" else call


def _mix_grain(head_dim: int) -> int:
    return head_dim if head_dim % _LINE else _LINE


def _emit_attention(
    k: Kernel,
    queries: FloatPointer,
    sinks: FloatPointer,
    out: FloatPointer,
    kv_heads: Int,
    group_size: Int,
    window: Int,
    scale: Float,
    layer: HalfPointer,
    page_size: Int,
    page_table: IntPointer,
    rows: IntPointer,
    branches: IntPointer,
    tiles: IntPointer,
    items: LongPointer,
    scratch: FloatPointer,
    shared_scores: FloatPointer,
    stride: Int,
    *,
    head_dim: int,
    phase: Phase,
    has_sinks: bool,
) -> None:
    tile_count = items[0] // kv_heads
    head = k.item // tile_count
    first, size = (k.index(tiles[k.item % tile_count * 2 + word]) for word in range(2))
    own_pages = page_table + rows[first // group_size * kv.ROW_WORDS + kv.PAGES]
    pages = HeadPages(layer, page_size, own_pages, head, head_dim)
    scratch += k.thread * TILE * stride
    shared_scores += k.item * TILE * stride
    tile = _Tile(k, pages, first, size, kv_heads, group_size, window, rows, branches, scratch, stride)
    bounds = tile.bounds()

    if phase == "whole":
        tile.score(queries, scratch, bounds.lowest, bounds.reach, scale, is_part=False)
        tile.weigh(sinks if has_sinks else None)
        tile.mix(Dimensions(k.index(0), head_dim), bounds, out)
    elif phase == "scores":
        first_page = bounds.lowest // PAGE
        page_count = bounds.reach.ceil_div(PAGE) - first_page
        start, stop = (
            (first_page + page_count * fraction.at_most(_FRACTIONS) // _FRACTIONS) * PAGE
            for fraction in (k.start, k.stop)
        )
        with k.when(stop > start):
            slots = start.at_least(bounds.lowest), stop.at_most(bounds.reach)
            tile.score(queries, shared_scores, *slots, scale, is_part=True)
    else:
        tile.copy_scores(shared_scores, bounds)
        tile.weigh(sinks if has_sinks else None)
        grain = _mix_grain(head_dim)
        with k.loop(k.stop.at_most(head_dim), step=grain, start=k.start) as dimension:
            tile.mix(Dimensions(dimension, grain), bounds, out)


@dataclass(frozen=True)
class _Bounds:
    """Some query of a tile sees slots `lowest` to `reach`, and all of them see the shared positions."""

    lowest: Value
    reach: Value
    shared_start: Value
    shared_stop: Value


@dataclass(frozen=True)
class _Tile:
    """Inside the kernel: `size` queries of one KV head, from its `first` on."""

    k: Kernel
    pages: HeadPages
    first: Value
    size: Value
    kv_heads: Value
    group_size: Value
    window: Value
    rows: Pointer
    branches: Pointer
    scratch: Pointer
    stride: Value

    def _query(self, member: Value) -> Query:
        index = self.first + member
        row = index // self.group_size
        head = (row * self.kv_heads + self.pages.head) * self.group_size + index % self.group_size
        record = self.rows + row * kv.ROW_WORDS
        length = self.k.index(record[kv.LENGTH])
        own = self.scratch + member * self.stride
        return Query(record, head * self.pages.head_dim, own, (length - self.window).at_least(0), length)

    def _each_size(self) -> Iterator[int]:
        """Emit the caller's loop body once for each size that a tile may have."""
        for count in range(1, TILE + 1):
            with self.k.when(self.size.equals(count)):
                yield count

    def _members(self, scratch: Pointer, count: int) -> list[Pointer]:
        return [scratch + self.stride * member for member in range(count)]

    def bounds(self) -> _Bounds:
        k = self.k
        lowest = Variable(k.index(_NO_WINDOW))
        reach = k.zeros(I64)
        shared_start = k.zeros(I64)
        prefix = Variable(k.index(_NO_WINDOW))
        with k.loop(self.size) as member:
            query = self._query(member)
            lowest.set(lowest.at_most(query.start))
            reach.set(reach.at_least(k.index(query.record[kv.REACH])))
            shared_start.set(shared_start.at_least(query.start))
            prefix.set(prefix.at_most(k.index(query.record[kv.PREFIX])))
        return _Bounds(lowest, reach, shared_start, prefix.at_least(shared_start))

    def score(
        self, queries: Pointer, into: Pointer, start: Value, stop: Value, scale: Value, is_part: bool
    ) -> None:
        """Score some slots, into memory that is laid out like the tile's scratch."""
        k, lanes, head_dim = self.k, self.k.target.lanes, self.pages.head_dim
        with k.loop(self.size) as member:
            query = self._query(member)
            for d in range(0, head_dim, lanes):
                values = (queries + query.offset + d).load(min(lanes, head_dim - d))
                query.own[d] = k.target.from_half(to_half(k, values))
        for count in self._each_size():
            scores = self._members(into + Scratch(head_dim).scores, count)
            score(k, self.pages, self._members(self.scratch, count), scores, start, stop, scale, is_part)

    def copy_scores(self, source: Pointer, bounds: _Bounds) -> None:
        """Take a copy, because each part of the mix turns the scores into weights in place."""
        k, lanes = self.k, self.k.target.lanes
        with k.loop(self.size) as member, k.loop(bounds.reach, step=lanes, start=bounds.lowest) as slot:
            at = member * self.stride + slot + Scratch(self.pages.head_dim).scores
            self.scratch[at] = (source + at).load(lanes)

    def weigh(self, sinks: Pointer | None) -> None:
        """Turn each query's scores, by slot, into its weights, by position."""
        k = self.k
        with k.loop(self.size) as member:
            query = self._query(member)
            scores = query.own + Scratch(self.pages.head_dim).scores
            prefix = k.index(query.record[kv.PREFIX])
            with k.loop(query.stop, start=prefix) as position:  # slots only ever move down, so in place
                scores[position] = scores[(self.branches + query.record[kv.BRANCH])[position - prefix]]
            head = self.pages.head * self.group_size + (self.first + member) % self.group_size
            sink = None if sinks is None else sinks[head]
            weight = softmax_weights(k, scores + query.start, query.stop - query.start, sink)
            query.own[Scratch(self.pages.head_dim).sink] = weight

    def mix(self, dimensions: Dimensions, bounds: _Bounds, out: Pointer) -> None:
        """Write some dimensions of each query's result."""
        k, lanes, pages = self.k, self.k.target.lanes, self.pages
        parts = Scratch(pages.head_dim)
        with k.loop(self.size) as member:
            query = self._query(member)
            query.own[parts.total] = query.own[parts.sink].splat(lanes)
            for cell in range(parts.mixed, parts.mixed + dimensions.size, lanes):
                query.own[cell] = k.constant(F32, 0, lanes)
            stop = bounds.shared_start.at_most(query.stop)
            mix_alone(k, pages, dimensions, query, self.branches, query.start, stop)

        for count in self._each_size():
            scratches = self._members(self.scratch, count)
            mix_shared(k, pages, dimensions, scratches, bounds.shared_start, bounds.shared_stop)

        with k.loop(self.size) as member:
            query = self._query(member)
            mix_alone(k, pages, dimensions, query, self.branches, bounds.shared_stop, query.stop)
            for d in range(0, dimensions.size, lanes):
                mixed = (query.own + parts.mixed + d).load(min(lanes, dimensions.size - d))
                out[query.offset + dimensions.first + d] = mixed / query.own[parts.total]
