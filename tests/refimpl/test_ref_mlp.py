import math

import numpy as np

from tritspec.refimpl.arithmetic import exp
from tritspec.refimpl.mlp import gelu, silu_gate
from tritspec.tools.conform.compare import assert_same_bits

GATE = np.linspace(-80, 80, 10_000, dtype=np.float32).reshape(10, -1)
UP = np.random.default_rng(0).uniform(0.5, 2, GATE.shape).astype(np.float32)


def test_silu_gate_has_a_relative_error_under_5e_7():
    wide = GATE.astype(np.float64)
    np.testing.assert_allclose(silu_gate(GATE, UP), wide / (1 + np.exp(-wide)) * UP, rtol=5e-7)


def test_silu_gate_divides_before_it_multiplies():
    y, divisor = silu_gate(GATE, UP), 1 + exp(-GATE)
    assert_same_bits(y, (GATE / divisor) * UP)
    assert (y != (GATE * UP) / divisor).any()
    assert (y != GATE * (1 / divisor) * UP).any()


def test_extreme_gates():
    gate, limit = np.float32([[-0.0, 3e38, np.inf, -np.inf, np.nan, -1000]]), exp(np.float32([88]))[0]
    expected = np.float32([[-0.0, 3e38, np.inf, -np.inf, np.nan, -1000 / limit]])
    assert_same_bits(silu_gate(gate, np.ones_like(gate)), expected)


def test_gelu_is_within_1e_6_of_the_textbooks():
    x = np.linspace(-12, 12, 10_000, dtype=np.float32).reshape(10, -1)
    wide = x.astype(np.float64)
    expected = wide * np.vectorize(math.erfc)(-wide / math.sqrt(2)) / 2
    np.testing.assert_allclose(gelu(x), expected, rtol=0, atol=1e-6)


def test_gelu_of_extreme_values():
    with np.errstate(all="ignore"):
        y = gelu(np.float32([[-0.0, 3e38, np.inf, -np.inf, np.nan]]))
    assert_same_bits(y, np.float32([[-0.0, 3e38, np.inf, np.nan, np.nan]]))
