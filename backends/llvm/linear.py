"""The one matrix product generator: any bit width, group size, scale layout and row count.

An item is one panel of outputs. The rows pass over it a tile at a time, while it is in the cache.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np

from ...refimpl.arithmetic import Floats
from ...refimpl.weights import Layout
from .inputs import InputBlock
from .kernel import Array, BytePointer, Call, Count, FloatPointer, Int, Kernel, LongPointer
from .vector import F32, I16, I32, Pointer, Value, Variable
from .weights import CHUNK, Block, Packed, load_floats, load_quad

CACHE_LINE = 64
PREFETCH_DISTANCE = 2048  # bytes; about what memory delivers to one core in twice its latency
HALVES = range(2)  # a panel is two vectors wide

Tile = dict[tuple[int, int], Variable]  # a vector of sums for each (input row, half of the panel)
Prefetch = Callable[[Value, int], None]  # called with the offset and size of the weights about to be used


def linear(x: Array, matrix: Packed, rows: Count, out: Floats) -> Call:
    """One item for each panel. `x` is float32 for a dense matrix, and otherwise from `quantize_inputs`."""
    inputs, panels = x.view(np.uint8), matrix.panels
    arguments = inputs, inputs.shape[1], rows, panels, panels.shape[1], out, matrix.shape[0]
    return Call(_emit_linear, *arguments, format=matrix.format)


def _emit_linear(
    k: Kernel,
    inputs: BytePointer,
    row_bytes: Int,
    row_count: LongPointer,
    panels: BytePointer,
    panel_bytes: Int,
    out: FloatPointer,
    outputs: Int,
    *,
    format: Layout | np.dtype[Any],
) -> None:
    lanes, rows, panel = k.target.lanes, row_count[0], panels + k.item * panel_bytes
    tiles = (rows + (k.target.tile_rows - 1)) // k.target.tile_rows
    first = k.zeros(rows.element)

    with k.loop(tiles) as tile:
        # One tile reads just ahead of itself. Several take turns to fetch the next panel, so that memory
        # is busy all the time and not only during the first.
        ahead = panel + tiles.equals(1).select(PREFETCH_DISTANCE, panel_bytes + panel_bytes * tile // tiles)
        pace = k.index(256) // tiles + (tiles > 2).to(rows.element, signed=False)

        def prefetch(offset: Value, size: int) -> None:
            start = ahead + (offset * pace >> 8)
            for line in range(0, size, CACHE_LINE):
                (start + line).prefetch()

        height = (rows - first + (tiles - tile - 1)) // (tiles - tile)  # even tiles: 5 rows are 3 + 2
        for size in range(1, k.target.tile_rows + 1):
            with k.when(height.equals(size)):
                xs = [inputs + (first + row) * row_bytes for row in range(size)]
                if isinstance(format, Layout):
                    totals = _low_bit_tile(k, format, panel, xs, row_bytes, prefetch)
                else:
                    totals = _dense_tile(k, format, panel, xs, row_bytes, prefetch)
                for (row, half), total in totals.items():
                    output = k.item * k.target.panel + half * lanes
                    (out + (first + row) * outputs + output).store(total, outputs - output)
        first += height


def _new_tile(rows: int, initial: Callable[[int], Value]) -> Tile:
    return {(row, half): Variable(initial(row)) for row, half in product(range(rows), HALVES)}


def _dense_tile(
    k: Kernel, dtype: np.dtype[Any], panel: Pointer, xs: list[Pointer], row_bytes: Value, prefetch: Prefetch
) -> Tile:
    lanes, column_bytes = k.target.lanes, k.target.panel * dtype.itemsize
    totals = _new_tile(len(xs), lambda _: k.constant(F32, 0, lanes))
    with k.loop(row_bytes // 4) as column:
        prefetch(column * column_bytes, column_bytes)
        at = panel + column * column_bytes
        weights = [load_floats(k, at + half * lanes * dtype.itemsize, lanes, dtype.name) for half in HALVES]
        for row, half in totals:
            totals[row, half] += xs[row].cast(F32)[column] * weights[half]
    return totals


def _low_bit_tile(
    k: Kernel, layout: Layout, panel: Pointer, xs: list[Pointer], row_bytes: Value, prefetch: Prefetch
) -> Tile:
    lanes, block, inputs = k.target.lanes, Block(layout, k.target.panel), InputBlock(layout, k.target)
    totals = _new_tile(len(xs), lambda _: k.constant(F32, 0, lanes))

    def add_term(scales: Pointer, group_xs: list[Pointer], factor: Callable[[int, int], Value]) -> None:
        weight_scales = [load_floats(k, scales + half * lanes * 2, lanes) for half in HALVES]
        for row, half in totals:
            input_scale = (group_xs[row] + inputs.scale).cast(F32)[0]
            totals[row, half] += (weight_scales[half] * input_scale) * factor(row, half)

    with k.loop(row_bytes // inputs.size) as group, k.loop(layout.planes) as plane:
        offset = (group * layout.planes + plane) * block.size
        weights, group_xs = panel + offset, [x + group * inputs.size for x in xs]
        dots = _group_dots(k, block, weights, group_xs, lambda within, size: prefetch(offset + within, size))
        add_term(weights + block.scales, group_xs, lambda row, half: dots[row, half].to(F32))
        if layout.offset:
            add_term(weights + block.offset_scales, group_xs, _offset_dots(k, block, weights, group_xs))
    return totals


def _group_dots(k: Kernel, block: Block, weights: Pointer, xs: list[Pointer], prefetch: Prefetch) -> Tile:
    """The integer dot products of one group, with the sub-scales applied."""
    layout, target, run = block.layout, k.target, InputBlock(block.layout, k.target).run
    dots = _new_tile(len(xs), lambda _: k.constant(I32, 0, target.lanes))
    span = max(run, CHUNK)  # the columns of one unrolled pass
    spans = layout.group // span
    with k.loop(spans) as index:
        prefetch(index * (block.size // spans), block.size // spans)
        for first in range(0, span, run):
            column = index * span + first
            sums = _run_sums(k, block, weights, xs, column, first % CHUNK // 4)
            for half in HALVES:
                widen = _widener(k, block, weights + half * target.lanes, column)
                for row in range(len(xs)):
                    dot = dots[row, half] + widen(sums[row, half])
                    dots[row, half].set(target.settle(dot) if run < span else dot)
    return dots


def _run_sums(
    k: Kernel, block: Block, weights: Pointer, xs: list[Pointer], column: Value, first_quad: int
) -> Tile:
    """The sums of code * input over one run: for each output, one int32 or two int16."""
    target, lanes, inputs = k.target, k.target.lanes, InputBlock(block.layout, k.target)

    def start(row: int) -> Value:
        if not block.layout.zero:
            return k.constant(I32, 0, lanes)
        return (xs[row] + inputs.corrections).cast(I32)[column // inputs.run].splat(lanes)

    sums = _new_tile(len(xs), lambda row: start(row).view(I16 if inputs.multiply == "bytes" else I32))

    def accumulate(codes: list[Value], word: Value) -> None:
        """Multiply the codes by one 32-bit word of each row's inputs."""
        for row, x in enumerate(xs):
            broadcast = x.cast(I32)[word].splat(lanes)
            for half in HALVES:
                total = sums[row, half]
                if inputs.multiply == "dot":
                    total.set(target.dot_bytes(total, codes[half], broadcast))
                else:
                    multiply = target.multiply_bytes if inputs.multiply == "bytes" else target.multiply_words
                    total.set(target.settle(total + multiply(codes[half], broadcast)))

    for step in range(inputs.run // 4):
        chunk, quad = divmod(first_quad + step, CHUNK // 4)
        lines = weights + (column // CHUNK + chunk) * (block.layout.bits * block.line)
        codes = [load_quad(block, lines + half * lanes * 4, quad, lanes) for half in HALVES]
        if inputs.multiply == "words":
            accumulate([code.view(I16) & 0xFF for code in codes], column // 2 + 2 * step)
            accumulate([code.view(I16).shift_down(8) for code in codes], column // 2 + (2 * step + 1))
        else:
            accumulate(codes, column // 4 + step)
    return sums


def _widener(k: Kernel, block: Block, weights: Pointer, column: Value) -> Callable[[Value], Value]:
    """What turns a run's sums into int32 and applies its sub-scale: one multiplication does both."""
    target, sub_group = k.target, block.layout.sub_group
    narrow = InputBlock(block.layout, target).multiply == "bytes"
    if not sub_group:
        ones = k.constant(I16, 1, 2 * target.lanes)
        return lambda sums: target.multiply_words(sums, ones) if narrow else sums
    scales = (weights + block.sub_scales + column // sub_group * block.panel).load(target.lanes)
    if not narrow:
        return lambda sums: sums * scales.to(I32)
    doubled = scales.shuffle([lane // 2 for lane in range(2 * target.lanes)]).to(I16)
    return lambda sums: target.multiply_words(sums, doubled)


def _offset_dots(k: Kernel, block: Block, weights: Pointer, xs: list[Pointer]) -> Callable[[int, int], Value]:
    """For a row and a half of the panel, the sum over sub-groups of sub-offset * (the sum of its inputs)."""
    lanes, sums = k.target.lanes, [x + InputBlock(block.layout, k.target).sums for x in xs]

    def offset_dot(row: int, half: int) -> Value:
        if not block.sub_groups:
            return sums[row].cast(F32)[0]
        dot = k.constant(I32, 0, lanes)
        for pair in range(block.sub_groups // 2):
            offsets = (weights + block.sub_offsets + (pair * block.panel + half * lanes) * 2).load(2 * lanes)
            dot += k.target.multiply_words(offsets.to(I16), sums[row].cast(I32)[pair].splat(lanes))
        return dot.to(F32)

    return offset_dot
