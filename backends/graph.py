"""A model's step as data: the operations that the reference calls. It knows no target and no address."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..refimpl.arithmetic import Floats
from ..refimpl.attention import attention_options
from ..refimpl.decoder import DecoderConfig, Ops, Shapes, decoder, weight_shapes
from ..refimpl.operations import OPERATIONS, Operation
from ..refimpl.rope import Rotation
from .contract import TOP_K


class Weight(NamedTuple):
    name: str


class StepInput(Enum):
    """A list of integers that changes with each step."""

    TOKENS = "each row's token"
    POSITIONS = "each row's position"
    WANTED = "the rows that want logits"


@dataclass(eq=False)
class Node:
    """One call of an operation. It also stands for its result, as the `Tensor` of the reference's `Ops`."""

    operation: Operation
    inputs: tuple["Input", ...]  # in the order of the reference function's parameters
    options: dict[str, Any]  # its keywords
    width: int
    selected: bool = False  # it has only the rows that want logits
    dtype: DTypeLike = np.float32
    kv_layer: int | None = None  # attention takes (query, key, value), and keeps the last two in this layer


Input = Node | Weight | StepInput | Rotation | float  # a rotation stands for the step's table of it


@dataclass(frozen=True)
class Graph:
    """A step's nodes, and those at which a caller enters or leaves it."""

    nodes: list[Node]
    embedding: Node  # where `Model.embed` ends
    states: list[Node]  # the hidden state after each layer
    selected: Node  # where `Model.head` starts
    logits: Node
    top: Node


def trace(config: DecoderConfig) -> Graph:
    """Run the reference's forward function on a `Tracer`."""
    tracer = Tracer(config, weight_shapes(config))
    states, logits = decoder(tracer, config)
    top = tracer.top_k(logits)
    [embedding] = (node for node in tracer.nodes if node.inputs == (Weight("embedding"), StepInput.TOKENS))
    [selected] = (node for node in tracer.nodes if node.operation is SELECT)
    return Graph(tracer.nodes, embedding, states, selected, logits, top)


def select(x: Floats, rows: NDArray[np.int32]) -> Floats:
    return x[rows]


SELECT = Operation(select, "BACKEND-5", "rows")  # it computes nothing, so backends register no kernel for it


class Tracer(Ops[Node]):
    """Records each operation as a node."""

    def __init__(self, config: DecoderConfig, shapes: Shapes) -> None:
        self.nodes: list[Node] = []
        self._rotation = config.rotation
        self._shapes = shapes

    def _record(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    def _same_shape(self, operation: str, x: Node, *others: Input, **options: Any) -> Node:
        return self._record(Node(OPERATIONS[operation], (x, *others), options, x.width, x.selected))

    def _look_up(self, table: str, ids: StepInput) -> Node:
        return self._record(Node(OPERATIONS["embed"], (Weight(table), ids), {}, self._shapes[table][1]))

    def embed(self, table: str) -> Node:
        return self._look_up(table, StepInput.TOKENS)

    def embed_positions(self, table: str) -> Node:
        return self._look_up(table, StepInput.POSITIONS)

    def rms_norm(self, x: Node, gain: str, epsilon: float) -> Node:
        return self._same_shape("rms_norm", x, Weight(gain), epsilon)

    def layer_norm(self, x: Node, gain: str, bias: str, epsilon: float) -> Node:
        return self._same_shape("layer_norm", x, Weight(gain), Weight(bias), epsilon)

    def linear(self, x: Node, matrix: str) -> Node:
        outputs = self._shapes[matrix][0]
        return self._record(Node(OPERATIONS["linear"], (x, Weight(matrix)), {}, outputs, x.selected))

    def add_bias(self, x: Node, bias: str) -> Node:
        return self._same_shape("add", x, Weight(bias))

    def hadamard(self, x: Node) -> Node:
        return self._same_shape("hadamard", x)

    def rope(self, x: Node, *, rotation: Rotation | None = None) -> Node:
        rotation = rotation or self._rotation
        return self._same_shape("rope", x, rotation, **rotation.options)

    def apply(self, formula: Callable[..., Any], *arguments: Node | float) -> Node:
        x, *others = arguments
        assert isinstance(x, Node), "a formula's first argument is an array"
        return self._same_shape(formula.__name__, x, *others)

    def attention(
        self, layer: int, query: Node, key: Node, value: Node, *, window: int = 0, scale: float | None = None
    ) -> Node:
        options = attention_options(window, scale)
        node = Node(OPERATIONS["attention"], (query, key, value), options, query.width, kv_layer=layer)
        return self._record(node)

    def select(self, x: Node) -> Node:
        return self._record(Node(SELECT, (x, StepInput.WANTED), {}, x.width, selected=True))

    def top_k(self, logits: Node) -> Node:
        k = min(TOP_K, logits.width)
        return self._record(Node(OPERATIONS["top_k"], (logits, k), {}, k, logits.selected, np.int32))
