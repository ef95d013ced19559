"""Run a model one operation at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .arithmetic import Floats
from .attention import attention_options
from .decoder import DecoderConfig, Ops
from .encoder import learned_positions
from .kv import KVCache, Row
from .operations import REFERENCE, Kernels
from .rope import Rotation


class EagerOps(Ops[Floats]):
    """The `Ops` of one step, on arrays. Making one places the step's rows in the cache."""

    def __init__(
        self,
        config: DecoderConfig,
        weights: Mapping[str, Any],
        cache: KVCache,
        rows: Sequence[Row],
        kernels: Kernels = REFERENCE,
    ) -> None:
        self.config = config
        self.weights = weights
        self.cache = cache
        self.rows = rows
        self.kernels = kernels
        self.places = cache.place(rows)

    def _run(self, kernel: str, *arguments: Any, **options: Any) -> Floats:
        result: Floats = self.kernels[kernel](*arguments, **options)
        return result

    def embed(self, table: str) -> Floats:
        return self._run("embed", self.weights[table], np.array([row.token for row in self.rows], np.int32))

    def embed_positions(self, table: str) -> Floats:
        positions = learned_positions(self.config, [place.position for place in self.places])
        return self._run("embed", self.weights[table], positions)

    def layer_norm(self, x: Floats, gain: str, bias: str, epsilon: float) -> Floats:
        return self._run("layer_norm", x, self.weights[gain], self.weights[bias], epsilon)

    def rms_norm(self, x: Floats, gain: str, epsilon: float) -> Floats:
        return self._run("rms_norm", x, self.weights[gain], epsilon)

    def linear(self, x: Floats, matrix: str) -> Floats:
        return self._run("linear", x, self.weights[matrix])

    def apply(self, formula: Callable[..., Any], *arguments: Floats | float) -> Floats:
        return self._run(formula.__name__, *arguments)

    def add_bias(self, x: Floats, bias: str) -> Floats:
        return self._run("add", x, self.weights[bias])

    def rope(self, x: Floats, *, rotation: Rotation | None = None) -> Floats:
        rotation = rotation or self.config.rotation
        return self._run("rope", x, self._rope_table(rotation), **rotation.options)

    def _rope_table(self, rotation: Rotation) -> Floats:
        return rotation.table([place.position for place in self.places])

    def hadamard(self, x: Floats) -> Floats:
        return self._run("hadamard", x)

    def attention(
        self,
        layer: int,
        query: Floats,
        key: Floats,
        value: Floats,
        *,
        window: int = 0,
        scale: float | None = None,
    ) -> Floats:
        options = attention_options(window, scale)
        mixed = np.empty_like(query)
        by_head = (-1, self.config.kv_heads, self.config.head_dim)
        for sequence in {row.sequence for row in self.rows}:
            members = [i for i, row in enumerate(self.rows) if row.sequence == sequence]
            for i in members:
                self.cache.write(sequence, layer, key[i], value[i], self.rows[i].rewrites)
            keys, values = (part.reshape(by_head) for part in self.cache.read(sequence, layer))
            views = [self.places[i].view for i in members]
            mixed[members] = self._run("attention", query[members], keys, values, views, **options)
        return mixed

    def select(self, x: Floats) -> Floats:
        return x[[i for i, row in enumerate(self.rows) if row.logits]]
