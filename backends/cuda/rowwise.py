"""The small operations between matrix products. A thread makes one element."""

from collections.abc import Callable
from typing import Any

from ...refimpl.arithmetic import STRIDES
from ...refimpl.elementwise import setting_names
from ...refimpl.hadamard import DISTANCES, POINTS
from ...refimpl.linear import add
from ..codegen.call import Call, Emitter, Float, FloatPointer, Int, IntPointer
from ..codegen.formulas import Expression, evaluate, expression_of
from ..codegen.vector import F32, Pointer, Value
from .device import Device, DeviceArray
from .thread import Thread


def _like(device: Device, emitter: Emitter, x: DeviceArray, *others: DeviceArray) -> DeviceArray:
    """A new array of the shape of `x`, from `emitter(x, *others, out)`."""
    out = device.empty(x.shape)
    device.run(Call(emitter, x, *others, out), out.size)
    return out


def elementwise(formula: Callable[..., Any], device: Device, *arguments: Any) -> DeviceArray:
    """Apply a formula to arrays and then to its settings. The second array may be a bias."""
    count = len(arguments) - len(setting_names(formula))
    expression = expression_of(formula, count, arguments[count:])
    x, y = arguments[0], arguments[count - 1]
    out = device.empty(x.shape)
    device.run(Call(_emit_elementwise, x, y, y.size, out, expression=expression), out.size)
    return out


def _emit_elementwise(
    k: Thread, x: FloatPointer, y: FloatPointer, y_size: Int, out: FloatPointer, *, expression: Expression
) -> None:
    out[k.item] = evaluate(expression, [x[k.item], y[k.item % y_size]])


def rms_norm(device: Device, x: DeviceArray, gain: DeviceArray, epsilon: float) -> DeviceArray:
    partial_sums = _partial_sums(device, x, len(gain), squared=True)
    return _like(device, _emit_rms_norm, x, partial_sums, gain, len(gain), epsilon)


def layer_norm(
    device: Device, x: DeviceArray, gain: DeviceArray, bias: DeviceArray, epsilon: float
) -> DeviceArray:
    centred = _like(device, _emit_centre, x, _partial_sums(device, x, len(gain), squared=False), len(gain))
    return elementwise(add, device, rms_norm(device, centred, gain, epsilon), bias)


def _emit_centre(
    k: Thread, x: FloatPointer, partial_sums: FloatPointer, width: Int, out: FloatPointer
) -> None:
    out[k.item] = x[k.item] - _mean(k, partial_sums, width)


def _mean(k: Thread, partial_sums: Pointer, width: Value) -> Value:
    """Of the run that this thread's element is in."""
    total = k.constant(F32, 0)
    for stride in range(STRIDES):
        total += partial_sums[k.item // width * STRIDES + stride]
    return total / width.to(F32)


def _partial_sums(device: Device, x: DeviceArray, width: int, squared: bool) -> DeviceArray:
    out = device.empty((x.size // width, STRIDES))
    device.run(Call(_emit_partial_sums, x, width, out, squared=squared), out.size)
    return out


def _emit_partial_sums(k: Thread, x: FloatPointer, width: Int, out: FloatPointer, *, squared: bool) -> None:
    run, stride = k.row_and_column(STRIDES)
    total = k.zeros(F32)
    with k.loop((run + 1) * width, step=STRIDES, start=run * width + stride) as i:
        total += x[i] * x[i] if squared else x[i]
    out[k.item] = total


def _emit_rms_norm(
    k: Thread,
    x: FloatPointer,
    partial_sums: FloatPointer,
    gain: FloatPointer,
    width: Int,
    epsilon: Float,
    out: FloatPointer,
) -> None:
    inverse_root = epsilon.like(1.0) / (_mean(k, partial_sums, width) + epsilon).apply("sqrt")
    out[k.item] = (x[k.item] * inverse_root) * gain[k.item % width]


def rope(device: Device, x: DeviceArray, table: DeviceArray) -> DeviceArray:
    return _like(device, _emit_rope, x, x.shape[1], table, table.shape[2])


def _emit_rope(
    k: Thread, x: FloatPointer, columns: Int, table: FloatPointer, pairs: Int, out: FloatPointer
) -> None:
    head, dimension = k.row_and_column(pairs * 2)
    x, table = x + head * pairs * 2, table + k.item // columns * pairs * 2
    a, b, cos, sin = (at[dimension % pairs] for at in (x, x + pairs, table, table + pairs))
    out[k.item] = (dimension < pairs).select(a * cos - b * sin, a * sin + b * cos)


def hadamard(device: Device, x: DeviceArray) -> DeviceArray:
    return _like(device, _emit_hadamard, x, x.shape[1])


def _emit_hadamard(k: Thread, x: FloatPointer, width: Int, out: FloatPointer) -> None:
    """Of each butterfly, only the half that leads to this element."""
    column = k.item % width
    with k.either(column < width - width % POINTS) as (in_a_run, left_over):
        with in_a_run:
            run = [x[k.item - column % POINTS + i] for i in range(POINTS)]
            for distance in DISTANCES:
                first = (column & distance).equals(0)
                run = [first.select(a + b, a - b) for a, b in zip(run[::2], run[1::2], strict=True)]
            out[k.item] = run[0] * (1 / 8)
        with left_over:
            out[k.item] = x[k.item]


def select(device: Device, x: DeviceArray, rows: DeviceArray) -> DeviceArray:
    out = device.empty((len(rows), x.shape[1]))
    device.run(Call(_emit_select, x, rows, x.shape[1], out), out.size)
    return out


def _emit_select(k: Thread, x: FloatPointer, rows: IntPointer, width: Int, out: FloatPointer) -> None:
    row, column = k.row_and_column(width)
    out[k.item] = x[k.index(rows[row]) * width + column]
