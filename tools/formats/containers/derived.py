"""Tensors whose rows are computed from a file's, so that whatever reads a tensor can read these too."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ....refimpl.arithmetic import Floats
from ....refimpl.errors import Error
from ....refimpl.packing import Raw
from .tensors import FileTensor, read_floats


@dataclass(frozen=True, kw_only=True)
class DerivedTensor(FileTensor):
    compute: Callable[[int, int], Raw]

    def read_rows(self, start: int, stop: int) -> Raw:
        return self.compute(start, stop)

    def rows(self, start: int, stop: int) -> FileTensor:
        def compute(first: int, last: int) -> Raw:
            return self.compute(start + first, start + last)

        return replace(self, shape=(stop - start, *self.shape[1:]), compute=compute)


def as_floats(source: FileTensor, read: Callable[[int, int], Floats]) -> FileTensor:
    """Make a float32 tensor of the source's name and shape, from a function that gives some of its rows."""

    def compute(start: int, stop: int) -> Raw:
        return np.ascontiguousarray(read(start, stop)).reshape(stop - start, -1).view(np.uint8)

    return DerivedTensor(source.name, source.file, source.offset, source.shape, "F32", compute=compute)


def plus_one(gain: FileTensor) -> FileTensor:
    return as_floats(gain, lambda start, stop: read_floats(gain)[start:stop] + np.float32(1))


def transposed(matrix: FileTensor) -> FileTensor:
    if not matrix.encoding.is_dense:
        raise Error(f"{matrix} is {matrix.kind}, and is stored transposed: use a model of plain floats")
    columns, outputs = matrix.shape

    def compute(start: int, stop: int) -> Raw:
        elements = matrix.read_rows(0, columns).view(f"u{matrix.encoding.block_bytes}")
        return np.ascontiguousarray(elements[:, start:stop].T).view(np.uint8)

    shape = outputs, columns
    return DerivedTensor(
        matrix.name, matrix.file, matrix.offset, shape, matrix.kind, whole=True, compute=compute
    )
