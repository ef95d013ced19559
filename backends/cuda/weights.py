"""Packed matrices on the device, and the rows of one as an embedding table."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ..codegen import embed as cpu
from ..codegen.panels import Packed
from .device import Device, DeviceArray


def upload_matrix(device: Device, matrix: Packed) -> Packed:
    return replace(matrix, panels=device.upload(matrix.panels))


def embed(device: Device, table: Packed, tokens: NDArray[np.int32]) -> DeviceArray:
    """The CPU's own kernel, with a thread for each token: it runs once a step."""
    out = device.empty((len(tokens), table.shape[1]))
    device.run(cpu.embed(table, device.upload(tokens), out), len(tokens))
    return out
