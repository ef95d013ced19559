"""Check a kernel's arguments before native code sees them. Arrays come back contiguous."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..refimpl.arithmetic import Floats, Halves
from ..refimpl.attention import View
from ..refimpl.errors import Error


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise Error(complaint)


def floats(array: NDArray[Any], *shape: int | None) -> Floats:
    """`array`, once it is known to be float32 and of this shape. None is any size."""
    fits = array.ndim == len(shape) and all(
        want in (None, got) for want, got in zip(shape, array.shape, strict=True)
    )
    wanted = ", ".join("any" if size is None else str(size) for size in shape)
    require(
        fits and array.dtype == np.float32,
        f"expected float32 [{wanted}], not {array.dtype} {list(array.shape)}",
    )
    return np.ascontiguousarray(array)


def for_embed(tokens: NDArray[np.int32], vocabulary: int) -> NDArray[np.int32]:
    tokens = np.asarray(tokens)
    inside = tokens.ndim == 1 and ((tokens >= 0) & (tokens < vocabulary)).all()
    require(bool(inside), f"tokens must be a list of ids below {vocabulary}")
    return tokens.astype(np.int32)


def for_add(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    return floats(x, None, None), floats(y, *x.shape[-y.ndim :])


def for_gate(gate: Floats, up: Floats) -> tuple[Floats, Floats]:
    return floats(gate, None, None), floats(up, *gate.shape)


def for_rms_norm(x: Floats, gain: Floats) -> tuple[Floats, Floats]:
    x, gain = floats(x, None, None), floats(gain, None)
    require(_divides(len(gain), x.shape[1]), f"a gain of {len(gain)} does not divide a row of {x.shape[1]}")
    return x, gain


def for_layer_norm(x: Floats, gain: Floats, bias: Floats) -> tuple[Floats, Floats, Floats]:
    x = floats(x, None, None)
    return x, floats(gain, x.shape[1]), floats(bias, x.shape[1])


def for_rope(x: Floats, table: Floats) -> tuple[Floats, Floats]:
    x, table = floats(x, None, None), floats(table, len(x), 2, None)
    head_dim = 2 * table.shape[2]
    require(_divides(head_dim, x.shape[1]), f"a head of {head_dim} does not divide a row of {x.shape[1]}")
    return x, table


def for_attention(queries: Floats, keys: Halves, values: Halves, views: Sequence[View]) -> Floats:
    """Returns the queries."""
    require(keys.ndim == 3 and keys.shape == values.shape, "keys and values must be [slots, heads, head_dim]")
    slots, kv_heads, head_dim = keys.shape
    queries = floats(queries, len(views), None)
    require(_divides(kv_heads * head_dim, queries.shape[1]), "the KV heads do not divide the query heads")
    for view in views:
        seen = view.slots()
        rising = view.prefix >= 0 and seen == sorted(set(seen))
        require(bool(seen) and rising and 0 <= seen[0] <= seen[-1] < slots, f"{view} must rise below {slots}")
    return queries


def _divides(part: int, whole: int) -> bool:
    return 0 < part <= whole and whole % part == 0
