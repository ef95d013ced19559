"""Record the reference's decoder as a list of operations, and order them into waves.

Operations in one wave run with no barrier between them. Either they are independent, like the query, key
and value products, or they go row by row, so that one thread can take a row through all of them.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...refimpl.weights import Layout
from ..codegen.arena import Buffer
from ..codegen.call import Array, Call, count
from ..codegen.embed import embed
from ..codegen.targets import Target
from ..contract import MAX_ROWS, TOP_K
from .kernels import rowwise
from .kernels.attention import attention
from .kernels.inputs import prepare_inputs, prepared_bytes
from .kernels.linear import linear
from .kernels.top_k import top_k
from .runtime.kv import store
from .runtime.program import Phase
from .runtime.step import StepInputs

Launch = Callable[[Array], Call]  # given the result's array, once the arena exists


@dataclass(eq=False)
class Node:
    """One operation. It also stands for its result, as the `Tensor` of the reference's `Ops`."""

    launch: Launch
    result: Buffer
    rows: Buffer  # the count of the rows that it covers
    items: Buffer | int | None = None  # None where an item is a row and needs only that row of its sources
    wave: int = 0

    @property
    def height(self) -> int:
        return self.result.shape[0]

    @property
    def width(self) -> int:
        return self.result.shape[1]

    @property
    def array(self) -> Array:
        return self.result.array


class Graph:
    """The `Ops` that compute nothing, and only remember."""

    def __init__(self, target: Target, weights: Mapping[str, Any], inputs: StepInputs) -> None:
        self.target, self.weights, self.inputs = target, weights, inputs
        self.nodes: list[Node] = []
        self._quantized: dict[tuple[Node, Layout], Node] = {}

    def embed(self, table: str) -> Node:
        return self._look_up(table, self.inputs.tokens)

    def embed_positions(self, table: str) -> Node:
        return self._look_up(table, self.inputs.positions)

    def _look_up(self, table: str, tokens: Buffer) -> Node:
        matrix = self.weights[table]
        result = Buffer((tokens.shape[0], matrix.shape[1]))
        return self._record(Node(lambda out: embed(matrix, tokens.array, out), result, self.inputs.row_count))

    def rms_norm(self, x: Node, gain: str, epsilon: float) -> Node:
        return self._row_by_row(lambda out: rowwise.rms_norm(x.array, self.weights[gain], epsilon, out), x)

    def layer_norm(self, x: Node, gain: str, bias: str, epsilon: float) -> Node:
        return self._row_by_row(
            lambda out: rowwise.layer_norm(x.array, self.weights[gain], self.weights[bias], epsilon, out), x
        )

    def add(self, x: Node, y: Node) -> Node:
        return self._row_by_row(lambda out: rowwise.add(x.array, y.array, out), x, y)

    def add_bias(self, x: Node, bias: str) -> Node:
        return self._row_by_row(lambda out: rowwise.add(x.array, self.weights[bias], out), x)

    def rope(self, x: Node) -> Node:
        return self._row_by_row(lambda out: rowwise.rope(x.array, self.inputs.rope_table.array, out), x)

    def silu_gate(self, gate: Node, up: Node) -> Node:
        return self._row_by_row(lambda out: rowwise.silu_gate(gate.array, up.array, out), gate, up)

    def relu2_gate(self, gate: Node, up: Node) -> Node:
        return self._row_by_row(lambda out: rowwise.relu2_gate(gate.array, up.array, out), gate, up)

    def gelu(self, x: Node) -> Node:
        return self._row_by_row(lambda out: rowwise.gelu(x.array, out), x)

    def hadamard(self, x: Node) -> Node:
        return self._row_by_row(lambda out: rowwise.hadamard(x.array, out), x)

    def top_k(self, logits: Node) -> Node:
        ids = Buffer((MAX_ROWS, min(TOP_K, logits.width)), np.int32)
        return self._row_by_row(lambda out: top_k(logits.array, out), logits, result=ids)

    def linear(self, x: Node, matrix: str) -> Node:
        packed = self.weights[matrix]
        source = self._quantize(x, packed.format) if isinstance(packed.format, Layout) else x
        result, panels = Buffer((x.height, packed.shape[0])), len(packed.panels)
        node = Node(lambda out: linear(source.array, packed, x.rows.array, out), result, x.rows, panels)
        return self._record(node, source)

    def attention(self, layer: int, query: Node, key: Node, value: Node) -> Node:
        inputs, nothing = self.inputs, Buffer((0, 0))
        stored = self._row_by_row(
            lambda _: store(key.array, value.array, inputs.storage, layer), key, value, result=nothing
        )

        def launch(out: Array) -> Call:
            return attention(query.array, inputs.storage, layer, inputs.tiles, out)

        return self._record(
            Node(launch, Buffer(query.result.shape), query.rows, inputs.tile_items), query, stored
        )

    def select(self, x: Node) -> Node:
        wanted, rows = self.inputs.wanted, self.inputs.wanted_count
        self.selected = Node(
            lambda out: rowwise.select(x.array, wanted.array, out), Buffer((MAX_ROWS, x.width)), rows, rows
        )
        return self._record(self.selected, x)

    def _quantize(self, x: Node, layout: Layout) -> Node:
        if (x, layout) not in self._quantized:
            codes = Buffer((x.height, prepared_bytes(layout, self.target, x.width)), np.uint8)
            node = self._row_by_row(lambda out: prepare_inputs(x.array, layout, out), x, result=codes)
            self._quantized[x, layout] = node
        return self._quantized[x, layout]

    def _row_by_row(self, launch: Launch, x: Node, *others: Node, result: Buffer | None = None) -> Node:
        return self._record(Node(launch, result or Buffer(x.result.shape), x.rows), x, *others)

    def _record(self, node: Node, *sources: Node) -> Node:
        for source in sources:
            chained = source.items is None and node.items is None
            node.wave = max(node.wave, source.wave + (not chained))
        for source in sources:
            source.result.last = max(source.result.last, node.wave)
        node.result.first = node.result.last = node.wave
        self.nodes.append(node)
        return node

    def phases(self, waves: range) -> Sequence[Phase]:
        """The phases of some waves. A wave's row-by-row operations are one phase; the rest are one each."""
        groups: dict[int, dict[object, list[Node]]] = defaultdict(lambda: defaultdict(list))
        for node in self.nodes:
            groups[node.wave][node.rows if node.items is None else node].append(node)
        return [
            Phase([node.launch(node.array) for node in nodes], _item_count(nodes[0]), waits=index == 0)
            for wave in waves
            for index, nodes in enumerate(groups[wave].values())
        ]


def _item_count(node: Node) -> Array:
    return count(node.items) if isinstance(node.items, int) else (node.items or node.rows).array
