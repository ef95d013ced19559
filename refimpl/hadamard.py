"""A rotation that spreads each outlier over 64 columns, so that few bits are enough for all of them."""

import numpy as np

from .arithmetic import Floats
from .domain import check_rows, checked

POINTS = 64
DISTANCES = (1, 2, 4, 8, 16, 32)


@checked(check_rows)
def hadamard(x: Floats) -> Floats:
    """The Walsh-Hadamard transform of each whole run of 64 columns, over 8 (spec HADAMARD-1).

    It is orthogonal and its own inverse, so x W^T = hadamard(x) hadamard(W)^T. Columns left over stay.

    >>> hadamard(np.eye(1, 66, 1, np.float32) * 8)[0, [0, 1, 2, 3, 63, 64]].tolist()
    [1.0, -1.0, 1.0, -1.0, -1.0, 0.0]
    """
    whole = x.shape[1] - x.shape[1] % POINTS
    mixed = x[:, :whole]
    for distance in DISTANCES:
        # Each column a is paired with the column b that lies `distance` after it.
        pairs = mixed.reshape(len(x), whole // (2 * distance), 2, distance)
        a, b = pairs[:, :, 0], pairs[:, :, 1]
        mixed = np.stack([a + b, a - b], axis=2).reshape(len(x), whole)
    return np.ascontiguousarray(np.hstack([mixed * np.float32(1 / 8), x[:, whole:]]))
