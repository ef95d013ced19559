import numpy as np
import pytest

from tritspec.refimpl.inputs import quantize_inputs
from tritspec.tools.conform.compare import assert_same_bits


@pytest.mark.parametrize("group", [32, 256])
def test_codes_span_127_and_are_within_half_a_step(group):
    rng = np.random.default_rng(group)
    x = (rng.standard_normal((50, 512)) * 10.0 ** rng.uniform(-30, 30, (50, 1))).astype(np.float32)
    codes, scales = quantize_inputs(x, group)
    groups = x.astype(np.float64).reshape(50, -1, group)
    np.testing.assert_allclose(scales, np.abs(groups).max(axis=-1) / 127, rtol=2**-24)
    assert np.abs(codes - groups / scales[..., None]).max() <= 0.5 + 127 * 2**-24
    assert (np.abs(codes).max(axis=-1) == 127).all()


def test_ties_go_to_even_and_a_ragged_group_is_filled_with_zeros():
    codes, scales = quantize_inputs(np.float32([[127, 0.5, 1.5, -2.5, -254]]), 4)
    assert_same_bits(codes, np.int8([[[127, 0, 2, -2], [-127, 0, 0, 0]]]))
    assert_same_bits(scales, np.float32([[1, 2]]))


def test_the_division_is_not_a_reciprocal():
    x = np.float32([[127 * 15, 2.5 * 15]])
    assert np.rint(x[0, 1] * (1 / np.float32(15))) == 3
    assert quantize_inputs(x, 2)[0].tolist() == [[[127, 2]]]


@pytest.mark.parametrize(
    ("x", "codes", "scale"),
    [
        ([0.0, -0.0], [0, 0], 2**-126),
        ([3 * 2**-126, 1e-45], [3, 0], 2**-126),
        ([-np.inf, 3e38], [0, 0], np.inf),
        ([np.inf, np.nan], [0, 0], np.nan),
        ([np.nan, 1], [0, 0], np.nan),
    ],
)
def test_extreme_groups(x, codes, scale):
    with np.errstate(invalid="ignore"):
        got_codes, got_scales = quantize_inputs(np.float32([x]), 2)
    assert got_codes.tolist() == [[codes]]
    assert_same_bits(got_scales, np.float32([[scale]]))
