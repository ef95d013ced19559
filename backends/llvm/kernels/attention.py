"""Attention over paged keys and values, for chains, trees and windows alike.

A query is one head of one row. An item is a tile of queries that share a sequence and a KV head, and so
share one pass over the cache. Scores are computed slot by slot and then moved into logical order.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....refimpl.arithmetic import Floats
from ....refimpl.attention import score_scale
from ...codegen.arena import Buffer, aligned
from ...codegen.arithmetic import exp, to_half
from ...codegen.call import (
    Call,
    Count,
    Float,
    FloatPointer,
    HalfPointer,
    Int,
    IntPointer,
    Kernel,
    LongPointer,
    ceil_div,
)
from ...codegen.vector import F32, I64, Pointer, Value, Variable
from ..runtime import kv
from ..runtime.kv import KEY_PANEL, PAGE, HeadPages, Storage
from .prefetch import Prefetch, page_prefetch

TILE = 4
_NO_WINDOW = 2**31  # longer than any view


@dataclass(frozen=True)
class Tiles:
    """How a step's queries are dealt into items, and each thread's scratch memory."""

    table: NDArray[np.int32]  # [tiles, (first query, queries)], counting the queries of one KV head
    items: Count
    scratch: Floats  # [threads, TILE, floats of one query]

    @staticmethod
    def plan(queries: int, threads: int, head_dim: int, context: int) -> list[Buffer]:
        """A buffer for each field."""
        # The softmax writes whole vectors from a window's start, so it may pass the end by under a page.
        floats = _Scratch(head_dim).scores + aligned(context, PAGE) + PAGE
        return [Buffer((queries, 2), np.int32), Buffer((1,), np.int64), Buffer((threads, TILE, floats))]

    def deal(self, sequences: Sequence[int], kv_heads: int, group_size: int) -> None:
        table: list[int] = []
        first = 0
        for _, rows in groupby(sequences):
            stop = first + len(list(rows)) * group_size
            for left in range(ceil_div(stop - first, TILE), 0, -1):
                size = ceil_div(stop - first, left)
                table += first, size
                first += size
        self.table.reshape(-1)[: len(table)] = table
        self.items[0] = len(table) // 2 * kv_heads


@dataclass(frozen=True)
class _Scratch:
    """Where one query's floats are. It starts with the query itself, rounded to float16."""

    head_dim: int

    @property
    def mixed(self) -> int:  # the weighted sum of values
        return aligned(self.head_dim, 16)

    @property
    def total(self) -> int:  # the sum of the weights, in every lane of a vector
        return 2 * self.mixed

    @property
    def scores(self) -> int:  # which the weights then replace
        return self.total + 16


class _Query(NamedTuple):
    """Inside the kernel: one query of a tile."""

    record: Pointer  # of its row
    offset: Value  # in `queries` and in `out`
    own: Pointer  # its scratch
    start: Value  # the first position of its view that is within the window
    stop: Value  # the length of its view


def attention(
    queries: Floats,
    storage: Storage,
    layer: int,
    tiles: Tiles,
    out: Floats,
    window: int = 0,
    scale: float | None = None,
) -> Call:
    head_dim = storage.head_dim
    heads = storage.kv_heads, queries.shape[1] // (storage.kv_heads * head_dim)
    options = window or _NO_WINDOW, float(score_scale(head_dim, scale))
    cache = *storage.layer(layer), storage.page_table, storage.rows, storage.branches
    work = tiles.table, tiles.items, tiles.scratch, tiles.scratch.shape[2]
    return Call(_emit_attention, queries, out, *heads, *options, *cache, *work, head_dim=head_dim)


def _emit_attention(
    k: Kernel,
    queries: FloatPointer,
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
    stride: Int,
    *,
    head_dim: int,
) -> None:
    lanes = k.target.lanes
    parts = _Scratch(head_dim)
    tile_count = items[0] // kv_heads
    head = k.item // tile_count
    tile = tiles + k.item % tile_count * 2
    first = k.index(tile[0])
    size = k.index(tile[1])
    own_pages = page_table + rows[first // group_size * kv.ROW_WORDS + kv.PAGES]
    pages = HeadPages(layer, page_size, own_pages, head, head_dim)
    scratch += k.thread * TILE * stride

    def locate(member: Value) -> _Query:
        row = (first + member) // group_size
        offset = ((row * kv_heads + head) * group_size + (first + member) % group_size) * head_dim
        record = rows + row * kv.ROW_WORDS
        length = k.index(record[kv.LENGTH])
        return _Query(record, offset, scratch + member * stride, (length - window).at_least(0), length)

    # Some query of the tile sees slots `lowest` to `reach`, and all see positions `shared_start` to `prefix`.
    lowest = Variable(k.index(_NO_WINDOW))
    reach = k.zeros(I64)
    shared_start = k.zeros(I64)
    prefix = Variable(k.index(_NO_WINDOW))
    with k.loop(size) as member:
        query = locate(member)
        lowest.set(lowest.at_most(query.start))
        reach.set(reach.at_least(k.index(query.record[kv.REACH])))
        shared_start.set(shared_start.at_least(query.start))
        prefix.set(prefix.at_most(k.index(query.record[kv.PREFIX])))
        for d in range(0, head_dim, lanes):
            values = (queries + query.offset + d).load(min(lanes, head_dim - d))
            query.own[d] = k.target.from_half(to_half(k, values))
            query.own[parts.mixed + d] = k.constant(F32, 0, lanes)
        query.own[parts.total] = k.constant(F32, 0, lanes)
    shared_stop = prefix.at_least(shared_start)

    for count in range(1, TILE + 1):
        with k.when(size.equals(count)):
            _score(k, pages, [scratch + stride * member for member in range(count)], lowest, reach, scale)

    with k.loop(size) as member:
        query = locate(member)
        scores = query.own + parts.scores
        own_prefix = k.index(query.record[kv.PREFIX])
        with k.loop(query.stop, start=own_prefix) as position:  # slots only ever move down, so in place
            scores[position] = scores[(branches + query.record[kv.BRANCH])[position - own_prefix]]
        _softmax_weights(k, scores + query.start, query.stop - query.start)
        _mix_alone(k, pages, query, branches, query.start, shared_start.at_most(query.stop))

    for count in range(1, TILE + 1):
        with k.when(size.equals(count)):
            scratches = [scratch + stride * member for member in range(count)]
            _mix_shared(k, pages, scratches, shared_start, shared_stop)

    with k.loop(size) as member:
        query = locate(member)
        _mix_alone(k, pages, query, branches, shared_stop, query.stop)
        for d in range(0, head_dim, lanes):
            mixed = (query.own + parts.mixed + d).load(min(lanes, head_dim - d))
            out[query.offset + d] = mixed / query.own[parts.total]


def _vectors_at_once(k: Kernel, queries: int, most: int) -> int:
    """How many vectors each query can sum side by side: half the registers hold sums."""
    return min(most, 2 ** int(math.log2(k.target.registers // 2 // queries)))


def _prefetch(k: Kernel, pages: HeadPages, slot: Value, start: Value, stop: Value, values: bool) -> Prefetch:
    """Prefetch as if the sequence began at the page that holds `start`, so none before a window is read."""
    skipped = start // PAGE
    later_pages = replace(pages, page_table=pages.page_table + skipped)
    return page_prefetch(k, later_pages, slot - skipped * PAGE, stop - skipped * PAGE, values)


def _score(
    k: Kernel, pages: HeadPages, scratches: list[Pointer], start: Value, stop: Value, scale: Value
) -> None:
    """Score the slots from `start` to `stop`, and a few on each side whose scores nothing reads."""
    target = k.target
    lanes = target.lanes
    head_dim = pages.head_dim
    vectors = _vectors_at_once(k, len(scratches), PAGE // lanes)
    slots = vectors * lanes  # that are scored at once
    unrolled = 1 if head_dim % 2 else 2
    with k.loop(stop, step=slots, start=start - start % slots) as first:
        keys = pages.key(first)
        prefetch = _prefetch(k, pages, first, start, stop, values=False)
        sums = {pair: k.zeros(F32, lanes) for pair in product(range(len(scratches)), range(vectors))}
        with k.loop(head_dim, step=unrolled) as dimension:
            prefetch(first % PAGE * head_dim + dimension * slots, unrolled * slots)
            for d, v in product([dimension + offset for offset in range(unrolled)], range(vectors)):
                halves = (keys + d * KEY_PANEL + kv.key_offset(v * lanes, head_dim)).load(lanes)
                key = target.from_half(halves)
                for q, query in enumerate(scratches):
                    sums[q, v].set(target.add_exact_product(sums[q, v], query[d], key))
        for (q, v), total in sums.items():
            scratches[q][first + (_Scratch(head_dim).scores + v * lanes)] = total * scale


def _softmax_weights(k: Kernel, scores: Pointer, length: Value) -> None:
    lanes = 4 * k.target.lanes  # four vectors, to fill the series' long latency; a page is a multiple
    highest = Variable(k.constant(F32, -math.inf, lanes))
    with k.loop(length, step=lanes) as i:
        seen = k.first_lanes(length - i, lanes).select((scores + i).load(lanes), -math.inf)
        highest.set(highest.at_least(seen))
    top = highest.reduce("fmax")
    with k.loop(length, step=lanes) as i:
        scores[i] = k.target.from_half(k.target.to_half(exp((scores + i).load(lanes) - top)))


def _mix_shared(k: Kernel, pages: HeadPages, scratches: list[Pointer], start: Value, stop: Value) -> None:
    """Add the weighted values of the positions that every query of the tile sees."""
    target = k.target
    lanes = target.lanes
    head_dim = pages.head_dim
    parts = _Scratch(head_dim)
    width = _vectors_at_once(k, len(scratches), head_dim) * lanes
    with k.loop(stop, step=PAGE, start=start - start % PAGE) as first:
        values = pages.values(first // PAGE)
        prefetch = _prefetch(k, pages, first, start, stop, values=True)
        for dimension in range(0, head_dim, width):
            dims = range(dimension, min(dimension + width, head_dim), lanes)
            cells = [*(parts.mixed + d for d in dims), *([parts.total] if dimension == 0 else [])]
            sums = {
                (q, cell): Variable((own + cell).load(lanes))
                for q, own in enumerate(scratches)
                for cell in cells
            }
            with k.loop((stop - first).at_most(PAGE), start=(start - first).at_least(0)) as slot:
                prefetch(slot * (len(dims) * lanes) + dimension * PAGE, len(dims) * lanes)
                vectors = {d: target.from_half((values + slot * head_dim + d).load(lanes)) for d in dims}
                for q, own in enumerate(scratches):
                    weight = (own + parts.scores + first)[slot].splat(lanes)
                    for d, vector in vectors.items():
                        total = sums[q, parts.mixed + d]
                        total.set(target.add_exact_product(total, weight, vector))
                    if dimension == 0:
                        sums[q, parts.total] += weight
            for (q, cell), total in sums.items():
                scratches[q][cell] = total


def _mix_alone(
    k: Kernel, pages: HeadPages, query: _Query, branches: Pointer, start: Value, stop: Value
) -> None:
    """Add positions that one query does not share: the start of its window, or the end of its view."""
    lanes = k.target.lanes
    parts = _Scratch(pages.head_dim)
    prefix = k.index(query.record[kv.PREFIX])
    with k.loop(stop, start=start) as position:
        slot = Variable(position)
        with k.when(position >= prefix):
            slot.set(k.index((branches + query.record[kv.BRANCH])[position - prefix]))
        value = pages.value(slot)
        weight = query.own[position + parts.scores]
        for d in range(0, pages.head_dim, lanes):
            total = (query.own + parts.mixed + d).load(lanes)
            vector = k.target.from_half((value + d).load(lanes))
            query.own[parts.mixed + d] = k.target.add_exact_product(total, weight, vector)
        query.own[parts.total] += weight
