"""The step's kernels one at a time, with the reference's signatures. The machine code is the step's own.

Each takes an optional `out`, so that a test can put guard bytes around it.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ...refimpl.arithmetic import Bytes, Floats, Halves
from ...refimpl.attention import View
from ...refimpl.kv import Place
from ...refimpl.weights import Layout, Matrix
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
from . import attention, embed, inputs, kv, linear, rowwise, sampling, trits
from .arena import allocate
from .draw import Sampler
from .kernel import Array, Call, count
from .pool import Pool
from .program import Phase, Program
from .targets import Target
from .weights import Block, Packed, pack


class SingleKernels:
    def __init__(self, target: Target, threads: int = 1) -> None:
        self.target, self._threads = target, threads
        self.sample = Sampler(target)
        self.packing = trits.packing_kernels(target)

    @cached_property
    def _pool(self) -> Pool:
        return Pool(self.target, self._threads)

    def _run(self, call: Call, items: int) -> None:
        self._pool.run(Program(self.target, [Phase([call], count(items))]))

    def prepare(self, matrix: Matrix | Packed) -> Packed:
        packed = matrix if isinstance(matrix, Packed) else pack(matrix, self.target.panel, self.packing)
        require(packed.panel == self.target.panel, "the matrix was prepared for another target")
        return packed

    def embed(self, table: Matrix | Packed, tokens: NDArray[np.int32], out: Floats | None = None) -> Floats:
        packed, tokens = self.prepare(table), for_embed(tokens, table.shape[0])
        out = _output(out, (len(tokens), packed.shape[1]))
        self._run(embed.embed(packed, tokens, out), len(tokens))
        return out

    def quantize_inputs(self, x: Floats, group: int) -> tuple[Bytes, Floats]:
        layout = Block(Layout(bits=4, zero=8, group=group), self.target.panel).layout
        size = inputs.InputBlock(layout, self.target).size
        blocks = self._quantize(floats(x, None, None), layout).reshape(len(x), -1, size)
        return blocks[..., :group].view(np.int8), blocks[..., group : group + 4].view(np.float32)[..., 0]

    def _quantize(self, x: Floats, layout: Layout) -> NDArray[np.uint8]:
        blocks = np.empty((len(x), inputs.prepared_bytes(layout, self.target, x.shape[1])), np.uint8)
        self._run(inputs.prepare_inputs(x, layout, blocks), len(x))
        return blocks

    def linear(self, x: Floats, matrix: Matrix | Packed, out: Floats | None = None) -> Floats:
        packed = self.prepare(matrix)
        x = floats(x, None, packed.shape[1])
        out = _output(out, (len(x), packed.shape[0]))
        source = self._quantize(x, packed.format) if isinstance(packed.format, Layout) else x
        self._run(linear.linear(source, packed, count(len(x)), out), len(packed.panels))
        return out

    def add(self, x: Floats, y: Floats, out: Floats | None = None) -> Floats:
        (x, y), out = for_add(x, y), _output(out, x.shape)
        self._run(rowwise.add(x, y, out), len(x))
        return out

    def rms_norm(self, x: Floats, gain: Floats, epsilon: float, out: Floats | None = None) -> Floats:
        (x, gain), out = for_rms_norm(x, gain), _output(out, x.shape)
        self._run(rowwise.rms_norm(x, gain, epsilon, out), len(x))
        return out

    def layer_norm(
        self, x: Floats, gain: Floats, bias: Floats, epsilon: float, out: Floats | None = None
    ) -> Floats:
        (x, gain, bias), out = for_layer_norm(x, gain, bias), _output(out, x.shape)
        self._run(rowwise.layer_norm(x, gain, bias, epsilon, out), len(x))
        return out

    def rope(self, x: Floats, table: Floats, out: Floats | None = None) -> Floats:
        (x, table), out = for_rope(x, table), _output(out, x.shape)
        self._run(rowwise.rope(x, table, out), len(x))
        return out

    def silu_gate(self, gate: Floats, up: Floats, out: Floats | None = None) -> Floats:
        (gate, up), out = for_gate(gate, up), _output(out, gate.shape)
        self._run(rowwise.silu_gate(gate, up, out), len(gate))
        return out

    def relu2_gate(self, gate: Floats, up: Floats, out: Floats | None = None) -> Floats:
        (gate, up), out = for_gate(gate, up), _output(out, gate.shape)
        self._run(rowwise.relu2_gate(gate, up, out), len(gate))
        return out

    def gelu(self, x: Floats, out: Floats | None = None) -> Floats:
        x, out = floats(x, None, None), _output(out, x.shape)
        self._run(rowwise.gelu(x, out), len(x))
        return out

    def hadamard(self, x: Floats, out: Floats | None = None) -> Floats:
        x, out = floats(x, None, None), _output(out, x.shape)
        self._run(rowwise.hadamard(x, out), len(x))
        return out

    def top_k(self, logits: Floats, k: int, out: NDArray[np.int32] | None = None) -> NDArray[np.int32]:
        logits = floats(logits, None, None)
        require(k > 0 and logits.shape[1] > 0, "top_k needs at least one logit, and a positive k")
        out = _output(out, (len(logits), min(k, logits.shape[1])), np.int32)
        self._run(sampling.top_k(logits, out), len(logits))
        return out

    def attention(
        self, queries: Floats, keys: Halves, values: Halves, views: Sequence[View], out: Floats | None = None
    ) -> Floats:
        queries, out = for_attention(queries, keys, values, views), _output(out, queries.shape)
        slots, kv_heads, head_dim = keys.shape
        sharers = queries.shape[1] // (kv_heads * head_dim)
        storage_buffers = kv.Storage.plan(1, kv_heads, head_dim, slots, 1, slots, max(slots, len(views)))
        tile_buffers = attention.Tiles.plan(len(views) * sharers, self._threads, head_dim, slots)
        allocate([*storage_buffers, *tile_buffers])
        storage = kv.Storage(*(buffer.array for buffer in storage_buffers))
        tiles = attention.Tiles(*(buffer.array for buffer in tile_buffers))
        storage.page_table[0] = np.arange(kv.pages_for(slots))[::-1]  # as in a step, pages lie in any order

        storage.describe([Place(0, slot, slot, View(slot + 1)) for slot in range(slots)])
        rows = [np.ascontiguousarray(part.reshape(slots, -1), np.float32) for part in (keys, values)]
        self._run(kv.store(rows[0], rows[1], storage, layer=0), slots)

        storage.describe([Place(0, 0, 0, view) for view in views])
        tiles.deal([0] * len(views), kv_heads, sharers)
        self._run(attention.attention(queries, storage, 0, tiles, out), int(tiles.items[0]))
        return out


def _output(out: Array | None, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
    if out is None:
        return np.empty(shape, dtype)
    fits = out.shape == shape and out.dtype == dtype and out.flags.c_contiguous and out.flags.writeable
    require(fits, f"out must be a writable, contiguous {np.dtype(dtype)} array of shape {list(shape)}")
    return out
