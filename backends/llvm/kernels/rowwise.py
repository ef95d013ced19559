"""The small operations between matrix products. An item is one row, so a chain of them needs no barrier."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ....refimpl.arithmetic import STRIDES, Floats
from ....refimpl.hadamard import DISTANCES, POINTS
from ...codegen import arithmetic
from ...codegen.arithmetic import exp
from ...codegen.call import Call, Float, FloatPointer, Int, IntPointer, Kernel
from ...codegen.vector import F32, I32, Value


def add(x: Floats, y: Floats, out: Floats) -> Call:
    return Call(_emit_add, x, y, x.shape[1] if y.ndim == 2 else 0, out, x.shape[1])


def _emit_add(
    k: Kernel, x: FloatPointer, y: FloatPointer, y_stride: Int, out: FloatPointer, width: Int
) -> None:
    x, y, out, lanes = x + k.item * width, y + k.item * y_stride, out + k.item * width, k.target.panel
    with k.loop(width, step=lanes) as i:
        (out + i).store((x + i).load(lanes, width - i) + (y + i).load(lanes, width - i), width - i)


def rms_norm(x: Floats, gain: Floats, epsilon: float, out: Floats) -> Call:
    return Call(_emit_rms_norm, x, x.shape[1], gain, len(gain), epsilon, out)


def _emit_rms_norm(
    k: Kernel,
    x: FloatPointer,
    columns: Int,
    gain: FloatPointer,
    width: Int,
    epsilon: Float,
    out: FloatPointer,
) -> None:
    with k.loop((k.item + 1) * columns, step=width, start=k.item * columns) as run:
        inverse_root = _inverse_root(k, lambda i: (x + run + i).load(STRIDES, width - i), width, epsilon)
        with k.loop(width, step=STRIDES) as i:
            values, gains = (x + run + i).load(STRIDES, width - i), (gain + i).load(STRIDES, width - i)
            (out + run + i).store((values * inverse_root) * gains, width - i)


def layer_norm(x: Floats, gain: Floats, bias: Floats, epsilon: float, out: Floats) -> Call:
    return Call(_emit_layer_norm, x, gain, bias, len(gain), epsilon, out)


def _emit_layer_norm(
    k: Kernel,
    x: FloatPointer,
    gain: FloatPointer,
    bias: FloatPointer,
    width: Int,
    epsilon: Float,
    out: FloatPointer,
) -> None:
    x, out = x + k.item * width, out + k.item * width
    mean = _mean(k, lambda i: (x + i).load(STRIDES, width - i), width)

    def centred(i: Value) -> Value:
        return k.first_lanes(width - i, STRIDES).select((x + i).load(STRIDES, width - i) - mean, 0.0)

    inverse_root = _inverse_root(k, centred, width, epsilon)
    with k.loop(width, step=STRIDES) as i:
        gains, biases = ((at + i).load(STRIDES, width - i) for at in (gain, bias))
        (out + i).store((centred(i) * inverse_root) * gains + biases, width - i)


def _mean(k: Kernel, values_at: Callable[[Value], Value], width: Value) -> Value:
    """`values_at(i)` is the STRIDES values from column i on, with zeros past the width."""
    partial_sums = k.zeros(F32, STRIDES)
    with k.loop(width, step=STRIDES) as i:
        partial_sums += values_at(i)
    total = k.constant(F32, 0)
    for lane in range(STRIDES):
        total += partial_sums.lane(lane)
    return total / width.to(F32)


def _inverse_root(k: Kernel, values_at: Callable[[Value], Value], width: Value, epsilon: Value) -> Value:
    def squares_at(i: Value) -> Value:
        values = values_at(i)
        return values * values

    return epsilon.like(1.0) / (_mean(k, squares_at, width) + epsilon).apply("sqrt")


def rope(x: Floats, table: Floats, out: Floats) -> Call:
    return Call(_emit_rope, x, x.shape[1], table, table.shape[2], out)


def _emit_rope(
    k: Kernel, x: FloatPointer, columns: Int, table: FloatPointer, pairs: Int, out: FloatPointer
) -> None:
    lanes, table = k.target.lanes, table + k.item * pairs * 2
    with (
        k.loop((k.item + 1) * columns, step=pairs * 2, start=k.item * columns) as head,
        k.loop(pairs, lanes) as i,
    ):
        a, b, cos, sin = (
            (at + i).load(lanes, pairs - i) for at in (x + head, x + head + pairs, table, table + pairs)
        )
        (out + head + i).store(a * cos - b * sin, pairs - i)
        (out + head + pairs + i).store(a * sin + b * cos, pairs - i)


def silu_gate(gate: Floats, up: Floats, out: Floats) -> Call:
    return Call(_emit_silu_gate, gate, up, out, gate.shape[1])


def _emit_silu_gate(k: Kernel, gate: FloatPointer, up: FloatPointer, out: FloatPointer, width: Int) -> None:
    lanes, stop = 4 * k.target.lanes, (k.item + 1) * width  # four vectors, to fill the series' long latency
    with k.loop(stop, step=lanes, start=k.item * width) as i:
        x, y = (gate + i).load(lanes, stop - i), (up + i).load(lanes, stop - i)
        (out + i).store(x / (exp(x * -1.0) + 1.0) * y, stop - i)


def relu2_gate(gate: Floats, up: Floats, out: Floats) -> Call:
    return Call(_emit_relu2_gate, gate, up, out, gate.shape[1])


def _emit_relu2_gate(k: Kernel, gate: FloatPointer, up: FloatPointer, out: FloatPointer, width: Int) -> None:
    lanes, stop = k.target.panel, (k.item + 1) * width
    with k.loop(stop, step=lanes, start=k.item * width) as i:
        positive = (gate + i).load(lanes, stop - i).at_least(0.0)
        (out + i).store(positive * positive * (up + i).load(lanes, stop - i), stop - i)


def gelu(x: Floats, out: Floats) -> Call:
    return Call(_emit_gelu, x, out, x.shape[1])


def _emit_gelu(k: Kernel, x: FloatPointer, out: FloatPointer, width: Int) -> None:
    lanes, stop = 4 * k.target.lanes, (k.item + 1) * width
    with k.loop(stop, step=lanes, start=k.item * width) as i:
        (out + i).store(arithmetic.gelu((x + i).load(lanes, stop - i)), stop - i)


def hadamard(x: Floats, out: Floats) -> Call:
    return Call(_emit_hadamard, x, out, x.shape[1])


def _emit_hadamard(k: Kernel, x: FloatPointer, out: FloatPointer, width: Int) -> None:
    x, out, whole = x + k.item * width, out + k.item * width, width - width % POINTS
    with k.loop(whole, step=POINTS) as i:
        run = (x + i).load(POINTS)
        for distance in DISTANCES:  # the second of a pair is a - b, which is a + -b to the bit
            signs = k.constant(I32, [-(2**31) if lane & distance else 0 for lane in range(POINTS)], POINTS)
            run = run.shuffle([lane ^ distance for lane in range(POINTS)]) + (run.view(I32) ^ signs).view(F32)
        (out + i).store(run * (1 / 8))
    with k.loop(width, start=whole) as i:
        out[i] = x[i]


def select(x: Floats, rows: NDArray[np.int32], out: Floats) -> Call:
    """out[item] = x[rows[item]]. It reads other items' rows, so it does need a barrier."""
    return Call(_emit_select, x, rows, out, x.shape[1])


def _emit_select(k: Kernel, x: FloatPointer, rows: IntPointer, out: FloatPointer, width: Int) -> None:
    x, out, lanes = x + k.index(rows[k.item]) * width, out + k.item * width, k.target.panel
    with k.loop(width, step=lanes) as i:
        (out + i).store((x + i).load(lanes, width - i), width - i)
