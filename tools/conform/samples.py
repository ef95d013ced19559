"""Seeded inputs of a chosen size, for golden vectors and benchmarks. `strategies` explores every size."""

from typing import Any

import numpy as np
from numpy.random import Generator

from ...backends.checkpoint import Format
from ...refimpl.arithmetic import Bytes, Floats, to_half
from ...refimpl.attention import View
from ...refimpl.rope import rope_frequencies, rope_table
from ...refimpl.weights import Layout, LowBit, Matrix, Plane
from ...refimpl.widely_linear import PARTS, from_signs
from .contracts import Contract
from .strategies import FORMATS, Arguments


def sample_arguments(contract: Contract, rows: int, columns: int, outputs: int, rng: Generator) -> Arguments:
    """`columns` is the width of a row, or the slots that attention reads. Only matrices have `outputs`."""
    match contract.kernel:
        case "embed":
            table = random_matrix(FORMATS[contract.variant], outputs, columns, rng)
            return table, rng.integers(outputs, size=rows, dtype=np.int32)
        case "linear":
            matrix = random_matrix(FORMATS[contract.variant], outputs, columns, rng)
            return normal(rng, rows, matrix.shape[1]), matrix
        case "quantize_inputs":
            return normal(rng, rows, columns), 32
        case "add" | "silu_gate" | "relu2_gate":
            return normal(rng, rows, columns), normal(rng, rows, columns)
        case "rms_norm":
            return normal(rng, rows, columns), normal(rng, columns), 1e-5
        case "layer_norm":
            return normal(rng, rows, columns), normal(rng, columns), normal(rng, columns), 1e-5
        case "gelu" | "hadamard":
            return (normal(rng, rows, columns),)
        case "rope":  # two heads
            table = rope_table(rope_frequencies(columns // 4 * 2, 1e4).tolist(), range(rows))
            return normal(rng, rows, columns // 4 * 4), table
        case "attention":  # four query heads on two KV heads; the rows are siblings in a tree
            head_dim, prefix = int(contract.variant), columns - rows
            keys, values = to_half(normal(rng, 2, columns, 2, head_dim))
            views = [View(prefix + 1), *(View(prefix, (prefix + row,)) for row in range(1, rows))]
            return normal(rng, rows, 4 * head_dim), keys, values, views
        case "top_k":
            return normal(rng, rows, columns), 8
        case "sample":
            return 3 * normal(rng, columns), int(rng.integers(2**64, dtype=np.uint64)), 0.8, 0, 0.9, 0.0
    raise NotImplementedError(f"{contract.kernel} has a contract, so it needs a sample here")


def normal(rng: Generator, *shape: int) -> Floats:
    return rng.standard_normal(shape, np.float32)


def random_matrix(format: Format, outputs: int, columns: int, rng: Generator) -> Matrix:
    """Its products are about as large as their inputs. Columns are rounded down to what the format allows."""
    if not isinstance(format, Layout):
        return (normal(rng, outputs, columns) / np.float32(columns**0.5)).astype(format)
    if format.sub_group:
        columns -= columns % format.group
    groups, shape = format.groups(columns), (outputs // format.parts, columns // format.parts)
    spread = 2 ** (format.bits - 1) * (64 if format.sub_group else 1) * (columns * format.planes) ** 0.5

    def scales(dtype: str) -> Any:
        return (normal(rng, shape[0], groups) * np.float32(2 / spread)).astype(dtype)

    def small() -> Bytes | None:
        if not format.sub_group:
            return None
        return rng.integers(-128, 128, (outputs, columns // format.sub_group), np.int8)

    def plane(codes: Bytes) -> Plane:
        offsets = (scales("float16"), small()) if format.offset else (None, None)
        return Plane(codes, scales(format.scale_type), small(), *offsets)

    return LowBit(format, tuple(map(plane, _random_codes(format, shape, rng))))


def _random_codes(layout: Layout, shape: tuple[int, int], rng: Generator) -> Bytes:
    """[planes, outputs, columns]"""
    if layout.kind == "complex":
        stages = rng.integers(2, size=(layout.planes // PARTS, PARTS, *shape), dtype=np.bool_)
        return np.concatenate([from_signs(signs) for signs in stages])
    highest = 2**layout.bits - 1 - layout.zero if layout.kind == "integer" else 1
    codes = rng.integers(-layout.zero, highest, (layout.planes, *shape), np.int8, endpoint=True)
    return codes | np.int8(1) if layout.kind == "sign" else codes
