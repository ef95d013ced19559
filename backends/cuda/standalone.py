"""The model's kernels one at a time, with the reference's signatures: each copies in, runs and copies out."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ...refimpl import domain
from ...refimpl.arithmetic import Bytes, Floats, Halves
from ...refimpl.attention import View
from ...refimpl.operations import OPERATIONS, Kernels
from ...refimpl.weight_domain import check_table, check_tokens
from ...refimpl.weights import Matrix
from ..codegen.call import convert_arrays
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
    "embed": embed,
    "quantize_inputs": quantize_inputs,
    "linear": linear,
    "rms_norm": rowwise.rms_norm,
    "layer_norm": rowwise.layer_norm,
    "rope": rowwise.rope,
    "attention": attention,
    "hadamard": rowwise.hadamard,
    **{
        name: partial(rowwise.elementwise, operation.reference)
        for name, operation in OPERATIONS.items()
        if operation.split == "elements"
    },
}


class SingleKernels:
    def __init__(self, device: Device, packing: Kernels) -> None:
        self._device = device
        self._packing = packing

    def kernels(self) -> Kernels:
        """Return a kernel for every operation that runs on the device."""
        return {name: getattr(self, name, None) or partial(self._checked, name) for name in ON_DEVICE}

    def _run(self, kernel: Callable[..., DeviceArray], *arguments: object) -> Floats:
        return self._device.download(kernel(self._device, *convert_arrays(self._device.upload, arguments)))

    def _checked(self, name: str, *arguments: object) -> Floats:
        OPERATIONS[name].check(*arguments)
        return self._run(ON_DEVICE[name], *arguments)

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

    def attention(
        self,
        queries: Floats,
        keys: Halves,
        values: Halves,
        views: Sequence[View],
        *,
        window: int = 0,
        scale: float | None = None,
    ) -> Floats:
        domain.check_attention(queries, keys, values, views, window=window, scale=scale)
        if not views:
            return np.empty_like(queries)
        tables = [np.arange(len(keys), dtype=np.int32)] * len(views)
        return self._run(
            attention, queries, keys, values, upload_views(self._device, views, tables, window), scale
        )
