"""Attention over paged keys and values, for chains, trees and windows alike.

A query is one head of one row. An item is a tile of queries that share a sequence and a KV head, and so
share one pass over the cache. Scores are computed slot by slot and then moved into logical order.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, product

import numpy as np
from numpy.typing import NDArray

from ....refimpl.arithmetic import Floats
from ....refimpl.attention import score_scale
from ...codegen.arena import Buffer, aligned
from ...codegen.arithmetic import exp, to_half
from ...codegen.call import Call, Count, FloatPointer, HalfPointer, Int, IntPointer, Kernel, LongPointer
from ...codegen.vector import F32, I32, Pointer, Value, Variable
from ..runtime import kv
from ..runtime.kv import KEY_PANEL, PAGE, HeadPages, Storage
from .prefetch import page_prefetch

TILE = 4


@dataclass(frozen=True)
class Tiles:
    """How a step's queries are dealt into items, and each thread's scratch memory."""

    table: NDArray[np.int32]  # [tiles, (first query, queries)], counting the queries of one KV head
    items: Count
    scratch: Floats  # [threads, TILE, floats of one query]

    @staticmethod
    def plan(queries: int, threads: int, head_dim: int, context: int) -> list[Buffer]:
        """A buffer for each field."""
        floats = _Scratch(head_dim).scores + aligned(context, PAGE)
        return [Buffer((queries, 2), np.int32), Buffer((1,), np.int64), Buffer((threads, TILE, floats))]

    def deal(self, sequences: Sequence[int], kv_heads: int, sharers: int) -> None:
        table: list[int] = []
        first = 0
        for _, rows in groupby(sequences):
            stop = first + len(list(rows)) * sharers
            for left in range(-(-(stop - first) // TILE), 0, -1):
                size = -(-(stop - first) // left)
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


def attention(queries: Floats, storage: Storage, layer: int, tiles: Tiles, out: Floats) -> Call:
    sharers = queries.shape[1] // (storage.kv_heads * storage.head_dim)
    cache = *storage.layer(layer), storage.page_table, storage.rows, storage.branches
    work = tiles.table, tiles.items, tiles.scratch, tiles.scratch.shape[2]
    return Call(
        _emit_attention, queries, out, storage.kv_heads, sharers, *cache, *work, head_dim=storage.head_dim
    )


def _emit_attention(
    k: Kernel,
    queries: FloatPointer,
    out: FloatPointer,
    kv_heads: Int,
    sharers: Int,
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
    lanes, parts, tile_count = k.target.lanes, _Scratch(head_dim), items[0] // kv_heads
    head, tile = k.item // tile_count, tiles + k.item % tile_count * 2
    first, size = k.index(tile[0]), k.index(tile[1])
    pages = HeadPages(
        layer, page_size, page_table + rows[first // sharers * kv.ROW_WORDS + kv.PAGES], head, head_dim
    )
    scratch += k.thread * TILE * stride

    def locate(member: Value) -> tuple[Pointer, Value, Pointer]:
        """A query's row record, its offset in `queries` and `out`, and its scratch."""
        row, sharer = (first + member) // sharers, (first + member) % sharers
        offset = ((row * kv_heads + head) * sharers + sharer) * head_dim
        return rows + row * kv.ROW_WORDS, offset, scratch + member * stride

    reach, shared = k.zeros(I32), Variable(k.constant(I32, 2**31 - 1))
    with k.loop(size) as member:
        row, offset, own = locate(member)
        reach.set(reach.at_least(row[kv.REACH]))
        shared.set(shared.at_most(row[kv.PREFIX]))
        for d in range(0, head_dim, lanes):
            own[d] = k.target.from_half(to_half(k, (queries + offset + d).load(min(lanes, head_dim - d))))
            own[parts.mixed + d] = k.constant(F32, 0, lanes)
        own[parts.total] = k.constant(F32, 0, lanes)

    for count in range(1, TILE + 1):
        with k.when(size.equals(count)):
            _score(k, pages, [scratch + stride * member for member in range(count)], k.index(reach))

    with k.loop(size) as member:
        row, _, own = locate(member)
        scores, prefix = own + parts.scores, k.index(row[kv.PREFIX])
        with k.loop(row[kv.LENGTH], start=prefix) as position:  # slots only ever move down, so in place
            scores[position] = scores[(branches + row[kv.BRANCH])[position - prefix]]
        _softmax_weights(k, scores, k.index(row[kv.LENGTH]))

    for count in range(1, TILE + 1):
        with k.when(size.equals(count)):
            _mix_shared(k, pages, [scratch + stride * member for member in range(count)], k.index(shared))

    with k.loop(size) as member:
        row, offset, own = locate(member)
        _mix_rest(k, pages, own, row, branches, k.index(shared))
        for d in range(0, head_dim, lanes):
            width = min(lanes, head_dim - d)
            out[offset + d] = (own + parts.mixed + d).load(width) / own[parts.total]


def _vectors_at_once(k: Kernel, queries: int, most: int) -> int:
    """How many vectors each query can sum side by side: half the registers hold sums."""
    return min(most, 2 ** int(math.log2(k.target.registers // 2 // queries)))


def _score(k: Kernel, pages: HeadPages, scratches: list[Pointer], reach: Value) -> None:
    """Score every slot below `reach`, and a few after it whose scores nothing reads."""
    target, lanes, head_dim = k.target, k.target.lanes, pages.head_dim
    vectors = _vectors_at_once(k, len(scratches), PAGE // lanes)
    unrolled = 1 if head_dim % 2 else 2
    with k.loop(reach, step=vectors * lanes) as first:
        keys, prefetch = pages.key(first), page_prefetch(k, pages, first, reach, values=False)
        sums = {pair: k.zeros(F32, lanes) for pair in product(range(len(scratches)), range(vectors))}
        with k.loop(head_dim, step=unrolled) as start:
            prefetch(first % PAGE * head_dim + start * (vectors * lanes), unrolled * vectors * lanes)
            for d, v in product([start + offset for offset in range(unrolled)], range(vectors)):
                key = target.from_half(
                    (keys + d * KEY_PANEL + kv.key_offset(v * lanes, head_dim)).load(lanes)
                )
                for q, query in enumerate(scratches):
                    sums[q, v].set(target.add_exact_product(sums[q, v], query[d], key))
        for (q, v), total in sums.items():
            scratches[q][first + (_Scratch(head_dim).scores + v * lanes)] = total * float(
                score_scale(head_dim)
            )


def _softmax_weights(k: Kernel, scores: Pointer, length: Value) -> None:
    lanes = 4 * k.target.lanes  # four vectors, to fill the series' long latency; a page is a multiple
    highest = Variable(k.constant(F32, -math.inf, lanes))
    with k.loop(length, step=lanes) as i:
        highest.set(
            highest.at_least(k.first_lanes(length - i, lanes).select((scores + i).load(lanes), -math.inf))
        )
    top = highest.reduce("fmax")
    with k.loop(length, step=lanes) as i:
        scores[i] = k.target.from_half(k.target.to_half(exp((scores + i).load(lanes) - top)))


def _mix_shared(k: Kernel, pages: HeadPages, scratches: list[Pointer], shared: Value) -> None:
    """Add the weighted values of the positions that every query of the tile sees."""
    target, lanes, head_dim, parts = k.target, k.target.lanes, pages.head_dim, _Scratch(pages.head_dim)
    width = _vectors_at_once(k, len(scratches), head_dim) * lanes
    passes = range(0, head_dim, width)
    with k.loop(shared, step=PAGE) as first:
        values, prefetch = pages.values(first // PAGE), page_prefetch(k, pages, first, shared, values=True)
        for start in passes:
            dims = range(start, min(start + width, head_dim), lanes)
            cells = [*(parts.mixed + d for d in dims), *([parts.total] if start == 0 else [])]
            sums = {
                (q, cell): Variable((own + cell).load(lanes))
                for q, own in enumerate(scratches)
                for cell in cells
            }
            with k.loop((shared - first).at_most(PAGE)) as slot:
                prefetch(slot * (len(dims) * lanes) + start * PAGE, len(dims) * lanes)
                vectors = {d: target.from_half((values + slot * head_dim + d).load(lanes)) for d in dims}
                for q, own in enumerate(scratches):
                    weight = (own + parts.scores + first)[slot].splat(lanes)
                    for d, vector in vectors.items():
                        total = sums[q, parts.mixed + d]
                        total.set(target.add_exact_product(total, weight, vector))
                    if start == 0:
                        sums[q, parts.total] += weight
            for (q, cell), total in sums.items():
                scratches[q][cell] = total


def _mix_rest(
    k: Kernel, pages: HeadPages, own: Pointer, row: Pointer, branches: Pointer, shared: Value
) -> None:
    """Add the positions that are one query's alone: the end of its prefix, then its branch."""
    lanes, parts, prefix = k.target.lanes, _Scratch(pages.head_dim), k.index(row[kv.PREFIX])
    with k.loop(row[kv.LENGTH], start=shared) as position:
        slot = Variable(position)
        with k.when(position >= prefix):
            slot.set(k.index((branches + row[kv.BRANCH])[position - prefix]))
        value, weight = pages.value(slot), own[position + parts.scores]
        for d in range(0, pages.head_dim, lanes):
            total, vector = (own + parts.mixed + d).load(lanes), k.target.from_half((value + d).load(lanes))
            own[parts.mixed + d] = k.target.add_exact_product(total, weight, vector)
        own[parts.total] += weight
