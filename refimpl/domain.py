"""The arguments that each kernel is defined on (spec BACKEND-2). Anything else is an `Error`.

The reference and the built-in backends call the same checks, so they refuse the same arguments in the same
words, and native code never sees a size or an index that it cannot trust.
"""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .errors import Error


def check_array(name: str, array: Any, dtype: DTypeLike, *shape: int | None) -> None:
    """Refuse anything but an array of this type and shape. None stands for any size.

    >>> check_array("x", np.zeros((2, 3)), np.float32, None, 3)
    Traceback (most recent call last):
    tritspec.refimpl.errors.Error: x must be float32 [any, 3], not float64 [2, 3]
    """
    right_kind = isinstance(array, np.ndarray) and array.dtype == dtype and array.ndim == len(shape)
    if right_kind and all(wanted in (None, size) for wanted, size in zip(shape, array.shape, strict=True)):
        return
    sizes = ", ".join("any" if size is None else str(size) for size in shape)
    raise Error(f"{name} must be {np.dtype(dtype)} [{sizes}], not {described(array)}")


def described(value: Any) -> str:
    """An array's type and shape, or any other value's class."""
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, np.ndarray) else type(value).__name__


def check_integer(name: str, value: Any, low: int, high: int | None = None) -> None:
    if not isinstance(value, int | np.integer) or value < low or (high is not None and value > high):
        bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise Error(f"{name} must be an integer {bounds}, not {value!r:.40}")


def check_last_axis(name: str, array: Any, dtype: DTypeLike) -> None:
    """Refuse anything but an array of this type with one or more axes."""
    if not isinstance(array, np.ndarray) or array.dtype != dtype or array.ndim == 0:
        raise Error(f"{name} must be {np.dtype(dtype)} [..., any], not {described(array)}")


def check_pack(trits: Any) -> None:
    check_last_axis("trits", trits, np.int8)


def check_unpack_trits(words: Any, count: Any) -> None:
    check_last_axis("words", words, np.uint32)
    check_integer("count", count, 0, 16 * words.shape[-1])


def check_unpack_base3(packed: Any, count: Any) -> None:
    check_last_axis("packed", packed, np.uint8)
    check_integer("count", count, 0, 5 * packed.shape[-1])
