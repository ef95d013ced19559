"""A model whose weights and cache stay on the device. A step sends its rows, and fetches its outputs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...refimpl.arithmetic import Floats
from ...refimpl.decoder import decoder, head
from ...refimpl.eager import EagerOps
from ...refimpl.kv import Row
from ...refimpl.operations import Kernels
from ...refimpl.rope import Rotation
from ..checkpoint import Progress
from ..codegen.panels import Packed
from ..codegen.repack import load_weights
from ..contract import TOP_K, Model, ModelPlan, Outputs
from .attention import Seen, attention
from .device import Device, DeviceArray
from .kv import DeviceCache
from .rowwise import select
from .standalone import ON_DEVICE
from .thread import GPU
from .weights import embed, upload_matrix


def load_cuda(
    device: Device, host: Kernels, plans: Sequence[ModelPlan], threads: int, progress: Progress
) -> list[Model]:
    """The `host` kernels pack trits, and rank the logits, which come to the host in any case."""
    return [CudaModel(device, host, plan, threads, progress) for plan in plans]


class CudaModel(Model):
    cache: DeviceCache

    def __init__(
        self, device: Device, host: Kernels, plan: ModelPlan, threads: int, progress: Progress
    ) -> None:
        super().__init__(plan, DeviceCache(device, plan))
        self.device = device
        self._top_k = host["top_k"]
        self.kernels = {name: partial(kernel, device) for name, kernel in ON_DEVICE.items()}
        self.weights: dict[str, Any] = {}
        packed = load_weights(plan.checkpoint, GPU.panel, threads, progress, kernels=host)
        for name, weight in packed.items():
            self.weights[name] = (
                upload_matrix(device, weight) if isinstance(weight, Packed) else device.upload(weight)
            )
            progress("Copying weights to the GPU", len(self.weights), len(packed))

    def _step(self, rows: Sequence[Row]) -> Outputs:
        states, logits = decoder(DeviceOps(self, rows), self.config)
        return self._outputs(logits, *(states[layer] for layer in self.plan.taps))

    def _head(self, hidden: Floats) -> Outputs:
        states = self.device.upload(np.asarray(hidden, np.float32))
        return self._outputs(head(DeviceOps(self, []), self.config, states))

    def _embed(self, tokens: NDArray[np.int32]) -> Floats:
        return self.device.download(embed(self.device, self.weights["embedding"], tokens))

    def _outputs(self, *results: DeviceArray) -> Outputs:
        logits, *hidden = map(self.device.download, results)
        return Outputs(logits, self._top_k(logits, min(TOP_K, self.config.vocabulary)), tuple(hidden))


class DeviceOps(EagerOps):
    """The reference's `Ops` on device arrays. What they need of the step's rows is copied once."""

    def __init__(self, model: CudaModel, rows: Sequence[Row]) -> None:
        cache: Any = model.cache  # `EagerOps` needs more than a ledger only for its own attention
        super().__init__(model.config, model.weights, cache, rows, model.kernels)
        self._device = model.device
        self._cache = model.cache
        self._tables: dict[Rotation, DeviceArray] = {}
        self._slots: dict[int, tuple[DeviceArray, Seen]] = {}  # by window

    def _rope_table(self, rotation: Rotation) -> DeviceArray:
        if rotation not in self._tables:
            self._tables[rotation] = self._device.upload(super()._rope_table(rotation))
        return self._tables[rotation]

    def attention(
        self,
        layer: int,
        query: DeviceArray,
        key: DeviceArray,
        value: DeviceArray,
        *,
        window: int = 0,
        scale: float | None = None,
        sinks: str | None = None,  # only gpt-oss has any, and this backend refuses it
    ) -> DeviceArray:
        if window not in self._slots:
            self._slots[window] = self._cache.describe(self.places, window)
        own, seen = self._slots[window]
        keys, values = self._cache.store(layer, own, key, value)
        return attention(self._device, query, keys, values, seen, scale)

    def select(self, x: DeviceArray) -> DeviceArray:
        wanted = np.array([i for i, row in enumerate(self.rows) if row.logits], np.int32)
        return select(self._device, x, self._device.upload(wanted))
