"""The safetensors container: where the tensors of a folder's one file, or of its shards, lie."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backends.files import replacing
from ...refimpl.errors import Error
from .encodings import ENCODINGS
from .tensors import FileTensor, cut_short, damaged, foreign
from .text import read_json

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def shard_names(folder: Path) -> list[str]:
    """The files that should hold a folder's weights."""
    if (folder / SINGLE).is_file() or not (folder / INDEX).is_file():
        return [SINGLE]
    homes = read_json(folder / INDEX).get("weight_map")
    if not (isinstance(homes, dict) and homes and all(map(_is_shard_name, homes.values()))):
        raise damaged(folder / INDEX, "its weight_map does not name safetensors files in this folder")
    return sorted(set(homes.values()))


def read_safetensors(folder: Path) -> list[FileTensor]:
    return [tensor for name in shard_names(folder) for tensor in _read_shard(folder / name)]


def write_safetensors(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    kinds = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "uint8": "U8"}
    names = sorted(arrays, key=lambda name: -arrays[name].itemsize)  # widest first, so that all are aligned
    entries, start = {}, 0
    for name in names:
        array, end = arrays[name], start + arrays[name].nbytes
        entries[name] = {"dtype": kinds[array.dtype.name], "shape": array.shape, "data_offsets": [start, end]}
        start = end
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with replacing(path) as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.writelines(np.ascontiguousarray(arrays[name]).view(np.uint8).data for name in names)


def _is_shard_name(name: Any) -> bool:
    return isinstance(name, str) and name.isprintable() and name == f"{Path(name).stem}.safetensors"


def _read_shard(path: Path) -> list[FileTensor]:
    if not path.is_file():
        raise Error(f"{path} is missing: download the model's safetensors (pickled weights are not read)")
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if not 0 < length <= MAX_HEADER_BYTES or file.peek(1)[:1] not in (b"{", b""):
            raise foreign(path, "safetensors")
        header = file.read(length)
    if len(header) < length:
        raise cut_short(path, 8 + length)
    try:
        entries = json.loads(header)
    except (ValueError, RecursionError) as error:
        raise damaged(path, "its header is not JSON") from error
    entries.pop("__metadata__", None)
    return [_tensor(path, 8 + length, name, entry) for name, entry in entries.items()]


def _tensor(path: Path, data_start: int, name: str, entry: Any) -> FileTensor:
    match entry:
        case {"dtype": str(kind), "shape": [*shape], "data_offsets": [start, end]} if len(shape) <= 8 and all(
            type(number) is int and 0 <= number < 2**63 for number in (*shape, start, end)
        ):
            tensor = FileTensor(name, path, data_start + start, tuple(shape), kind)
            if kind not in ENCODINGS or tensor.end == data_start + end:
                return tensor
    raise damaged(path, f"the entry for {name!r:.100} is not valid")
