"""The gate in the middle of a gated MLP (Shazeer, 2020)."""

import numpy as np

from .arithmetic import Floats, exp


def silu_gate(gate: Floats, up: Floats) -> Floats:
    """SiLU(gate) * up, where SiLU(x) = x / (1 + e^-x) (spec MLP-1).

    >>> silu_gate(np.float32([[0, 20]]), np.float32([[5, 0.5]])).tolist()
    [[0.0, 10.0]]
    """
    return gate / (np.float32(1) + exp(-gate)) * up


def relu2_gate(gate: Floats, up: Floats) -> Floats:
    """max(gate, 0)^2 * up: BitNet's squared ReLU (spec MLP-2).

    >>> relu2_gate(np.float32([[-1, 3]]), np.float32([[5, 0.5]])).tolist()
    [[0.0, 4.5]]
    """
    positive = np.maximum(gate, np.float32(0))
    return np.asarray(positive * positive * up)
