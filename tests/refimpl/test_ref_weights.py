import gguf
import ml_dtypes
import numpy as np
import pytest

from tritspec.refimpl.weights import LAYOUTS, QUANTIZERS, Layout, LowBit, Plane, dequantize, embed
from tritspec.tools.conform.compare import assert_same_bits


def awkward_weights():
    """Rows of many sizes, then rows of rounding ties, of opposite extremes and of zeros."""
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((40, 96)) * 10.0 ** rng.uniform(-9, 3, (40, 1))
    weights[0] = np.resize([127, 0.5, -0.5, 1.5, 2.5, -2.5, 0.49999997, 126.5], 96)
    weights[1] = np.resize([-8, 0.5, -0.5, 1.5, 7.5, -7.5, 8, 6.5], 96)
    weights[2] = np.resize([3, -3, 1], 96)
    weights[3] = 0
    return weights.astype(np.float32)


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_quantizers_equal_the_gguf_packages(name):
    weights = awkward_weights()
    blocks = gguf.quantize(weights, gguf.GGMLQuantizationType[name.upper()]).reshape(40, 3, -1)
    scales, stored = blocks[..., :2].copy().view(np.float16), blocks[..., 2:]
    codes = stored if name == "q8_0" else np.concatenate([stored & 15, stored >> 4], axis=-1) - 8

    matrix = QUANTIZERS[name](weights)
    assert matrix.layout == LAYOUTS[name]
    assert_same_bits(matrix.planes[0].scales, scales[..., 0])
    assert_same_bits(matrix.planes[0].codes, codes.view(np.int8).reshape(40, 96))


# Half a step and a scale's rounding; q4_0 loses a whole step where it has no code for +8.
@pytest.mark.parametrize(("name", "bound"), [("q8_0", 0.5 / 127 + 2**-11), ("q4_0", 1 / 8 + 2**-11)])
@pytest.mark.parametrize("columns", [1, 32, 45])
def test_quantizing_loses_a_bounded_share_of_the_largest_weight(name, bound, columns):
    weights = np.random.default_rng(columns).standard_normal((20, columns), np.float32)
    errors = np.abs(dequantize(QUANTIZERS[name](weights)) - weights)
    for start in range(0, columns, 32):
        group = np.s_[:, start : start + 32]
        assert (errors[group].max(axis=1) <= bound * np.abs(weights[group]).max(axis=1)).all()


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_subnormal_weights_become_zeros(name):
    [plane] = QUANTIZERS[name](np.float32([[1e-40, -3e-41]])).planes
    assert (plane.codes.tolist(), plane.scales.tolist()) == ([[0, 0]], [[0.0]])


def test_dequantize_applies_sub_scales_and_sub_offsets():
    plane = Plane(
        codes=np.int8([[1, 2, 3, 4, 5, 6, 7, 8]]),
        scales=np.float16([[0.5, 2]]),
        sub_scales=np.int8([[1, -2, 3, 4]]),
        offset_scales=np.float16([[100, -1000]]),
        sub_offsets=np.int8([[1, 2, 0, 3]]),
    )
    matrix = LowBit(Layout(bits=4, zero=0, group=4, sub_group=2, offset=True), (plane,))
    assert dequantize(matrix).tolist() == [[100.5, 101, 197, 196, 30, 36, -2944, -2936]]


def test_dequantize_sums_planes_with_a_ragged_group():
    coarse = Plane(np.int8([[1, -1, 1]]), np.float16([[3, 6]]), offset_scales=np.float16([[10, 20]]))
    fine = Plane(np.int8([[0, 1, -1]]), np.float16([[1, 2]]), offset_scales=np.float16([[0, 100]]))
    matrix = LowBit(Layout(bits=2, zero=1, group=2, offset=True, planes=2), (coarse, fine))
    assert dequantize(matrix).tolist() == [[13, 8, 124]]


def test_only_a_dense_value_can_be_negative_zero():
    low_bit = LowBit(LAYOUTS["q4_0"], (Plane(np.int8([[0]]), np.float16([[-1]])),))
    assert_same_bits(dequantize(low_bit), np.float32([[0.0]]))
    assert_same_bits(dequantize(np.float16([[-0.0]])), np.float32([[-0.0]]))


@pytest.mark.parametrize("store", [*QUANTIZERS.values(), lambda weights: weights.astype(ml_dtypes.bfloat16)])
def test_embed_picks_rows_of_the_values(store):
    table, tokens = store(awkward_weights()), np.int32([39, 0, 7, 7])
    assert_same_bits(embed(table, tokens), dequantize(table)[tokens])
