"""Stores named arrays, matrices and JSON values in one safetensors file (spec/vectors/README.md)."""

import json
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save

from ...backends.files import replacing, writing
from ...refimpl.weights import Layout, LowBit, Plane

TYPES: dict[str, Any] = {
    "F32": "<f4",
    "F16": "<f2",
    "BF16": ml_dtypes.bfloat16,
    "I32": "<i4",
    "U32": "<u4",
    "I8": "i1",
    "U8": "u1",
}
_LAYOUT = ".layout"
_STATES = ".states"


def holds_arrays(value: Any) -> bool:
    """Say whether a value is an array, or a snapshot that has one for each state."""
    first = next(iter(value.values()), None) if isinstance(value, dict) else value
    return isinstance(first, np.ndarray)


def flattened(values: Mapping[str, Any]) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
    """Split values into tensors and JSON values, under the names that they have in a file."""
    tensors: dict[str, NDArray[Any]] = {}
    others: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, np.ndarray):
            tensors[name] = value
        elif holds_arrays(value):
            others[name + _STATES] = list(value)  # as a list, since JSON would make a layer's number a string
            tensors |= {f"{name}.{state}": array for state, array in value.items()}
        elif isinstance(value, LowBit):
            others[name + _LAYOUT] = {
                key: field for key, field in asdict(value.layout).items() if field is not None
            }
            for index, plane in enumerate(value.planes):
                parts = {key: part for key, part in vars(plane).items() if part is not None}
                tensors |= {f"{name}.{index}.{key}": part for key, part in parts.items()}
        else:
            others[name] = value
    return tensors, others


def write_values(path: Path, values: Mapping[str, Any]) -> None:
    tensors, others = flattened(values)
    contiguous = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    metadata = {name: json.dumps(value) for name, value in others.items()}
    with writing(path), replacing(path) as file:
        file.write(save(contiguous, metadata))


def read_values(path: Path) -> dict[str, Any]:
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    entries = json.loads(content[8:start])
    data = memoryview(content)[start:]
    values = {name: json.loads(text) for name, text in entries.pop("__metadata__").items()}
    for name, entry in entries.items():
        elements = np.frombuffer(data[slice(*entry["data_offsets"])], TYPES[entry["dtype"]])
        values[name] = elements.reshape(entry["shape"]).copy()

    for name in [name.removesuffix(_STATES) for name in values if name.endswith(_STATES)]:
        values[name] = {state: values.pop(f"{name}.{state}") for state in values.pop(name + _STATES)}
    for name in [name.removesuffix(_LAYOUT) for name in values if name.endswith(_LAYOUT)]:
        layout = Layout(**values.pop(name + _LAYOUT))
        if layout.table is not None:  # JSON has no tuples
            layout = replace(layout, table=tuple(layout.table))
        planes = (
            Plane(*(values.pop(f"{name}.{index}.{part.name}", None) for part in fields(Plane)))
            for index in range(layout.planes)
        )
        values[name] = LowBit(layout, tuple(planes))
    return values
