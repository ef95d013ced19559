"""The step's kernels one at a time, with the reference's signatures. The machine code is the step's own.

Each takes an optional `out`, so that a test can put guard bytes around it.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ...refimpl import domain
from ...refimpl.arithmetic import Bytes, Floats, Halves, split
from ...refimpl.attention import View
from ...refimpl.errors import Error
from ...refimpl.kv import Place
from ...refimpl.weight_domain import check_table, check_tokens
from ...refimpl.weights import Layout, Matrix, ternary_layout, whole_row
from ..codegen import embed
from ..codegen.arena import Buffer, allocate
from ..codegen.call import Array, Call, as_rows, count
from ..codegen.panels import Packed, prepared
from ..codegen.targets import Target
from .kernels import attention, inputs, linear, rowwise, trits
from .kernels import top_k as sampling
from .kernels.sample import Sampler
from .runtime import kv
from .runtime.pool import Pool
from .runtime.program import Phase, Program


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

    def _row_by_row(
        self, operation: Callable[..., Call], out: Floats | None, x: Floats, *rest: Any
    ) -> Floats:
        """Run an operation of `rowwise`, whose result has the shape of `x`."""
        out = _output(out, x.shape)
        arguments = [
            np.ascontiguousarray(each) if isinstance(each, np.ndarray) else each for each in (x, *rest)
        ]
        self._run(operation(*arguments, out), len(x))
        return out

    def _elementwise(self, operation: Callable[..., Call], out: Floats | None, *arrays: Floats) -> Floats:
        """Run an operation of `rowwise` on arrays of any one shape."""
        out = _output(out, arrays[0].shape)
        self._row_by_row(operation, as_rows(out), *map(as_rows, arrays))
        return out

    def prepare(self, matrix: Matrix | Packed) -> Packed:
        packed = prepared(matrix, self.target.panel, self.packing)
        if not isinstance(packed.panels, np.ndarray):
            raise Error("the matrix was prepared for a GPU: prepare it again with this backend")
        return packed

    def embed(self, table: Matrix | Packed, tokens: NDArray[np.int32], out: Floats | None = None) -> Floats:
        packed = self.prepare(table)
        check_table(packed.format)
        check_tokens(tokens, packed.shape[0])
        out = _output(out, (len(tokens), packed.shape[1]))
        self._run(embed.embed(packed, np.array(tokens, np.int32), out), len(tokens))
        return out

    def quantize_inputs(self, x: Floats, group: int) -> tuple[Bytes, Floats]:
        domain.check_quantize_inputs(x, group)
        # The kernel takes groups of whole chunks. Zeros that fill them change no scale.
        groups = split(x, group)
        layout = ternary_layout(whole_row(group))
        filled = split(groups, layout.group).reshape(len(x), groups.shape[1] * layout.group)
        size = inputs.InputBlock(layout, self.target).size
        blocks = self._quantize(filled, layout).reshape(len(x), groups.shape[1], size)
        scales = blocks[..., layout.group : layout.group + 4].view(np.float32)
        return blocks[..., :group].view(np.int8), scales[..., 0]

    def _quantize(self, x: Floats, layout: Layout) -> NDArray[np.uint8]:
        blocks = np.empty((len(x), inputs.prepared_bytes(layout, self.target, x.shape[1])), np.uint8)
        self._run(inputs.prepare_inputs(np.ascontiguousarray(x), layout, blocks), len(x))
        return blocks

    def linear(self, x: Floats, matrix: Matrix | Packed, out: Floats | None = None) -> Floats:
        packed = self.prepare(matrix)
        domain.check_array("x", x, np.float32, None, packed.shape[1])
        out = _output(out, (len(x), packed.shape[0]))
        source = self._quantize(x, packed.format) if isinstance(packed.format, Layout) else x
        self._run(linear.linear(np.ascontiguousarray(source), packed, count(len(x)), out), len(packed.panels))
        return out

    def add(self, x: Floats, y: Floats, out: Floats | None = None) -> Floats:
        domain.check_add(x, y)
        return self._row_by_row(rowwise.add, out, x, y)

    def rms_norm(self, x: Floats, gain: Floats, epsilon: float, out: Floats | None = None) -> Floats:
        domain.check_rms_norm(x, gain, epsilon)
        return self._row_by_row(rowwise.rms_norm, out, x, gain, epsilon)

    def layer_norm(
        self, x: Floats, gain: Floats, bias: Floats, epsilon: float, out: Floats | None = None
    ) -> Floats:
        domain.check_layer_norm(x, gain, bias, epsilon)
        return self._row_by_row(rowwise.layer_norm, out, x, gain, bias, epsilon)

    def rope(self, x: Floats, table: Floats, out: Floats | None = None) -> Floats:
        domain.check_rope(x, table)
        return self._row_by_row(rowwise.rope, out, x, table)

    def silu_gate(self, gate: Floats, up: Floats, out: Floats | None = None) -> Floats:
        domain.check_gate(gate, up)
        return self._elementwise(rowwise.silu_gate, out, gate, up)

    def relu2_gate(self, gate: Floats, up: Floats, out: Floats | None = None) -> Floats:
        domain.check_gate(gate, up)
        return self._elementwise(rowwise.relu2_gate, out, gate, up)

    def gelu(self, x: Floats, out: Floats | None = None) -> Floats:
        domain.check_gelu(x)
        return self._elementwise(rowwise.gelu, out, x)

    def hadamard(self, x: Floats, out: Floats | None = None) -> Floats:
        domain.check_rows(x)
        return self._row_by_row(rowwise.hadamard, out, x)

    def top_k(self, logits: Floats, k: int, out: NDArray[np.int32] | None = None) -> NDArray[np.int32]:
        domain.check_top_k(logits, k)
        out = _output(out, (*logits.shape[:-1], min(k, logits.shape[-1])), np.int32)
        rows = as_rows(logits)
        self._run(sampling.top_k(rows, as_rows(out)), len(rows))
        return out

    def attention(
        self, queries: Floats, keys: Halves, values: Halves, views: Sequence[View], out: Floats | None = None
    ) -> Floats:
        domain.check_attention(queries, keys, values, views)
        out = _output(out, queries.shape)
        if not views:
            return out
        queries = np.ascontiguousarray(queries)
        slots, kv_heads, head_dim = keys.shape
        sharers = queries.shape[1] // (kv_heads * head_dim)
        storage_buffers = kv.Storage.plan(1, kv_heads, head_dim, slots, 1, slots, max(slots, len(views)))
        # A step reserves a whole context for each row's branch, and here every slot is stored as a row.
        storage_buffers[-1] = Buffer((1 + sum(len(view.branch) for view in views),), np.int32)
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
    domain.check_array("out", out, dtype, *shape)
    if not (out.flags.c_contiguous and out.flags.writeable):
        raise Error("out must be writable and contiguous")
    return out
