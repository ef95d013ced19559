"""The model's kernels one at a time, with the reference's signatures: each copies in, runs and copies out."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from ...refimpl import domain
from ...refimpl.arithmetic import Bytes, Floats, Halves
from ...refimpl.attention import View
from ...refimpl.eager import Kernels
from ...refimpl.weight_domain import check_table, check_tokens
from ...refimpl.weights import Matrix
from ..codegen.call import as_rows
from ..codegen.panels import Packed, prepared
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

    def _elementwise(self, kernel: Callable[..., DeviceArray], *arrays: Floats) -> Floats:
        return self._run(kernel, *map(as_rows, arrays)).reshape(arrays[0].shape)

    def prepare(self, matrix: Matrix | Packed) -> Packed:
        packed = prepared(matrix, GPU.panel, self._packing)
        on_host = isinstance(packed.panels, np.ndarray)
        return upload_matrix(self._device, packed) if on_host else packed

    def embed(self, table: Matrix | Packed, tokens: NDArray[np.int32]) -> Floats:
        packed = self.prepare(table)
        check_table(packed.format)
        check_tokens(tokens, packed.shape[0])
        return self._device.download(embed(self._device, packed, np.array(tokens, np.int32)))

    def quantize_inputs(self, x: Floats, group: int) -> tuple[Bytes, Floats]:
        domain.check_quantize_inputs(x, group)
        codes, scales = quantize_inputs(self._device, self._device.upload(x), group)
        return self._device.download(codes), self._device.download(scales)

    def linear(self, x: Floats, matrix: Matrix | Packed) -> Floats:
        packed = self.prepare(matrix)
        domain.check_array("x", x, np.float32, None, packed.shape[1])
        return self._run(linear, x, packed)

    def add(self, x: Floats, y: Floats) -> Floats:
        domain.check_add(x, y)
        return self._run(rowwise.add, x, y)

    def rms_norm(self, x: Floats, gain: Floats, epsilon: float) -> Floats:
        domain.check_rms_norm(x, gain, epsilon)
        return self._run(rowwise.rms_norm, x, gain, epsilon)

    def layer_norm(self, x: Floats, gain: Floats, bias: Floats, epsilon: float) -> Floats:
        domain.check_layer_norm(x, gain, bias, epsilon)
        return self._run(rowwise.layer_norm, x, gain, bias, epsilon)

    def rope(self, x: Floats, table: Floats) -> Floats:
        domain.check_rope(x, table)
        return self._run(rowwise.rope, x, table)

    def silu_gate(self, gate: Floats, up: Floats) -> Floats:
        domain.check_gate(gate, up)
        return self._elementwise(rowwise.silu_gate, gate, up)

    def relu2_gate(self, gate: Floats, up: Floats) -> Floats:
        domain.check_gate(gate, up)
        return self._elementwise(rowwise.relu2_gate, gate, up)

    def gelu(self, x: Floats) -> Floats:
        domain.check_gelu(x)
        return self._elementwise(rowwise.gelu, x)

    def hadamard(self, x: Floats) -> Floats:
        domain.check_rows(x)
        return self._run(rowwise.hadamard, x)

    def attention(self, queries: Floats, keys: Halves, values: Halves, views: Sequence[View]) -> Floats:
        domain.check_attention(queries, keys, values, views)
        if not views:
            return np.empty_like(queries)
        seen = upload_views(self._device, views, [np.arange(len(keys), dtype=np.int32)] * len(views))
        return self._run(attention, queries, keys, values, seen)
