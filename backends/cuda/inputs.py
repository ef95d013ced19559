"""Quantise inputs: a thread for each group's scale, and then one for each code."""

import numpy as np

from ...refimpl.inputs import SMALLEST_SCALE
from ..codegen.arithmetic import rint
from ..codegen.call import BytePointer, Call, FloatPointer, Int
from ..codegen.vector import F32, I8, I32
from .device import Device, DeviceArray
from .thread import Thread


def quantize_inputs(device: Device, x: DeviceArray, group: int) -> tuple[DeviceArray, DeviceArray]:
    rows, columns = x.shape
    groups = -(-columns // group)
    codes, scales = device.empty((rows, groups, group), np.int8), device.empty((rows, groups))
    device.run(Call(_emit_scales, x, columns, groups, group, scales), scales.size)
    device.run(Call(_emit_codes, x, columns, groups, group, scales, codes), codes.size)
    return codes, scales


def _emit_scales(k: Thread, x: FloatPointer, columns: Int, groups: Int, size: Int, out: FloatPointer) -> None:
    row, group = k.row_and_column(groups)
    largest = k.zeros(I32)  # compared as integers, sizes keep their order, and a NaN is the largest
    with k.loop(columns.at_most((group + 1) * size), start=group * size) as column:
        largest.set(largest.at_least(x[row * columns + column].view(I32) & 0x7FFFFFFF))
    out[k.item] = (largest.view(F32) / 127.0).at_least(SMALLEST_SCALE)


def _emit_codes(
    k: Thread, x: FloatPointer, columns: Int, groups: Int, size: Int, scales: FloatPointer, out: BytePointer
) -> None:
    row, column = k.row_and_column(groups * size)
    code = k.zeros(I32)
    with k.when(column < columns):
        scaled = x[row * columns + column] / scales[k.item // size]
        code.set(scaled.equals(scaled).select(rint(scaled)[1], 0))
    out[k.item] = code.to(I8)
