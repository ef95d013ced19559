"""The inner loops of attention: its passes over the keys, the scores and the values."""

import math
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from ...codegen.arithmetic import exp
from ...codegen.call import Kernel
from ...codegen.vector import F32, Pointer, Value, Variable
from ..runtime import kv
from ..runtime.kv import KEY_PANEL, PAGE, HeadPages
from .prefetch import Prefetch, page_prefetch, prefetch_from
from .tiles import Scratch


class Query(NamedTuple):
    """Inside the kernel: one query of a tile."""

    record: Pointer  # of its row
    offset: Value  # in `queries` and in `out`
    own: Pointer  # its scratch
    start: Value  # the first position of its view that is within the window
    stop: Value  # the length of its view


class Dimensions(NamedTuple):
    """Those of a value that are being mixed."""

    first: Value
    size: int


def _vectors_at_once(k: Kernel, queries: int, most: int) -> int:
    """How many vectors each query can sum side by side: half the registers hold sums."""
    return min(most, 2 ** int(math.log2(k.target.registers // 2 // queries)))


def _prefetch(k: Kernel, pages: HeadPages, slot: Value, start: Value, stop: Value, values: bool) -> Prefetch:
    """Prefetch as if the sequence began at the page that holds `start`, so none before a window is read."""
    skipped = start // PAGE
    later_pages = replace(pages, page_table=pages.page_table + skipped)
    return page_prefetch(k, later_pages, slot - skipped * PAGE, stop - skipped * PAGE, values)


def _next_page(slot: Value, stop: Value) -> Value:
    """A part prefetches no further than its own last page, because another thread reads what follows."""
    return (slot + PAGE).at_most(stop - 1) // PAGE


def score(
    k: Kernel,
    pages: HeadPages,
    queries: list[Pointer],
    scores: list[Pointer],
    start: Value,
    stop: Value,
    scale: Value,
    is_part: bool,
) -> None:
    """Score the slots from `start` to `stop`, and a few in the same pages whose scores nothing reads."""
    target = k.target
    lanes = target.lanes
    head_dim = pages.head_dim
    vectors = _vectors_at_once(k, len(queries), PAGE // lanes)
    slots = vectors * lanes  # that are scored at once
    unrolled = 1 if head_dim % 2 else 2
    with k.loop(stop, step=slots, start=start - start % slots) as first:
        keys = pages.key(first)
        if is_part:
            prefetch = prefetch_from(pages.keys(_next_page(first, stop)))
        else:
            prefetch = _prefetch(k, pages, first, start, stop, values=False)
        sums = {pair: k.zeros(F32, lanes) for pair in product(range(len(queries)), range(vectors))}
        with k.loop(head_dim, step=unrolled) as dimension:
            prefetch(first % PAGE * head_dim + dimension * slots, unrolled * slots)
            for d, v in product([dimension + offset for offset in range(unrolled)], range(vectors)):
                halves = (keys + d * KEY_PANEL + kv.key_offset(v * lanes, head_dim)).load(lanes)
                key = target.from_half(halves)
                for q, query in enumerate(queries):
                    sums[q, v].set(target.add_exact_product(sums[q, v], query[d], key))
        for (q, v), total in sums.items():
            scores[q][first + v * lanes] = total * scale


def softmax_weights(k: Kernel, scores: Pointer, length: Value, sink: Value | None) -> Value:
    """Replace the scores with their weights, and return the weight of the sink."""
    lanes = 4 * k.target.lanes  # four vectors, to fill the series' long latency; a page is a multiple
    highest = Variable(k.constant(F32, -math.inf, lanes))
    with k.loop(length, step=lanes) as i:
        seen = k.first_lanes(length - i, lanes).select((scores + i).load(lanes), -math.inf)
        highest.set(highest.at_least(seen))
    top = highest.reduce("fmax")
    if sink is not None:
        top = top.at_least(sink)

    def weights(values: Value) -> Value:
        return k.target.from_half(k.target.to_half(exp(values - top)))

    with k.loop(length, step=lanes) as i:
        scores[i] = weights((scores + i).load(lanes))
    return k.constant(F32, 0) if sink is None else weights(sink.splat(k.target.lanes)).lane(0)


def mix_shared(
    k: Kernel, pages: HeadPages, dimensions: Dimensions, scratches: list[Pointer], start: Value, stop: Value
) -> None:
    """Add the weighted values of the positions that every query of the tile sees."""
    target = k.target
    lanes = target.lanes
    head_dim = pages.head_dim
    parts = Scratch(head_dim)
    is_part = dimensions.size < head_dim
    width = _vectors_at_once(k, len(scratches), head_dim) * lanes
    with k.loop(stop, step=PAGE, start=start - start % PAGE) as first:
        values = pages.values(first // PAGE) + dimensions.first
        if is_part:
            prefetch = prefetch_from(pages.values(_next_page(first, stop)) + dimensions.first)
        else:
            prefetch = _prefetch(k, pages, first, start, stop, values=True)
        for dimension in range(0, dimensions.size, width):
            dims = range(dimension, min(dimension + width, dimensions.size), lanes)
            cells = [*(parts.mixed + d for d in dims), *([parts.total] if dimension == 0 else [])]
            sums = {
                (q, cell): Variable((own + cell).load(lanes))
                for q, own in enumerate(scratches)
                for cell in cells
            }
            with k.loop((stop - first).at_most(PAGE), start=(start - first).at_least(0)) as slot:
                if not is_part:
                    prefetch(slot * (len(dims) * lanes) + dimension * PAGE, len(dims) * lanes)
                elif dimension == 0:
                    prefetch(slot * head_dim, dimensions.size)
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


def mix_alone(
    k: Kernel,
    pages: HeadPages,
    dimensions: Dimensions,
    query: Query,
    branches: Pointer,
    start: Value,
    stop: Value,
) -> None:
    """Add positions that one query does not share: the start of its window, or the end of its view."""
    lanes = k.target.lanes
    parts = Scratch(pages.head_dim)
    prefix = k.index(query.record[kv.PREFIX])
    with k.loop(stop, start=start) as position:
        slot = Variable(position)
        with k.when(position >= prefix):
            slot.set(k.index((branches + query.record[kv.BRANCH])[position - prefix]))
        value = pages.value(slot) + dimensions.first
        weight = query.own[position + parts.scores]
        for d in range(0, dimensions.size, lanes):
            total = (query.own + parts.mixed + d).load(lanes)
            vector = k.target.from_half((value + d).load(lanes))
            query.own[parts.mixed + d] = k.target.add_exact_product(total, weight, vector)
        query.own[parts.total] += weight
