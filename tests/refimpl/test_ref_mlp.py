import numpy as np

from tritspec.refimpl.arithmetic import exp
from tritspec.refimpl.mlp import silu_gate
from tritspec.tools.conform.check import assert_same_bits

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
