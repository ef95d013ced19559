"""Any real matrix is a widely-linear map y = U x + W conj(x), whose entries Fairy2i rounds to 1, i, -1 or -i.

The first half of a real vector is its real part, and the second half is its imaginary part.
A map is held as its four real parts, [4, ...], in the order Re U, Im U, Re W, Im W.
"""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .arithmetic import Bytes, Floats

PARTS = 4
SMALLEST_AXIS_SCALE = 1e-6


def to_widely_linear(matrix: Floats) -> Floats:
    """The parts [4, n, m] of the map that a real matrix [2n, 2m] is (spec COMPLEX-1).

    >>> to_widely_linear(np.float32([[1, -2], [2, 1]])).ravel().tolist()  # a rotation: U = 1 + 2i, W = 0
    [1.0, 2.0, 0.0, 0.0]
    """
    (a, b), (c, d) = (np.hsplit(half, 2) for half in np.vsplit(matrix, 2))
    return np.stack([a + d, c - b, a - d, b + c]) * np.float32(0.5)


def to_real(parts: Floats) -> Floats:
    """The real matrix [2n, 2m] of a map (spec COMPLEX-1).

    >>> to_real(np.float32([0, 0, 1, 0]).reshape(4, 1, 1)).tolist()  # W = 1 conjugates
    [[1.0, 0.0], [0.0, -1.0]]
    """
    u_re, u_im, w_re, w_im = parts
    return np.block([[u_re + w_re, w_im - u_im], [u_im + w_im, u_re - w_re]])


def to_signs(parts: NDArray[Any]) -> NDArray[np.bool_]:
    """Whether Re + Im and Re - Im are positive, for U and W: two bits that name a phase (spec COMPLEX-2).

    On the line between two phases the counter-clockwise one wins, and 0 goes to 1.

    >>> to_signs(np.float32([3, -1, 2, 2])).tolist()  # 3 - i is nearest to 1, and 2 + 2i goes to i
    [True, True, True, False]
    """
    real, imaginary = parts[0::2], parts[1::2]
    p, q = real + imaginary, real - imaginary  # each is 0 on one of the diagonals that part the phases
    p_sign = np.where(p == 0, q >= 0, p > 0)
    q_sign = np.where(q == 0, p <= 0, q > 0)
    return np.stack([p_sign, q_sign], axis=1).reshape(parts.shape)


def from_signs(signs: NDArray[np.bool_]) -> Bytes:
    """The phases as trits. Exactly one of each real and imaginary pair is not 0 (spec COMPLEX-2).

    >>> from_signs(np.array([True, True, True, False])).tolist()
    [1, 0, 0, 1]
    """
    p, q = signs[0::2].astype(np.int8), signs[1::2].astype(np.int8)
    real, imaginary = p + q - 1, p - q  # the signs (1, 1) are 1, (1, 0) i, (0, 0) -1 and (0, 1) -i
    return np.stack([real, imaginary], axis=1).reshape(signs.shape)


def round_phases(parts: Floats, stages: int, scale_type: DTypeLike) -> list[tuple[Bytes, NDArray[Any]]]:
    """Each stage's trits and scales. A stage rounds what those before it left (spec COMPLEX-3).

    A scale is shared along the last axis. It is the mean size of the entries that went to its own axis.

    >>> [(trits, scales)] = round_phases(np.float32([[3, -5, 1], [1, 0, -2], [1, 1, 1], [0, 0, 0]]), 1, "f4")
    >>> trits[:2].tolist(), scales[:2].tolist()
    ([[1, -1, 0], [0, 0, -1]], [[4.0], [2.0]])
    """
    rounded = []
    for _ in range(stages):
        trits = from_signs(to_signs(parts))
        sizes = (parts * trits).sum(axis=-1, keepdims=True, dtype=np.float64)
        counts = np.abs(trits).sum(axis=-1, keepdims=True)
        scales = np.maximum(sizes / np.maximum(counts, 1), SMALLEST_AXIS_SCALE).astype(scale_type)
        rounded.append((trits, scales))
        parts = parts - trits * scales.astype(np.float32)
    return rounded
