"""Bring a checkpoint's weights into memory in packed form, from the disk cache if they are there."""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
from numpy.typing import NDArray

from ...refimpl.arithmetic import Floats
from ...refimpl.errors import Error
from ..checkpoint import Checkpoint, Progress, StoredTensor
from .arena import aligned, reserve
from .cache import Entry, digest, source_digest
from .weights import Packed, pack, packed_shape

PIECE = 1 << 20  # weights that a thread converts at once; its temporary arrays then stay in the CPU's cache

# Everything that decides the bytes: the readers of model files, the quantisers and the packing.
_SOURCES = (
    "tools/formats/*.py",
    *(f"refimpl/{name}.py" for name in ("weights", "packing", "ternary", "widely_linear")),
    *(f"backends/llvm/{name}.py" for name in ("weights", "packing", "repack")),
)


def load_weights(
    checkpoint: Checkpoint, panel: int, threads: int, progress: Progress
) -> dict[str, Packed | Floats]:
    tensors = checkpoint.tensors
    shapes = {name: _shape_in_bytes(tensor, panel) for name, tensor in tensors.items()}
    size, memory = sum(aligned(math.prod(shape)) for shape in shapes.values()), psutil.virtual_memory().total
    if size > memory:
        raise Error(
            f"the weights need {size / 1e9:.1f} GB of this machine's {memory / 1e9:.1f}: use fewer bits"
        )
    image = reserve(size)
    places, offset = {}, 0
    for name, shape in shapes.items():
        places[name] = image[offset : offset + math.prod(shape)].reshape(shape)
        offset += aligned(math.prod(shape))

    # The file is read, not mapped: only then does it get huge pages, and outlive being cut short.
    identity = digest(checkpoint.fingerprint, panel)
    entry = Entry(f"weights/{identity}", digest(identity, shapes, source_digest(*_SOURCES)))
    if not (checkpoint.fingerprint and entry.read_into(image.data)):
        _repack(tensors, places, panel, threads, progress)
        if checkpoint.fingerprint:
            entry.write(image.data)
    return {
        name: Packed(tensor.format, tensor.shape, panel, places[name])
        if _is_matrix(tensor)
        else places[name].view(np.float32)
        for name, tensor in tensors.items()
    }


def _is_matrix(tensor: StoredTensor) -> bool:
    return len(tensor.shape) == 2


def _shape_in_bytes(tensor: StoredTensor, panel: int) -> tuple[int, ...]:
    return packed_shape(tensor.format, tensor.shape, panel) if _is_matrix(tensor) else (4 * tensor.shape[0],)


def _repack(
    tensors: Mapping[str, StoredTensor],
    places: Mapping[str, NDArray[np.uint8]],
    panel: int,
    threads: int,
    progress: Progress,
) -> None:
    def convert(piece: tuple[str, int, int]) -> int:
        name, start, stop = piece
        tensor, rows = tensors[name], tensors[name].read(start, stop)
        if rows.shape != (stop - start, *tensor.shape[1:]):
            raise Error(
                f"rows {start} to {stop} of weight {name}, which is {tensor.shape}, came as {rows.shape}"
            )
        if not _is_matrix(tensor):
            places[name].view(np.float32)[start:stop] = np.asarray(rows)
            return 4 * (stop - start)
        panels = pack(rows, panel).panels
        places[name][start // panel : start // panel + len(panels)] = panels
        return panels.size

    pieces = []
    for name, tensor in tensors.items():
        outputs, step = tensor.shape[0], aligned(max(1, PIECE // math.prod(tensor.shape[1:])), panel)
        step = outputs if tensor.whole else step
        pieces += [(name, start, min(start + step, outputs)) for start in range(0, outputs, step)]

    done, total = 0, sum(place.size for place in places.values())
    executor = ThreadPoolExecutor(threads)
    try:
        for size in executor.map(convert, pieces):
            done += size
            progress("Repacking weights", done, total)
    finally:
        executor.shutdown(cancel_futures=True)
