import ml_dtypes
import numpy as np
import pytest

from tritspec.refimpl.inputs import quantize_inputs
from tritspec.refimpl.linear import add, linear
from tritspec.refimpl.weights import LAYOUTS, Layout, LowBit, Plane, dequantize
from tritspec.tools.conform.compare import assert_same_bits

BIG = 2.0**24  # BIG + 1 rounds back to BIG
EVERY_LAYOUT = {**LAYOUTS, "two_planes": Layout(bits=2, zero=1, group=64, offset=True, planes=2)}


def random_case(layout, rows=2, outputs=3, groups=3):
    """Inputs and a matrix, whose last group is ragged if the layout allows it."""
    rng = np.random.default_rng(0)
    columns = groups * layout.group - (0 if layout.sub_group else 5)

    def scales():
        return rng.standard_normal((outputs, groups)).astype(layout.scale_type)

    def small():
        if layout.sub_group:
            return rng.integers(-128, 128, (outputs, columns // layout.sub_group), np.int8)
        return None

    def plane():
        every_code = range(-layout.zero, 2**layout.bits - layout.zero)
        allowed = {"trit": [-1, 0, 1], "sign": [-1, 1]}.get(layout.kind, every_code)
        codes = rng.choice(np.int8(allowed), (outputs, columns))
        return Plane(codes, scales(), small(), *((scales(), small()) if layout.offset else ()))

    matrix = LowBit(layout, tuple(plane() for _ in range(layout.planes)))
    return rng.standard_normal((rows, columns), np.float32), matrix


def by_the_spec(codes, input_scales, matrix, o):
    """LINEAR-1 for one row and one output, a scalar at a time."""
    layout, y = matrix.layout, np.float32(0)

    def sub(part, c):
        return 1 if part is None else int(part[o, c // layout.sub_group])

    def level(code):
        return layout.table[code] if layout.table else int(code)

    for g, input_scale in enumerate(input_scales):
        columns = range(g * layout.group, min((g + 1) * layout.group, matrix.shape[1]))
        for plane in matrix.planes:
            dot = sum(sub(plane.sub_scales, c) * level(plane.codes[o, c]) * codes[c] for c in columns)
            y = y + (np.float32(plane.scales[o, g]) * input_scale) * np.float32(dot)
            if layout.offset:
                total = sum(sub(plane.sub_offsets, c) * codes[c] for c in columns)
                y = y + (np.float32(plane.offset_scales[o, g]) * input_scale) * np.float32(total)
    return y


@pytest.mark.parametrize("layout", EVERY_LAYOUT.values(), ids=EVERY_LAYOUT)
def test_low_bit_product_is_the_float64_product_of_the_rounded_inputs(layout):
    x, matrix = random_case(layout, rows=5, outputs=20)
    codes, scales = quantize_inputs(x, layout.group)
    rounded = (codes * scales[..., None].astype(np.float64)).reshape(5, -1)[:, : x.shape[1]]
    weights = dequantize(matrix).astype(np.float64)
    bound = 4 * 2**-24 * np.abs(rounded) @ np.abs(weights).T
    assert (np.abs(linear(x, matrix) - rounded @ weights.T) <= bound).all()


@pytest.mark.parametrize("layout", EVERY_LAYOUT.values(), ids=EVERY_LAYOUT)
def test_low_bit_product_has_the_specs_order(layout):
    x, matrix = random_case(layout, outputs=8)
    expected = [
        [by_the_spec(codes.ravel().tolist(), scales, matrix, o) for o in range(8)]
        for codes, scales in zip(*quantize_inputs(x, layout.group), strict=True)
    ]
    assert_same_bits(linear(x, matrix), np.float32(expected))


def test_an_offsets_term_follows_its_own_group():
    """A 1 survives if the offset has already taken the sum below BIG, and is lost if it meets BIG first."""
    columns = [0, 1, 32, 33]
    x = np.zeros((1, 64), np.float32)
    x[:, columns] = [127, 1] * 2
    codes = np.zeros((2, 64), np.int8)
    codes[:, columns] = [[4, 4, 0, 1], [0, 1, 4, 4]]
    layout = Layout(bits=8, zero=128, group=32, offset=True)
    plane = Plane(
        codes=codes,
        scales=np.float16([[2**15, 1], [1, 2**15]]),
        offset_scales=np.float16([[-(2**15), 0], [0, -(2**15)]]),
    )
    offset = 128 * 2**15
    assert linear(x, LowBit(layout, (plane,))).tolist() == [[BIG - offset + 1, BIG - offset]]


def test_a_dot_is_rounded_once_with_its_sub_scales_inside():
    """The sub-groups give 2^24, 1 and 1, and a float sum of those would lose both ones."""
    x, codes, sub_scales = (
        np.zeros((1, 512), np.float32),
        np.zeros((1, 512), np.int8),
        np.ones((1, 4), np.int8),
    )
    x[0, :64], codes[0, :64], sub_scales[0, 0] = 64, 64, 64
    x[0, [128, 256, 511]], codes[0, [128, 256]] = (1, 1, 127), 1
    plane = Plane(codes, np.float16([[1]]), sub_scales)
    matrix = LowBit(Layout(bits=8, zero=128, group=512, sub_group=128), (plane,))
    assert linear(x, matrix).tolist() == [[BIG + 2]]


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_one_bad_input_spoils_its_own_row_only(value):
    x, matrix = random_case(LAYOUTS["q4_0"])
    x[0, 40] = value
    with np.errstate(invalid="ignore"):
        y = linear(x, matrix)
    assert np.isnan(y[0]).all()
    assert_same_bits(y[1:], linear(x[1:], matrix))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_dense_product_is_within_one_rounding_for_each_column(dtype):
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((4, 77), np.float32), rng.standard_normal((9, 77)).astype(dtype)
    wide = weights.astype(np.float64).T
    assert (np.abs(linear(x, weights) - x @ wide) <= 77 * 2**-24 * np.abs(x) @ np.abs(wide)).all()


def test_dense_product_adds_in_column_order():
    x = np.float32([[BIG] + [1] * 64, [1] * 64 + [BIG]])
    assert linear(x, np.ones((1, 65), np.float32)).tolist() == [[BIG], [BIG + 64]]


def test_dense_product_is_not_fused():
    """4097^2 = BIG + 8193 loses its last bit, which a fused multiply-add would keep."""
    assert linear(np.float32([[-BIG, 4097]]), np.float32([[1, 4097]])).tolist() == [[8192]]


def test_add_takes_a_residual_or_a_bias():
    x = np.float32([[BIG, -0.0], [1, 2]])
    assert_same_bits(add(x, np.float32([[1, -0.0], [3, -2]])), np.float32([[BIG, -0.0], [4, 0]]))
    assert_same_bits(add(x, np.float32([2, 0])), np.float32([[BIG + 2, 0], [3, 2]]))
