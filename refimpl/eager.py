"""Run the decoder one operation at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .arithmetic import Floats
from .attention import attention
from .decoder import DecoderConfig
from .encoder import learned_positions
from .hadamard import hadamard
from .inputs import quantize_inputs
from .kv import KVCache, Row
from .linear import add, linear
from .mlp import gelu, relu2_gate, silu_gate
from .norm import layer_norm, rms_norm
from .packing import pack_base3, pack_trits, unpack_base3, unpack_trits
from .rope import rope, rope_table
from .sampling import sample, top_k
from .weights import embed

Kernels = Mapping[str, Callable[..., Any]]

# A backend replaces any of these, by name, with a function that gives the same bits.
REFERENCE: Kernels = {
    function.__name__: function
    for function in (
        embed, quantize_inputs, linear, add, rms_norm, layer_norm, rope, attention, silu_gate, relu2_gate,
        gelu, hadamard, top_k, sample, pack_trits, unpack_trits, pack_base3, unpack_base3,
    )
}  # fmt: skip


class EagerOps:
    """The `Ops` of one step, on arrays. Making one places the step's rows in the cache."""

    def __init__(
        self,
        config: DecoderConfig,
        weights: Mapping[str, Any],
        cache: KVCache,
        rows: Sequence[Row],
        kernels: Kernels = REFERENCE,
    ) -> None:
        self.config, self.weights, self.cache, self.rows, self.kernels = config, weights, cache, rows, kernels
        self.places = cache.place(rows)

    def _run(self, kernel: str, *arguments: Any) -> Floats:
        result: Floats = self.kernels[kernel](*arguments)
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

    def add(self, x: Floats, y: Floats) -> Floats:
        return self._run("add", x, y)

    def add_bias(self, x: Floats, bias: str) -> Floats:
        return self._run("add", x, self.weights[bias])

    def rope(self, x: Floats) -> Floats:
        positions = [place.position for place in self.places]
        return self._run("rope", x, rope_table(self.config.rope_frequencies, positions))

    def silu_gate(self, gate: Floats, up: Floats) -> Floats:
        return self._run("silu_gate", gate, up)

    def relu2_gate(self, gate: Floats, up: Floats) -> Floats:
        return self._run("relu2_gate", gate, up)

    def gelu(self, x: Floats) -> Floats:
        return self._run("gelu", x)

    def hadamard(self, x: Floats) -> Floats:
        return self._run("hadamard", x)

    def attention(self, layer: int, query: Floats, key: Floats, value: Floats) -> Floats:
        mixed = np.empty_like(query)
        by_head = (-1, self.config.kv_heads, self.config.head_dim)
        for sequence in {row.sequence for row in self.rows}:
            members = [i for i, row in enumerate(self.rows) if row.sequence == sequence]
            for i in members:
                self.cache.write(sequence, layer, key[i], value[i], self.rows[i].rewrites)
            keys, values = (part.reshape(by_head) for part in self.cache.read(sequence, layer))
            views = [self.places[i].view for i in members]
            mixed[members] = self._run("attention", query[members], keys, values, views)
        return mixed

    def select(self, x: Floats) -> Floats:
        return x[[i for i, row in enumerate(self.rows) if row.logits]]
