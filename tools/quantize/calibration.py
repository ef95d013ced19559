"""Run the decoder once over all the calibration text, rounding each matrix when its inputs arrive.

Each matrix then sees the inputs that the matrices before it give after their own rounding.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...backends.checkpoint import StoredTensor
from ...refimpl.arithmetic import Floats
from ...refimpl.attention import score_scale
from ...refimpl.decoder import DecoderConfig
from ...refimpl.eager import EagerOps
from ...refimpl.kv import KVCache, chain
from ...refimpl.weights import Layout, LowBit, dequantize
from .rounding import feedback_for, rotate

Rounder = Callable[[str, Floats], LowBit]  # given a matrix's name and the feedback for its inputs


class CalibrationOps(EagerOps):
    """The reference's operations, with NumPy's own for those that are slow on thousands of rows.

    `kept` is every weight but the projections, and the windows are equally long.
    """

    def __init__(
        self,
        config: DecoderConfig,
        kept: dict[str, StoredTensor],
        windows: Sequence[Sequence[int]],
        layout: Layout,
        rounder: Rounder,
    ) -> None:
        weights = {name: tensor.read(0, tensor.shape[0]) for name, tensor in kept.items() if name != "head"}
        rows = [row for sequence, window in enumerate(windows) for row in chain(window, sequence, logits=0)]
        self._length = len(windows[0])
        self._layout = layout
        self._rounder = rounder
        self._last: tuple[Floats, Floats] | None = None  # shared inputs, and their feedback
        super().__init__(config, weights, KVCache(self._length), rows)

    def linear(self, x: Floats, matrix: str) -> Floats:
        if not len(x):  # the head, whose logits no row wants
            return x
        if self._last is None or self._last[0] is not x:
            self._last = x, feedback_for(x, self._layout)
        return x @ dequantize(self._rounder(matrix, self._last[1])).T

    def hadamard(self, x: Floats, **options: Any) -> Floats:
        return rotate(x)

    def silu_gate(self, gate: Floats, up: Floats) -> Floats:
        return np.asarray(gate / (1 + np.exp(-gate)) * up)

    def attention(
        self,
        layer: int,
        query: Floats,
        key: Floats,
        value: Floats,
        *,
        window: int = 0,
        scale: float | None = None,
        sinks: str | None = None,
    ) -> Floats:
        assert sinks is None  # no family that has them is quantised
        config = self.config
        length = self._length
        distances = np.subtract.outer(np.arange(length), np.arange(length))  # [query, key]
        is_seen = (distances >= 0) & (distances < (window or length))
        mask = np.where(is_seen, np.float32(0), np.float32(-np.inf))
        mixed = []
        for first in range(0, len(query), length):
            q, k, v = (  # [kv_heads, group or 1, length, head_dim]
                part[first : first + length]
                .reshape(length, config.kv_heads, -1, config.head_dim)
                .transpose(1, 2, 0, 3)
                for part in (query, key, value)
            )
            scores = (q * score_scale(config.head_dim, scale)) @ k.swapaxes(2, 3) + mask
            weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
            mixed.append((weights @ v / weights.sum(axis=-1, keepdims=True)).transpose(2, 0, 1, 3))
        return np.concatenate(mixed).reshape(query.shape)
