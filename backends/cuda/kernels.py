"""The model's kernels one at a time, with the reference's signatures: each copies in, runs and copies out."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from ...refimpl.arithmetic import Bytes, Floats, Halves
from ...refimpl.attention import View
from ...refimpl.eager import Kernels
from ...refimpl.weights import Matrix
from ..arguments import (
    floats,
    for_add,
    for_attention,
    for_embed,
    for_gate,
    for_layer_norm,
    for_rms_norm,
    for_rope,
    require,
)
from ..llvm.weights import Packed, pack
from . import rowwise
from .attention import attention, upload_views
from .device import Device, DeviceArray
from .inputs import quantize_inputs
from .linear import linear
from .thread import GPU
from .weights import embed, upload_matrix

# Each takes the device, and then arrays that are already there.
ON_DEVICE: dict[str, Callable[..., DeviceArray]] = {
    kernel.__name__: kernel
    for kernel in (
        embed, quantize_inputs, linear, rowwise.add, rowwise.rms_norm, rowwise.layer_norm, rowwise.rope,
        attention, rowwise.silu_gate, rowwise.relu2_gate, rowwise.gelu, rowwise.hadamard,
    )
}  # fmt: skip


class SingleKernels:
    def __init__(self, device: Device, packing: Kernels) -> None:
        self._device = device
        self._packing = packing

    def _run(self, kernel: Callable[..., DeviceArray], *arguments: object) -> Floats:
        moved = (self._device.upload(each) if isinstance(each, np.ndarray) else each for each in arguments)
        return self._device.download(kernel(self._device, *moved))

    def prepare(self, matrix: Matrix | Packed) -> Packed:
        if not isinstance(matrix, Packed):
            return upload_matrix(self._device, pack(matrix, GPU.panel, self._packing))
        require(matrix.panel == GPU.panel, "the matrix was prepared for another backend")
        return matrix

    def embed(self, table: Matrix | Packed, tokens: NDArray[np.int32]) -> Floats:
        tokens = for_embed(tokens, table.shape[0])
        return self._device.download(embed(self._device, self.prepare(table), tokens))

    def quantize_inputs(self, x: Floats, group: int) -> tuple[Bytes, Floats]:
        require(group > 0, f"a group cannot have {group} columns")
        codes, scales = quantize_inputs(self._device, self._device.upload(floats(x, None, None)), group)
        return self._device.download(codes), self._device.download(scales)

    def linear(self, x: Floats, matrix: Matrix | Packed) -> Floats:
        return self._run(linear, floats(x, None, matrix.shape[1]), self.prepare(matrix))

    def add(self, x: Floats, y: Floats) -> Floats:
        return self._run(rowwise.add, *for_add(x, y))

    def rms_norm(self, x: Floats, gain: Floats, epsilon: float) -> Floats:
        return self._run(rowwise.rms_norm, *for_rms_norm(x, gain), epsilon)

    def layer_norm(self, x: Floats, gain: Floats, bias: Floats, epsilon: float) -> Floats:
        return self._run(rowwise.layer_norm, *for_layer_norm(x, gain, bias), epsilon)

    def rope(self, x: Floats, table: Floats) -> Floats:
        return self._run(rowwise.rope, *for_rope(x, table))

    def silu_gate(self, gate: Floats, up: Floats) -> Floats:
        return self._run(rowwise.silu_gate, *for_gate(gate, up))

    def relu2_gate(self, gate: Floats, up: Floats) -> Floats:
        return self._run(rowwise.relu2_gate, *for_gate(gate, up))

    def gelu(self, x: Floats) -> Floats:
        return self._run(rowwise.gelu, floats(x, None, None))

    def hadamard(self, x: Floats) -> Floats:
        return self._run(rowwise.hadamard, floats(x, None, None))

    def attention(self, queries: Floats, keys: Halves, values: Halves, views: Sequence[View]) -> Floats:
        queries = for_attention(queries, keys, values, views)
        require(keys.dtype == values.dtype == np.float16, "keys and values must be float16")
        seen = upload_views(self._device, views, [np.arange(len(keys), dtype=np.int32)] * len(views))
        return self._run(attention, queries, keys, values, seen)
