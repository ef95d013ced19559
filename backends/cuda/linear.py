"""Matrix products. A thread makes one output of one row, so it is one lane of the CPU kernel's vectors.

The packing is the CPU's (`codegen.panels`). A complex output is two lanes, a warp apart.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from ...refimpl.arithmetic import STRIDES
from ...refimpl.weights import Layout
from ..codegen.call import BytePointer, Call, FloatPointer, Int
from ..codegen.panels import CHUNK, EACH_BYTE, Block, Packed, line_reader, load_floats, unpack_quad
from ..codegen.ternary_panels import MaskBlock, sign_layout
from ..codegen.vector import F32, I32, Pointer, Value, Variable
from ..codegen.widely_linear import add_complex_product
from .device import Device, DeviceArray
from .inputs import quantize_inputs
from .thread import GPU, Thread


def linear(device: Device, x: DeviceArray, matrix: Packed) -> DeviceArray:
    format, (outputs, columns) = matrix.format, matrix.shape
    out, parts = device.empty((len(x), outputs)), format.parts if isinstance(format, Layout) else 1
    common = matrix.panels, matrix.panels.shape[1], outputs // parts, out
    if not isinstance(format, Layout):
        call = Call(_emit_dense, *common, x, columns, dtype=format)
    elif format.inputs == "float":
        call = Call(_emit_add_subtract, *common, x, columns // parts, layout=format)
    else:
        codes, scales = quantize_inputs(device, x.reshape(len(x) * parts, columns // parts), format.group)
        call = Call(_emit_low_bit, *common, codes, scales, scales.shape[1], layout=format)
    device.run(call, out.size // parts)
    return out


@dataclass(frozen=True)
class Lane:
    """One output's share of a panel, or of a block in it."""

    k: Thread
    weights: Pointer
    index: Value

    def at(self, offset: Value | int) -> "Lane":
        return replace(self, weights=self.weights + offset)

    def beside(self, warps: int) -> "Lane":
        return replace(self, index=self.index + warps * GPU.lanes)

    def number(self, offset: Value | int, dtype: Any = "float16") -> Value:
        """This lane's entry in an array of floats."""
        at = self.weights + offset + self.index * np.dtype(dtype).itemsize
        return load_floats(self.k, at, 1, np.dtype(dtype).name).lane(0)

    def quad(self, block: Block, chunk: Value, quad: int) -> Value:
        """Four codes as signed bytes. Each is first made code + 128, which carries into no other."""
        lines = self.weights + chunk // CHUNK * (block.layout.bits * block.line) + self.index * 4
        stored = unpack_quad(block, line_reader(block, lines, 1), quad).view(I32).lane(0)
        return (stored + (128 - block.layout.zero) * EACH_BYTE) ^ 128 * EACH_BYTE

    def bits(self, block: MaskBlock, column: Value) -> tuple[Value, Value]:
        """The high and the low bit of one column's code."""
        byte = self.weights[block.place(column) * block.line + self.index // 4]
        code = self.k.index(byte) >> self.index % 4 * 2
        return (code & 2) > 0, (code & 1) > 0


@contextmanager
def _output(
    k: Thread, panels: Pointer, panel_bytes: Value, outputs: Value, out: Pointer, parts: int = 1
) -> Iterator[tuple[Value, Lane, list[Variable]]]:
    """This thread's row, its weights, and a sum for each part of its output, to be stored at the end."""
    (row, output), in_panel = k.row_and_column(outputs), GPU.panel // parts
    totals = [k.zeros(F32) for _ in range(parts)]
    yield row, Lane(k, panels + output // in_panel * panel_bytes, output % in_panel), totals
    for part, total in enumerate(totals):
        out[(row * parts + part) * outputs + output] = total


def _emit_dense(
    k: Thread,
    panels: BytePointer,
    panel_bytes: Int,
    outputs: Int,
    out: FloatPointer,
    x: FloatPointer,
    columns: Int,
    *,
    dtype: np.dtype[Any],
) -> None:
    with _output(k, panels, panel_bytes, outputs, out) as (row, lane, [total]), k.loop(columns) as column:
        total += x[row * columns + column] * lane.number(column * (GPU.panel * dtype.itemsize), dtype)


def _emit_low_bit(
    k: Thread,
    panels: BytePointer,
    panel_bytes: Int,
    outputs: Int,
    out: FloatPointer,
    codes: BytePointer,
    scales: FloatPointer,
    groups: Int,
    *,
    layout: Layout,
) -> None:
    block = Block(sign_layout(layout) if layout.kind == "complex" else layout, GPU.panel)
    with (
        _output(k, panels, panel_bytes, outputs, out, layout.parts) as (row, panel, totals),
        k.loop(groups) as group,
        k.loop(block.layout.planes) as plane,
    ):
        lane = panel.at((group * block.layout.planes + plane) * block.size)
        places = [(row * layout.parts + part) * groups + group for part in range(layout.parts)]
        xs, input_scales = [codes + at * layout.group for at in places], [scales[at] for at in places]
        if layout.kind == "complex":
            input_scales[1] *= (plane % 2 > 0).select(k.constant(F32, -1), 1.0)  # a W takes conj(x)
            add_complex_product(totals, _complex_terms(lane, block, xs, input_scales))
        else:
            dot, offset_dot = _integer_dots(lane, block, xs[0])
            totals[0] += (lane.number(block.scales, layout.scale_type) * input_scales[0]) * dot.to(F32)
            if layout.offset:
                totals[0] += (lane.number(block.offset_scales) * input_scales[0]) * offset_dot.to(F32)


def _complex_terms(lane: Lane, block: Block, xs: list[Pointer], input_scales: list[Value]) -> list[Value]:
    """The two lanes hold the signs p = Re + Im and q = Re - Im, so Re . x = (p . x + q . x) / 2."""
    dots = [[_integer_dots(lane.beside(axis), block, x)[0] for axis in range(2)] for x in xs]
    terms = []
    for axis, part in product(range(2), repeat=2):
        (p, q), scale = dots[part], lane.beside(axis).number(block.scales, block.layout.scale_type)
        terms.append((scale * input_scales[part]) * ((p - q if axis else p + q) >> 1).to(F32))
    return terms


def _integer_dots(lane: Lane, block: Block, x: Pointer) -> tuple[Value, Value]:
    """Over one group, the sums of sub-scale * code * input and of sub-offset * input."""
    k, layout = lane.k, block.layout
    dot, offset_dot, run = k.zeros(I32), k.zeros(I32), layout.sub_group or CHUNK
    with k.loop(layout.group, step=CHUNK) as chunk:
        for first in range(0, CHUNK, run):
            products = inputs = k.constant(I32, 0)
            for quad in range(first // 4, (first + run) // 4):
                word = (x + chunk).cast(I32)[quad]
                products = k.dot_bytes(products, lane.quad(block, chunk, quad), word)
                inputs = k.dot_bytes(inputs, word.like(EACH_BYTE), word)  # dead code without offsets
            if layout.sub_group:
                sub_group = (chunk + first) // run
                products *= lane.weights[sub_group * block.panel + lane.index + block.sub_scales].to(I32)
                if layout.offset:
                    pair = sub_group // 2 * block.panel + lane.index
                    inputs *= lane.weights[pair * 2 + sub_group % 2 + block.sub_offsets].to(I32)
            dot += products
            offset_dot += inputs
    return dot, offset_dot


def _emit_add_subtract(
    k: Thread,
    panels: BytePointer,
    panel_bytes: Int,
    outputs: Int,
    out: FloatPointer,
    x: FloatPointer,
    columns: Int,
    *,
    layout: Layout,
) -> None:
    block = MaskBlock(layout, GPU.panel)
    blocks = layout.planes // block.planes
    with (
        _output(k, panels, panel_bytes, outputs, out, layout.parts) as (row, panel, totals),
        k.loop(columns, step=layout.group) as first,
        k.loop(blocks) as index,
    ):
        lane = panel.at((first // layout.group * blocks + index) * block.size)
        xs = [x + (row * layout.parts + part) * columns + first for part in range(layout.parts)]
        terms = _phase_terms if layout.kind == "complex" else _trit_terms
        width = (columns - first).at_most(layout.group)
        sums = _strided_sums(k, width, layout.parts * block.planes, lambda i: terms(lane, block, xs, i))
        scaled = [
            lane.beside(i // 2).number(block.scales, layout.scale_type) * total
            for i, total in enumerate(sums)
        ]
        if layout.kind == "complex":
            add_complex_product(totals, scaled[:4])
            add_complex_product(totals, scaled[4:])
        else:
            totals[0] += scaled[0]


def _trit_terms(lane: Lane, block: MaskBlock, xs: list[Pointer], column: Value) -> Iterator[Value]:
    (plus, minus), x = lane.bits(block, column), xs[0][column]
    yield plus.select(x, minus.select(x * -1.0, 0.0))


def _phase_terms(lane: Lane, block: MaskBlock, xs: list[Pointer], column: Value) -> Iterator[Value]:
    """For U and then W, what its real and its imaginary axis take from each part of x."""
    re, im = (x[column] for x in xs)
    for half, parts in enumerate([(re, im), (re, im * -1.0)]):
        negative, imaginary = lane.beside(half).bits(block, column)
        for on_axis, x in product((~imaginary, imaginary), parts):
            yield on_axis.select(negative.select(x * -1.0, x), 0.0)


def _strided_sums(
    k: Thread, width: Value, count: int, terms: Callable[[Value], Iterator[Value]]
) -> list[Variable]:
    """`count` sums over the columns, each as 16 partial sums that are added in order."""
    totals = [k.zeros(F32) for _ in range(count)]
    with k.loop(STRIDES) as stride:
        partial_sums = [k.zeros(F32) for _ in totals]
        with k.loop(width, step=STRIDES, start=stride) as column:
            for partial_sum, term in zip(partial_sums, terms(column), strict=True):
                partial_sum += term
        for total, partial_sum in zip(totals, partial_sums, strict=True):
            total += partial_sum
    return totals
