"""RMSNorm (Zhang and Sennrich, 2019)."""

import numpy as np

from .arithmetic import Floats, split, sum_strided


def rms_norm(x: Floats, gain: Floats, epsilon: float) -> Floats:
    """x / sqrt(mean(x^2) + epsilon) * gain, over each run of len(gain) columns (spec NORM-1).

    A run is usually the whole row. Qwen3 also normalises each attention head on its own.

    >>> rms_norm(np.float32([[2, -2, 8, 8]]), gain=np.float32([1, 3]), epsilon=0).tolist()
    [[1.0, -3.0, 1.0, 3.0]]
    """
    runs = split(x, len(gain))  # [rows, runs, width]
    mean_square = sum_strided(runs * runs) / np.float32(len(gain))  # [rows, runs]
    inverse_root = np.float32(1) / np.sqrt(mean_square + np.float32(epsilon))
    return np.asarray((runs * inverse_root[..., None]) * gain).reshape(x.shape)
