"""What lies in the middle of an MLP: a gate (Shazeer, 2020), or GELU (Hendrycks and Gimpel, 2016)."""

import numpy as np

from .arithmetic import Floats, exp
from .domain import check_gate, check_gelu, checked

# The normal distribution's tail, from Abramowitz and Stegun's formula 26.2.17, times 1 / sqrt(2 pi).
TAIL_SLOPE = 0.2316419
TAIL_SERIES = (0.5307027145, -0.7265760135, 0.7107068705, -0.142248368, 0.127414796)  # highest power first


@checked(check_gate)
def silu_gate(gate: Floats, up: Floats) -> Floats:
    """SiLU(gate) * up, where SiLU(x) = x / (1 + e^-x) (spec MLP-1).

    >>> silu_gate(np.float32([[0, 20]]), np.float32([[5, 0.5]])).tolist()
    [[0.0, 10.0]]
    """
    return gate / (np.float32(1) + exp(-gate)) * up


@checked(check_gate)
def relu2_gate(gate: Floats, up: Floats) -> Floats:
    """max(gate, 0)^2 * up: BitNet's squared ReLU (spec MLP-2).

    >>> relu2_gate(np.float32([[-1, 3]]), np.float32([[5, 0.5]])).tolist()
    [[0.0, 4.5]]
    """
    positive = np.maximum(gate, np.float32(0))
    return np.asarray(positive * positive * up)


@checked(check_gelu)
def gelu(x: Floats) -> Floats:
    """x * P(Z < x), for a standard normal Z (spec MLP-3).

    >>> gelu(np.float32([[-1, 0, 1, 20]])).astype(float).round(6).tolist()
    [[-0.158655, 0.0, 0.841345, 20.0]]
    """
    t = np.float32(1) / (np.abs(x) * np.float32(TAIL_SLOPE) + np.float32(1))
    series = np.full_like(t, TAIL_SERIES[0])
    for coefficient in TAIL_SERIES[1:]:
        series = series * t + np.float32(coefficient)
    tail = (series * t) * exp((x * x) * np.float32(-0.5))  # P(Z > |x|)
    return np.asarray(x * np.where(x < 0, tail, np.float32(1) - tail))
