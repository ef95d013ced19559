"""The sizes at which each contract is timed, and the work that a call of that size does."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...backends.codegen.panels import packed_shape
from ...refimpl.weights import LowBit, Matrix
from ..conform.contracts import CONTRACTS
from ..conform.samples import sample_arguments
from ..conform.vectors import BY_NAME, Vector, reference_vector


class Case(NamedTuple):
    size: str
    contract: str
    rows: int
    columns: int
    outputs: int = 0

    @property
    def name(self) -> str:
        return f"{self.size}-{self.contract}-{'x'.join(str(length) for length in self[2:] if length)}"


# (rows, columns) or (rows, columns, outputs), by kernel; None stands for the other kernels
_SHAPES: dict[str, dict[str | None, list[tuple[int, ...]]]] = {
    "small": {"linear": [(2, 256, 32)], "embed": [(2, 256, 32)], None: [(2, 256)]},
    "full": {
        "linear": [(rows, 4096, 8192) for rows in (1, 2, 4, 8, 16)],
        "embed": [(128, 4096, 128)],
        "attention": [(1, 1024), (128, 1024)],
        "top_k": [(1, 131072), (8, 131072)],
        "sample": [(1, 131072)],
        None: [(128, 4096)],
    },
}
CASES = [
    Case(size, contract.name, *shape)
    for size, shapes in _SHAPES.items()
    for contract in CONTRACTS
    for shape in shapes.get(contract.kernel, shapes[None])
]


@lru_cache(maxsize=1)  # for the next backend
def case_vector(case: Case) -> Vector:
    contract, rng = BY_NAME[case.contract], np.random.default_rng(0)
    return reference_vector(contract, sample_arguments(contract, case.rows, case.columns, case.outputs, rng))


def work(vector: Vector) -> dict[str, Any]:
    """The bytes that a call reads and writes, and for a matrix product its multiplications and additions."""
    counts = {"bytes": sum(map(_stored_bytes, (*vector.arguments, *vector.results)))}
    if vector.contract.kernel == "linear":
        x, matrix = vector.arguments
        counts["operations"] = 2 * len(x) * math.prod(matrix.shape)
    return counts


def _stored_bytes(value: Matrix | object) -> int:
    """A low-bit matrix counts at its packed size, whatever form a backend keeps it in."""
    if isinstance(value, LowBit):
        return math.prod(packed_shape(value.layout, value.shape, 1))
    return value.nbytes if isinstance(value, np.ndarray) else 0
