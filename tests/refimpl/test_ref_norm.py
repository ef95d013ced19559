import numpy as np
import pytest

from tritspec.refimpl.arithmetic import sum_in_order, sum_strided
from tritspec.refimpl.norm import layer_norm, rms_norm
from tritspec.tools.conform.compare import assert_same_bits


@pytest.mark.parametrize(("runs", "width"), [(1, 1), (1, 37), (4, 24), (1, 2048)])
@pytest.mark.parametrize("size", [1e-3, 1e3])  # epsilon outweighs the first
def test_rms_norm_has_a_relative_error_under_5e_7(runs, width, size):
    rng = np.random.default_rng(width)
    x, gain = size * rng.standard_normal((5, runs, width), np.float32), rng.standard_normal(width, np.float32)
    wide = x.astype(np.float64)
    expected = wide / np.sqrt((wide**2).mean(axis=-1, keepdims=True) + 1e-5) * gain
    np.testing.assert_allclose(rms_norm(x.reshape(5, -1), gain, 1e-5), expected.reshape(5, -1), rtol=5e-7)


def test_rms_norm_has_the_specs_order():
    rng = np.random.default_rng(0)
    x, gain = rng.standard_normal((20, 100), np.float32), rng.standard_normal(100, np.float32)

    def inverse(total):
        return 1 / np.sqrt(total[:, None] / 100 + np.float32(1e-5))

    y, strided = rms_norm(x, gain, 1e-5), inverse(sum_strided(x * x))
    assert_same_bits(y, (x * strided) * gain)
    assert (y != x * (strided * gain)).any()
    assert (y != (x * inverse(sum_in_order((x * x).T))) * gain).any()


def test_zeros_and_overflow_are_not_special():
    with np.errstate(all="ignore"):
        y = rms_norm(np.float32([[0, 0], [1e20, -1]]), np.float32([1, 1]), epsilon=0)
    assert_same_bits(y, np.float32([[np.nan, np.nan], [0.0, -0.0]]))


@pytest.mark.parametrize("width", [1, 37, 768])
def test_layer_norm_is_the_textbooks(width):
    rng = np.random.default_rng(width)
    x, (gain, bias) = (
        3 + rng.standard_normal((5, width), np.float32),
        rng.standard_normal((2, width), np.float32),
    )
    wide = x.astype(np.float64)
    centred = wide - wide.mean(axis=1, keepdims=True)
    expected = centred / np.sqrt(wide.var(axis=1, keepdims=True) + 1e-5) * gain + bias
    np.testing.assert_allclose(layer_norm(x, gain, bias, 1e-5), expected, rtol=0, atol=3e-6)
