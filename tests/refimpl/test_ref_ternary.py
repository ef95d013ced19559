"""The ternary and complex products, and the rotation, against their formulas in float64."""

import numpy as np
import pytest

from tritspec.refimpl.hadamard import hadamard
from tritspec.refimpl.linear import linear
from tritspec.refimpl.mlp import relu2_gate
from tritspec.refimpl.ternary import add_subtract
from tritspec.refimpl.weights import LowBit, Plane, complex_layout, dequantize, ternary_layout
from tritspec.refimpl.widely_linear import from_signs, round_phases, to_real, to_signs, to_widely_linear


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def as_complex(x):
    re, im = np.split(x.astype(np.float64), 2, axis=-1)
    return re + 1j * im


def test_add_subtract_sums_in_sixteen_strides():
    x = np.zeros((1, 17), np.float32)
    x[0, [0, 1, 16]] = 1e8, 1, 1e8  # in index order the 1 would be lost
    assert add_subtract(x, np.int8([[1] * 16 + [-1]])).tolist() == [[1.0]]


@pytest.mark.parametrize(("inputs", "bound"), [("int8", 0.02), ("float", 1e-6)])
@pytest.mark.parametrize("kind", ["trit", "complex"])
def test_the_product_is_that_of_the_matrixs_values(kind, inputs, bound):
    layout = (
        ternary_layout(32, planes=8, inputs=inputs)
        if kind == "trit"
        else complex_layout(32, 2, inputs=inputs)
    )
    trits = from_signs(normal(8, 5, 70) > 0)
    matrix = LowBit(layout, tuple(map(Plane, trits, normal(8, 5, 3).astype(np.float16))))
    x = normal(3, matrix.shape[1])
    exact = x.astype(np.float64) @ dequantize(matrix).T
    assert np.abs(linear(x, matrix) - exact).max() < bound * np.abs(exact).max()


def test_the_widely_linear_form_is_the_real_matrix():
    matrix, x = (
        np.rint(normal(6, 10) * 100),
        np.rint(normal(10) * 100),
    )  # whole numbers, so all of it is exact
    u_re, u_im, w_re, w_im = parts = to_widely_linear(matrix)
    y = (u_re + 1j * u_im) @ as_complex(x) + (w_re + 1j * w_im) @ as_complex(x).conj()
    assert y.tolist() == as_complex(matrix @ x).tolist()
    assert to_real(parts).tolist() == matrix.tolist()


def test_phases_are_sectors_that_include_their_lower_edge():
    points = np.concatenate([as_complex(normal(400)), [0, 1 + 1j, -1 + 1j, -1 - 1j, 1 - 1j]])
    re, im = from_signs(to_signs(np.float32([points.real, points.imag])))
    assert (re + 1j * im).tolist() == [
        *(1j ** np.rint(np.angle(points[:-5]) / np.pi * 2)).round(),
        1,
        1j,
        -1,
        -1j,
        1,
    ]


def test_each_stage_rounds_what_is_left_with_the_mean_of_each_axis():
    left, errors = normal(4, 5000), []
    for trits, scales in round_phases(left, 4, np.float32):
        means = [np.abs(part[codes != 0]).mean() for part, codes in zip(left, trits, strict=True)]
        np.testing.assert_allclose(scales.ravel(), means, rtol=1e-5)
        left = left - trits * scales
        errors.append(np.square(left).mean())
    assert errors[0] == pytest.approx(1 - 2 / np.pi, abs=0.01)
    assert errors[3] < 0.05


def test_an_axis_that_no_entry_goes_to_has_the_smallest_scale():
    [(_, scales)] = round_phases(np.float32([[2], [0], [0], [-3]]), 1, np.float32)
    assert scales.ravel().tolist() == np.float32([2, 1e-6, 1e-6, 3]).tolist()


def test_hadamard_is_sylvesters_matrix_on_whole_runs():
    signs = np.array([[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)])
    x = normal(3, 150)
    expected = np.hstack([x[:, :64] @ signs / 8, x[:, 64:128] @ signs / 8, x[:, 128:]])
    np.testing.assert_allclose(hadamard(x), expected, atol=1e-6)


def test_relu2_gate_is_its_formula():
    gate, up = normal(2, 4, 50)
    np.testing.assert_allclose(
        relu2_gate(gate, up), np.clip(gate.astype(np.float64), 0, None) ** 2 * up, rtol=1e-6
    )
