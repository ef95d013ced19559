import math

import numpy as np
import pytest

from tritspec.refimpl.arithmetic import exp
from tritspec.refimpl.mlp import gelu, gelu_tanh, gelu_tanh_gate, silu_gate
from tritspec.refimpl.scaling import divide, multiply, soft_cap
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


def tanh_gelu(x):
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


@pytest.mark.parametrize(
    ("formula", "others", "textbook", "atol"),
    [
        (gelu_tanh, (), tanh_gelu, 1e-7),
        (gelu_tanh_gate, (UP,), lambda gate, up: tanh_gelu(gate) * up, 2e-7),
        (multiply, (0.263,), np.multiply, 0),
        (divide, (6.0,), np.divide, 0),
        (soft_cap, (30.0,), lambda x, cap: cap * np.tanh(x / cap), 30 * 2**-22),
    ],
)
def test_a_formula_is_near_its_textbook_form_in_float64(formula, others, textbook, atol):
    expected = textbook(GATE.astype(np.float64), *others)
    np.testing.assert_allclose(formula(GATE, *others), expected, rtol=3e-7, atol=atol)
