import re
from pathlib import Path

import numpy as np
import pytest

from tritspec.refimpl.arithmetic import exp, integer_dots, sum_in_order, sum_strided, to_half
from tritspec.tools.conform.compare import assert_same_bits

PAGE = (Path(__file__).parents[2] / "spec/arithmetic.md").read_text("utf-8")
BIG = 2.0**24  # BIG + 1 rounds back to BIG


def table_of_bits(first_cell):
    """The float32 in the last cell of each matching row of the page's tables, by first cell."""
    rows = re.findall(rf"^\| {first_cell} \|.* `(0x\w{{8}})` \|$", PAGE, re.MULTILINE)
    return {name: np.uint32(int(bits, 16)).view(np.float32) for name, bits in rows}


@pytest.mark.parametrize("function", [sum_in_order, sum_strided])
@pytest.mark.parametrize("length", [1, 15, 16, 17, 1000])
def test_sums_are_within_one_rounding_for_each_term(function, length):
    x = np.random.default_rng(length).standard_normal(length, np.float32)
    assert abs(float(function(x)) - x.sum(dtype=np.float64)) <= length * 2**-24 * np.abs(x).sum()


@pytest.mark.parametrize("function", [sum_in_order, sum_strided])
def test_sums_start_at_positive_zero(function):
    assert not np.signbit(function(np.full(16, -0.0, np.float32)))


def test_sum_in_order_goes_from_left_to_right():
    assert sum_in_order(np.float32([BIG] + [1] * 64)) == BIG
    assert sum_in_order(np.float32([1] * 64 + [BIG])) == BIG + 64


@pytest.mark.parametrize(
    ("ones", "gained"),
    [
        ((1, 17), 2),  # these meet in their partial sum first; in index order both are lost
        ((1, 9), 0),  # with 8 partial sums these would meet
        ((2, 3), 0),  # and these would in a fold by pairs
    ],
)
def test_sum_strided_folds_sixteen_partial_sums_in_order(ones, gained):
    x = np.zeros(19, np.float32)
    x[0], x[list(ones)] = BIG, 1
    assert float(sum_strided(x)) == BIG + gained


@pytest.mark.parametrize("length", [1, 1024, 1025, 4099])
def test_integer_dots_are_exact_beyond_float32(length):
    a = np.random.default_rng(length).integers(-128, -125, (2, 3, length), np.int8)
    a[0, 0] = -128
    a[0, 0, -1] = -127
    wide = a.astype(np.int64)
    assert integer_dots(a, a).tolist() == (wide @ wide.swapaxes(1, 2)).tolist()


def test_exp_has_a_relative_error_under_3e_7():
    x = np.linspace(-87, 88, 500_001).astype(np.float32)
    np.testing.assert_allclose(exp(x), np.exp(x.astype(np.float64)), rtol=3e-7)


def test_exp_is_the_specs_formula_with_the_specs_constants():
    c = table_of_bits(r"`(\w+)`")
    x = np.random.default_rng(0).uniform(-87, 88, 100_000).astype(np.float32)
    n = np.rint(x * c["LOG2_E"])
    r = (x - n * c["LN2_HIGH"]) - n * c["LN2_LOW"]
    p = (((((c["C6"] * r + c["C5"]) * r + c["C4"]) * r + c["C3"]) * r + 0.5) * r + 1) * r + 1
    assert_same_bits(exp(x), p * ((n.astype(np.int32) + 127) << 23).view(np.float32))


def test_exp_gives_the_specs_examples():
    examples = table_of_bits(r"(-?[\d.]+)")
    assert len(examples) == 6
    assert_same_bits(exp(np.float32(list(examples))), np.float32(list(examples.values())))


def test_exp_clamps_and_keeps_nan():
    assert_same_bits(exp(np.float32([-np.inf, -88, 89, np.inf])), exp(np.float32([-87, -87, 88, 88])))
    assert np.isnan(exp(np.float32([np.nan]))).all()


def test_to_half_rounds_ties_to_even_and_never_overflows():
    x = np.float32([2049, 2051, 2**-25, 3 * 2**-25, 65520, -np.inf, -0.0, np.nan])
    assert_same_bits(to_half(x), np.float16([2048, 2052, 0, 2**-23, 65504, -65504, -0.0, np.nan]))
