"""Rotary position embedding (Su et al., 2021): each pair of dimensions turns as the position grows."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .arithmetic import Floats
from .domain import check_rope, checked

Frequencies = NDArray[np.float64]  # [head_dim / 2], in radians for each position


def rope_frequencies(head_dim: int, base: float) -> Frequencies:
    """base^(-2i / head_dim) for pair i (spec ROPE-1).

    >>> rope_frequencies(4, base=16).tolist()
    [1.0, 0.25]
    """
    return np.float64(base) ** (-np.arange(0, head_dim, 2) / head_dim)


def llama3_frequencies(
    frequencies: Frequencies, factor: float, low: float, high: float, original_context: int
) -> Frequencies:
    """Slow a pair by `factor` if it made under `low` turns in the original context (spec ROPE-2).

    A pair that made over `high` turns keeps its speed, and those between are blended.

    >>> llama3_frequencies(np.array([1.0, 0.001]), factor=8, low=1, high=4, original_context=100).tolist()
    [1.0, 0.000125]
    """
    turns = original_context * frequencies / (2 * np.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return np.asarray(kept * frequencies + (1 - kept) * frequencies / factor)


def rope_table(frequencies: Sequence[float], positions: Sequence[int]) -> Floats:
    """Cosines and sines, computed in float64 and rounded: [positions, 2, head_dim / 2] (spec ROPE-3).

    >>> rope_table([np.pi], [0]).tolist()
    [[[1.0], [0.0]]]
    """
    angles = np.multiply.outer(positions, frequencies)
    return np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)


@checked(check_rope)
def rope(x: Floats, table: Floats) -> Floats:
    """In every head, rotate dimension i together with dimension i + head_dim / 2 (spec ROPE-4).

    >>> quarter_turn = np.float32([[[0], [1]]])
    >>> rope(np.float32([[3, 4]]), quarter_turn).tolist()
    [[-4.0, 3.0]]
    """
    pairs = table.shape[-1]
    heads = x.reshape(len(x), x.shape[1] // (2 * pairs), 2, pairs)  # [rows, heads, 2, head_dim / 2]
    a, b = heads[:, :, 0], heads[:, :, 1]
    cos, sin = table[:, None, 0], table[:, None, 1]  # [rows, 1, head_dim / 2]
    return np.stack([a * cos - b * sin, a * sin + b * cos], axis=2).reshape(x.shape)
