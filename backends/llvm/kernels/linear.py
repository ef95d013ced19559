"""Generate the matrix product for any bit width, code table, group size, scale layout and row count.

An item is one panel of outputs. The rows pass over it a tile at a time, while it is in the cache. A part
of an item is some of its tiles.
"""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ....refimpl.arithmetic import Floats
from ....refimpl.weights import Layout
from ...codegen.call import Array, BytePointer, Call, Count, FloatPointer, Int, Kernel, LongPointer
from ...codegen.panels import CHUNK, Block, Packed, line_reader, load_floats, unpack_quad
from ...codegen.ternary_panels import sign_layout
from ...codegen.vector import F32, I16, I32, Pointer, Value, Variable
from ...codegen.widely_linear import add_complex_product
from .add_subtract import add_subtract_row
from .inputs import InputBlock
from .prefetch import Panel, Prefetch, weight_prefetch

HALVES = range(2)  # a panel is two vectors wide
_GRAIN = 16  # rows: enough to pay for a second thread's reading the same panel
_PARTS_A_THREAD = 16

Tile = dict[tuple[int, int], Variable]  # a vector of sums for each (input row, half of the panel)


class Rows(NamedTuple):
    """The rows that pass over a panel, and where each has its inputs and its outputs."""

    number: Value
    input_bytes: Value
    input: Callable[[Value], Pointer]
    output: Callable[[Value], Pointer]


def linear(x: Array, matrix: Packed, rows: Count, out: Floats) -> Call:
    """Multiply, with one item a panel. `x` is float32 for a dense matrix, or else from `prepare_inputs`."""
    inputs = x.view(np.uint8)
    arguments = inputs, inputs.shape[1], rows, matrix.panels, matrix.panels.shape[1], out, matrix.shape[0]
    call = Call(_emit_linear, *arguments, format=matrix.format)
    return call.reading("panels").in_parts(rows, _GRAIN, _PARTS_A_THREAD)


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
    rows = Rows(
        row_count[0], row_bytes, lambda row: inputs + row * row_bytes, lambda row: out + row * outputs
    )
    panel = Panel(format, panels + k.item * panel_bytes, panel_bytes, k.item, k.upcoming)
    multiply_panel(k, panel, rows, outputs)


def multiply_panel(k: Kernel, panel: Panel, rows: Rows, outputs: Value) -> None:
    """Compute one panel's outputs, for the tiles of rows that are in the kernel's part."""
    lanes, format = k.target.lanes, panel.format
    if k.target.registers == 16:  # so few that a tall tile spills some
        k.align_stack(4 * lanes)
    parts = format.parts if isinstance(format, Layout) else 1
    inputs_are_float = isinstance(format, Layout) and format.inputs == "float"
    tile_rows = 1 if inputs_are_float else k.target.tile_rows // parts
    count = rows.number
    tiles = count.ceil_div(tile_rows)
    first_tile, stop_tile = (row.at_most(count) * tiles // count.at_least(1) for row in (k.start, k.stop))
    first = Variable(count * first_tile // tiles.at_least(1))

    with k.loop(stop_tile, start=first_tile) as tile:
        height = count * (tile + 1) // tiles - first  # even tiles: 5 rows are 2 + 3
        for size in range(1, tile_rows + 1):
            with k.when(height.equals(size)):
                xs = [rows.input(first + row) for row in range(size)]
                prefetch = weight_prefetch(k, panel, size, tile, tiles)
                for (row, half), total in _tile(k, format, panel.at, xs, rows.input_bytes, prefetch).items():
                    if parts == 2:  # the halves of a complex panel go to the halves of the row
                        output, end = outputs // 2 * half + panel.number * lanes, outputs // 2 * (half + 1)
                    else:
                        output, end = panel.number * k.target.panel + half * lanes, outputs
                    (rows.output(first + row) + output).store(total, end - output)
        first += height


def _tile(
    k: Kernel,
    format: Layout | np.dtype[Any],
    panel: Pointer,
    xs: list[Pointer],
    row_bytes: Value,
    prefetch: Prefetch,
) -> Tile:
    if not isinstance(format, Layout):
        return _dense_tile(k, format, panel, xs, row_bytes, prefetch)
    if format.inputs == "float":
        return {
            (0, half): total
            for half, total in enumerate(add_subtract_row(k, format, panel, xs[0], row_bytes))
        }
    return (_complex_tile if format.kind == "complex" else _low_bit_tile)(
        k, format, panel, xs, row_bytes, prefetch
    )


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

    def add_term(
        weight_scales: list[Value], group_xs: list[Pointer], factor: Callable[[int, int], Value]
    ) -> None:
        for row, half in totals:
            input_scale = (group_xs[row] + inputs.scale).cast(F32)[0]
            totals[row, half] += (weight_scales[half] * input_scale) * factor(row, half)

    with k.loop(row_bytes // inputs.size) as group, k.loop(layout.planes) as plane:
        offset = (group * layout.planes + plane) * block.size
        weights, group_xs = panel + offset, [x + group * inputs.size for x in xs]
        dots = _group_dots(k, block, weights, group_xs, lambda within, size: prefetch(offset + within, size))
        add_term(
            _scales(k, weights + block.scales, layout.scale_type),
            group_xs,
            lambda row, half: dots[row, half].to(F32),
        )
        if layout.offset:
            add_term(
                _scales(k, weights + block.offset_scales), group_xs, _offset_dots(k, block, weights, group_xs)
            )
    return totals


def _complex_tile(
    k: Kernel, layout: Layout, panel: Pointer, xs: list[Pointer], row_bytes: Value, prefetch: Prefetch
) -> Tile:
    """Re x and Im x are two rows. From the signs p = Re + Im and q = Re - Im, Re . x = (p.x + q.x) / 2."""
    block, inputs = Block(sign_layout(layout), k.target.panel), InputBlock(layout, k.target)
    totals = _new_tile(len(xs), lambda _: k.constant(F32, 0, k.target.lanes))
    parts = [x + row_bytes // 2 * part for x in xs for part in range(2)]

    with k.loop(row_bytes // (2 * inputs.size)) as group, k.loop(block.layout.planes) as plane:
        offset = (group * block.layout.planes + plane) * block.size
        weights, group_xs = panel + offset, [x + group * inputs.size for x in parts]
        dots = _group_dots(k, block, weights, group_xs, lambda within, size: prefetch(offset + within, size))
        weight_scales = _scales(k, weights + block.scales, layout.scale_type)
        for row in range(len(xs)):
            re, im = ((x + inputs.scale).cast(F32)[0] for x in group_xs[2 * row : 2 * row + 2])
            input_scales = re, (plane % 2 > 0).select(im * -1.0, im)  # every second plane is a W: conjugate x
            terms = []
            for axis, part in product(range(2), repeat=2):
                p, q = (dots[2 * row + part, half] for half in HALVES)
                terms.append(
                    (weight_scales[axis] * input_scales[part]) * ((p - q if axis else p + q) >> 1).to(F32)
                )
            add_complex_product([totals[row, half] for half in HALVES], terms)
    return totals


def _scales(k: Kernel, at: Pointer, dtype: str = "float16") -> list[Value]:
    lanes = k.target.lanes
    return [load_floats(k, at + half * lanes * np.dtype(dtype).itemsize, lanes, dtype) for half in HALVES]


def _group_dots(k: Kernel, block: Block, weights: Pointer, xs: list[Pointer], prefetch: Prefetch) -> Tile:
    """Compute the integer dot products of one group, with the sub-scales applied."""
    layout, target, run = block.layout, k.target, InputBlock(block.layout, k.target).run
    dots = _new_tile(len(xs), lambda _: k.constant(I32, 0, target.lanes))
    span, chunk_bytes = max(run, CHUNK), block.size // (layout.group // CHUNK)
    with k.loop(layout.group // span) as index:
        for first in range(0, span, run):
            column = index * span + first
            sums = _corrections(k, block, xs, column)
            with k.loop(span, step=CHUNK) as within:
                if not first:
                    prefetch((column + within) // CHUNK * chunk_bytes, chunk_bytes)
                _add_quads(
                    k,
                    block,
                    weights,
                    xs,
                    sums,
                    column + within,
                    range(first // 4, min(first + run, CHUNK) // 4),
                )
            for half in HALVES:
                widen = _widener(k, block, weights + half * target.lanes, column)
                for row in range(len(xs)):
                    dot = dots[row, half] + widen(sums[row, half])
                    dots[row, half].set(target.settle(dot) if run < span else dot)
    return dots


def _corrections(k: Kernel, block: Block, xs: list[Pointer], column: Value) -> Tile:
    """Start the sums of one run at their corrections: for each output, one int32 or two int16."""
    lanes, inputs = k.target.lanes, InputBlock(block.layout, k.target)

    def start(row: int) -> Value:
        if not inputs.zero:
            return k.constant(I32, 0, lanes)
        return (xs[row] + inputs.corrections).cast(I32)[column // inputs.run].splat(lanes)

    return _new_tile(len(xs), lambda row: start(row).view(I16 if inputs.multiply == "bytes" else I32))


def _add_quads(
    k: Kernel, block: Block, weights: Pointer, xs: list[Pointer], sums: Tile, column: Value, quads: range
) -> None:
    """Add code * input for some quads of one chunk, the first of which is at `column`."""
    target, lanes, inputs = k.target, k.target.lanes, InputBlock(block.layout, k.target)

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

    lines = weights + column // CHUNK * (block.layout.bits * block.line)
    readers = [line_reader(block, lines + half * lanes * 4, lanes) for half in HALVES]
    for step, quad in enumerate(quads):
        codes = [_factors(inputs, unpack_quad(block, reader, quad)) for reader in readers]
        if inputs.multiply == "words":
            accumulate([code.view(I16) & 0xFF for code in codes], column // 2 + 2 * step)
            accumulate([code.view(I16).shift_down(8) for code in codes], column // 2 + (2 * step + 1))
        else:
            accumulate(codes, column // 4 + step)


def _factors(inputs: InputBlock, stored: Value) -> Value:
    """Turn stored codes into the bytes that are multiplied, which are each level + `inputs.zero`."""
    layout = inputs.layout
    if layout.table:
        return inputs.target.look_up([level + inputs.zero for level in layout.table], stored)
    return stored if inputs.zero == layout.zero else stored ^ -128  # that takes 128 off an 8-bit code


def _widener(k: Kernel, block: Block, weights: Pointer, column: Value) -> Callable[[Value], Value]:
    """Return a function that widens a run's sums to int32 and applies its sub-scale, in one product."""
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
    """Return a function of (row, half) that sums sub-offset * (the sum of its inputs) over sub-groups."""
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
