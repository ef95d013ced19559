"""Copy packed matrices to the device, and read the rows of one as an embedding table."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ...refimpl.errors import Error
from ...refimpl.weights import Layout
from ..codegen import embed as cpu
from ..codegen.panels import Packed
from .device import Device, DeviceArray


def upload_matrix(device: Device, matrix: Packed) -> Packed:
    if isinstance(matrix.format, Layout) and matrix.format.table:
        raise Error("backend cuda does not support table, which this matrix needs: use llvm")
    return replace(matrix, panels=device.upload(matrix.panels))


def embed(device: Device, table: Packed, tokens: NDArray[np.int32]) -> DeviceArray:
    """Run the CPU's own kernel with a thread for each token, which is enough for one call a step."""
    out = device.empty((len(tokens), table.shape[1]))
    device.run(cpu.embed(table, device.upload(tokens), out), len(tokens))
    return out
