import gguf
import numpy as np
import pytest
from tiny_models import KINDS

from tritspec.refimpl.weights import LAYOUTS, dequantize
from tritspec.tools.formats.containers.encodings import ENCODINGS
from tritspec.tools.formats.containers.gguf import TENSOR_TYPES


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("rows", "blocks"), [(1, 1), (1, 3), (5, 1), (40, 7)])
def test_random_bytes_decode_as_in_the_gguf_package(kind, rows, blocks):
    encoding, oracle_type = ENCODINGS[kind], gguf.GGMLQuantizationType[kind]
    assert (encoding.block_weights, encoding.block_bytes) == gguf.GGML_QUANT_SIZES[oracle_type]
    raw = np.random.default_rng(rows).integers(0, 256, (rows, blocks * encoding.block_bytes), np.uint8)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(
            dequantize(encoding.decode(raw)), gguf.dequantize(raw, oracle_type), strict=True
        )


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.startswith("Q")])
def test_planes_have_the_parts_and_the_range_of_their_layout(kind):
    encoding, layout = ENCODINGS[kind], LAYOUTS[kind.lower()]
    matrix = encoding.decode(np.random.default_rng(0).integers(0, 256, (99, 2 * encoding.block_bytes), "u1"))
    (plane,) = matrix.planes
    assert matrix.layout == encoding.format == layout
    assert (plane.codes.min(), plane.codes.max()) == (-layout.zero, 2**layout.bits - 1 - layout.zero)

    expected = {"codes": ("int8", 2 * layout.group), "scales": ("float16", 2)}
    if layout.offset:
        expected["offset_scales"] = expected["scales"]
    if layout.sub_group:
        expected["sub_scales"] = ("int8", 2 * layout.group // layout.sub_group)
    if layout.sub_group and layout.offset:
        expected["sub_offsets"] = expected["sub_scales"]
    parts = {name: part for name, part in vars(plane).items() if part is not None}
    assert {name: (part.dtype.name, part.shape[1]) for name, part in parts.items()} == expected


def test_type_numbers_are_the_gguf_packages():
    known = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
    assert all(known.get(number, name) == name for number, name in TENSOR_TYPES.items())
    assert set(ENCODINGS) - set(KINDS) == {"F64", "TQ1_0", "TQ2_0", "Q1_0", "Q2_0", "PQ2_0", "I2_S", "U8"}
