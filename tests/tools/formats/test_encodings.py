from pathlib import Path

import gguf
import numpy as np
import pytest
from tiny_models import KINDS, LATTICE_KINDS

from tritspec.backends.codegen.panels import packed_shape
from tritspec.refimpl.weight_domain import check_matrix
from tritspec.refimpl.weights import LAYOUTS, dequantize, look_up
from tritspec.tools.conform.compare import assert_same_bits
from tritspec.tools.formats.containers.encodings import ENCODINGS
from tritspec.tools.formats.containers.gguf import READABLE_TYPES, TENSOR_TYPES

BLOCK_KINDS = [kind for kind in KINDS if not ENCODINGS[kind].is_dense]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("rows", "blocks"), [(1, 1), (1, 3), (5, 1), (40, 7)])
def test_random_bytes_decode_as_in_the_gguf_package(kind, rows, blocks):
    encoding, oracle_type = ENCODINGS[kind], gguf.GGMLQuantizationType[kind]
    assert (encoding.block_weights, encoding.block_bytes) == gguf.GGML_QUANT_SIZES[oracle_type]
    raw = np.random.default_rng(rows).integers(0, 256, (rows, blocks * encoding.block_bytes), np.uint8)
    with np.errstate(invalid="ignore", over="ignore"):
        np.testing.assert_array_equal(
            dequantize(encoding.decode(raw)), gguf.dequantize(raw, oracle_type), strict=True
        )


@pytest.mark.parametrize("kind", LATTICE_KINDS)
def test_every_point_of_a_grid_is_the_gguf_packages(kind):
    """Each of at most 2,048 points is drawn 32 times on average, so none is missed."""
    encoding, oracle_type = ENCODINGS[kind], gguf.GGMLQuantizationType[kind]
    raw = np.random.default_rng(0).integers(0, 256, (2048, encoding.block_bytes), np.uint8)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(dequantize(encoding.decode(raw)), gguf.dequantize(raw, oracle_type))


def test_every_mxfp4_exponent_scales_as_in_the_gguf_package():
    raw = np.full((256, 17), 0x91, np.uint8)  # the values 1 and -1
    raw[:, 0] = np.arange(256)
    expected = gguf.dequantize(raw, gguf.GGMLQuantizationType.MXFP4)
    assert_same_bits(dequantize(ENCODINGS["MXFP4"].decode(raw)), expected)


@pytest.mark.parametrize("kind", BLOCK_KINDS)
def test_planes_have_the_parts_and_the_range_of_their_layout(kind):
    encoding, layout = ENCODINGS[kind], LAYOUTS[kind.lower().replace("iq2_s", "iq2_xs")]
    matrix = encoding.decode(np.random.default_rng(0).integers(0, 256, (99, 2 * encoding.block_bytes), "u1"))
    assert matrix.layout == encoding.format == layout
    check_matrix(matrix)
    levels = look_up(layout, matrix.planes[0].codes)
    assert (levels.min(), levels.max()) == (min(layout.levels), max(layout.levels))


@pytest.mark.parametrize("kind", BLOCK_KINDS)
def test_the_docs_give_each_types_size_in_memory(kind):
    encoding = ENCODINGS[kind]
    _, packed = packed_shape(encoding.format, (1, encoding.block_weights), panel=1)
    in_file, in_memory = (8 * size / encoding.block_weights for size in (encoding.block_bytes, packed))
    page = (Path(__file__).parents[3] / "docs" / "weights.md").read_text("utf-8")
    assert f"| {kind} | {in_file:.2f} | {in_memory:.2f} | {in_memory / in_file:.2f}x |" in page
    assert kind in LATTICE_KINDS or in_memory <= 1.2 * in_file


def test_type_numbers_are_the_gguf_packages():
    known = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
    assert all(known.get(number, name) == name for number, name in TENSOR_TYPES.items())
    ternary = {"TQ1_0", "TQ2_0", "Q1_0", "Q2_0", "PQ2_0", "PTQ1_0", "I2_S"}
    assert set(READABLE_TYPES) - set(KINDS) == {"F64", *ternary}
