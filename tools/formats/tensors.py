"""Tensors as they lie in a file, whichever the container, and how their rows are read."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...backends.checkpoint import StoredTensor
from ...refimpl.arithmetic import Element, Floats
from ...refimpl.errors import Error
from ...refimpl.packing import Raw
from ...refimpl.weights import LAYOUTS, QUANTIZERS, Dense, LowBit, Matrix, dequantize
from .encodings import ENCODINGS, Encoding


@dataclass(frozen=True)
class FileTensor:
    name: str  # the file's name for it
    path: Path
    offset: int
    shape: tuple[int, ...]  # outermost first
    kind: str  # a key of ENCODINGS, if we can read it

    def __str__(self) -> str:
        return f"tensor {self.name!r:.100} of {self.path}"

    @property
    def encoding(self) -> Encoding:
        if self.kind not in ENCODINGS:
            raise Error(
                f"{self} has the unsupported type {self.kind!r:.30}: use a file with {', '.join(ENCODINGS)}"
            )
        return ENCODINGS[self.kind]

    @property
    def row_bytes(self) -> int:
        """A vector counts as one column."""
        blocks, spare = divmod(math.prod(self.shape[1:]), self.encoding.block_weights)
        if spare:
            raise damaged(self.path, f"the rows of {self.name!r:.100} are not whole {self.kind} blocks")
        return blocks * self.encoding.block_bytes

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape[:1]) * self.row_bytes + self.encoding.trailer


class Inventory:
    """A model's tensors by name, and which of them have found their place."""

    def __init__(self, path: Path, found: Mapping[str, FileTensor]) -> None:
        self._path, self._found, self._taken = path, found, set[str]()

    def take(self, name: str, shape: tuple[int, ...] | None = None, kind: str | None = None) -> FileTensor:
        if (tensor := self._found.get(name)) is None:
            raise Error(f"{self._path} lacks the tensor {name!r}: use a whole model of a supported family")
        if shape not in (None, tensor.shape):
            raise Error(
                f"{tensor} has shape {tensor.shape}, not the configuration's {shape}: download it again"
            )
        if kind not in (None, tensor.kind):
            raise Error(f"{tensor} is {tensor.kind}, not the configuration's {kind}: download it again")
        self._taken.add(name)
        return tensor

    def refuse_leftovers(self) -> None:
        """One would mean arithmetic that we do not do."""
        for name, tensor in self._found.items():
            if name not in self._taken:
                raise Error(
                    f"{tensor} has no place in this architecture: use a plain model of a supported family"
                )


def damaged(path: Path, reason: str) -> Error:
    return Error(f"{path} is damaged ({reason}): download it again")


@contextmanager
def naming(tensor: FileTensor) -> Iterator[None]:
    """Add the tensor and the remedy to what a decoder finds wrong."""
    try:
        yield
    except Error as error:
        raise damaged(tensor.path, f"{tensor.name!r:.100}: {error}") from error


def cut_short(path: Path, expected: int) -> Error:
    size = path.stat().st_size
    return Error(f"{path} is cut short: expected at least {expected} bytes, found {size}; download it again")


def foreign(path: Path, container: str) -> Error:
    """Say what a file is that should have been a `container` file."""
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        return Error(f"{path} is empty: download it again")
    if start.startswith(b"version https://git-lfs"):
        return Error(f"{path} is a Git LFS pointer: run `git lfs pull` to fetch the weights")
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return Error(f"{path} is a web page, not a {container} file: download the file that it links to")
    return Error(f"{path} is not a {container} file: give a .gguf file or a folder of safetensors")


def check_extents(tensors: Collection[FileTensor]) -> None:
    """Refuse a type that we cannot decode, tensors that overlap, and a file that ends before they do."""
    for tensor in sorted(tensors, key=lambda tensor: tensor.end, reverse=True):
        if tensor.end > tensor.path.stat().st_size:
            raise cut_short(tensor.path, tensor.end)
    in_order = sorted(tensors, key=lambda tensor: (tensor.path, tensor.offset, tensor.end))
    for tensor, after in pairwise(in_order):
        if tensor.path == after.path and tensor.end > after.offset:
            raise damaged(tensor.path, f"{tensor.name!r:.100} overlaps {after.name!r:.100}")


def stored_tensor(tensor: FileTensor, quant: str | None = None, interleaved_head: int = 0) -> StoredTensor:
    """Vectors read as float32, and `quant` converts a dense matrix.

    `interleaved_head` is the size of a head whose RoPE pairs are stored side by side, or 0.
    """
    encoding, is_vector = tensor.encoding, len(tensor.shape) == 1
    if encoding.numbers == "uint8" or (is_vector and not encoding.is_dense):
        raise Error(f"{tensor} is {tensor.kind}, which has no meaning there: check the model's configuration")
    if is_vector or not encoding.is_dense:
        quant = None

    def read(start: int, stop: int) -> Matrix:
        stop = min(stop, tensor.shape[0])
        if interleaved_head:
            raw = _read_half_split(tensor, start, stop, interleaved_head)
        else:
            raw = read_rows(tensor, start, stop)
        with naming(tensor):
            rows = encoding.decode(raw)
        if not _is_finite(rows):
            raise Error(f"{tensor} holds a NaN or an infinity: download or convert the model again")
        if isinstance(rows, LowBit):
            return rows
        if quant:
            with np.errstate(over="ignore"):
                quantized = QUANTIZERS[quant](rows.astype(np.float32, copy=False))
            if not _is_finite(quantized):
                raise Error(f"{tensor} holds a weight too large for {quant}: use --quant none")
            return quantized
        return rows[:, 0].astype(np.float32) if is_vector else rows

    if is_vector:
        return StoredTensor(tensor.shape, np.dtype(np.float32), read)
    return StoredTensor(tensor.shape, LAYOUTS[quant] if quant else encoding.format, read)


def read_floats(tensor: FileTensor) -> Floats:
    return dequantize(stored_tensor(tensor).read(0, tensor.shape[0])).reshape(tensor.shape)


def read_bytes(tensor: FileTensor, start: int = 0, size: int | None = None) -> Raw:
    """A plain read, so that threads share no state and none of the file stays resident."""
    raw = np.empty(tensor.end - tensor.offset if size is None else size, np.uint8)
    try:
        with tensor.path.open("rb") as file:
            file.seek(tensor.offset + start)
            if file.readinto(raw.data) < raw.size:
                raise cut_short(tensor.path, tensor.end)
    except OSError as error:
        raise Error(f"cannot read {tensor}: {error.strerror}") from error
    return raw


def half_split(rows: NDArray[Element], head_dim: int) -> NDArray[Element]:
    """Reorder each head's rows from a0 b0 a1 b1 ... to a0 a1 ... b0 b1 ..."""
    return rows.reshape(-1, head_dim // 2, 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


def read_rows(tensor: FileTensor, start: int, stop: int) -> Raw:
    size = tensor.row_bytes
    return read_bytes(tensor, start * size, (stop - start) * size).reshape(stop - start, size)


def _read_half_split(tensor: FileTensor, start: int, stop: int, head_dim: int) -> Raw:
    first, last = start - start % head_dim, stop + -stop % head_dim
    return half_split(read_rows(tensor, first, last), head_dim)[start - first : stop - first]


def _is_finite(matrix: Matrix) -> bool:
    if isinstance(matrix, LowBit):
        scales = [part for plane in matrix.planes for part in (plane.scales, plane.offset_scales)]
        return all(_is_finite(part) for part in scales if part is not None)
    return not _has_full_exponent(matrix)


def _has_full_exponent(floats: Dense) -> bool:
    """Many times quicker than `np.isfinite` on 16-bit floats."""
    unsigned = f"u{floats.itemsize}"
    exponent = np.array(np.inf, floats.dtype).view(unsigned)
    return bool((floats.view(unsigned) & exponent).max(initial=0) == exponent)
