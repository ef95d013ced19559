"""Arguments outside a kernel's domain get one Error, from the reference and from every built-in backend."""

import inspect
from dataclasses import replace

import numpy as np
import pytest
from cupy_stand_in import StandIn, needs_halves

from tritspec import Error
from tritspec.backends.registry import get_backend
from tritspec.refimpl.attention import View
from tritspec.refimpl.elementwise import CLAUSES
from tritspec.refimpl.operations import REFERENCE
from tritspec.refimpl.weights import LAYOUTS, Layout, LowBit, Plane, complex_layout, ternary_layout


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def halves(*shape):
    return ones(*shape, dtype=np.float16)


def codes(*shape):
    return ones(*shape, dtype=np.int8)


def matrix(layout="q4_0", columns=32, code=1, **parts):
    """A matrix of two rows, whose last code is `code` and whose plane has these other parts."""
    layout = LAYOUTS.get(layout, layout)
    plane = Plane(codes(2, columns), halves(2, -(-columns // max(1, layout.group))))
    plane.codes[-1, -1] = code
    return LowBit(layout, (replace(plane, **parts),))


def phases(real, imaginary):
    pair = Plane(real * codes(2, 32), halves(2, 1)), Plane(imaginary * codes(2, 32), halves(2, 1))
    return LowBit(complex_layout(32, stages=1), pair * 2)


def attending(*views, keys=None, width=4):
    keys = halves(3, 1, 4) if keys is None else keys
    return ones(len(views), width), keys, halves(3, 1, 4), list(views)


def delta_inputs(**changed):
    fitting = {"memory": ones(2, 4, 3), "queries": ones(1, 4), "keys": ones(1, 4), "values": ones(1, 6)}
    fitting |= {"log_decays": ones(1, 2), "rates": ones(1, 2), "tiled": False}
    return (fitting | changed).values()


def outside_of(formula):
    arguments = [ones(2, 4, dtype=np.float64) for _ in inspect.signature(formula).parameters]
    return formula.__name__, arguments, "not float64"


BAD_MATRICES = [
    (matrix(code=8), "from -8 to 7, not 8"),
    (matrix(code=-9), "from -8 to 7, not -9"),
    (matrix("q5_0", code=16), "from -16 to 15, not 16"),
    (matrix("q4_1", code=-1, offset_scales=halves(2, 1)), "from 0 to 15, not -1"),
    (matrix("tq2_0", code=2), "from -1 to 1, not 2"),
    (matrix("q2_0", code=3), "from -1 to 2, not 3"),
    (matrix("q1_0", code=0), "-1 or 1, not 0"),
    (matrix(ternary_layout(32, inputs="float"), code=2), "from -1 to 1, not 2"),
    (phases(1, 1), "exactly one of its two trits"),
    (phases(0, 0), "exactly one of its two trits"),
    (matrix(codes=ones(2, 32, dtype=np.int32)), "codes must be int8"),
    (matrix(codes=ones(2, 32, dtype=np.uint8)), "codes must be int8"),
    (matrix(codes=codes(32)), "codes must be int8"),
    (matrix(scales=ones(2, 1)), r"scales must be float16 \[2, 1\], not float32"),
    (matrix(ternary_layout(32, scale_type="float32")), "scales must be float32"),
    (matrix(scales=halves(2, 2)), r"scales must be float16 \[2, 1\]"),
    (matrix(scales=halves(1, 1)), r"scales must be float16 \[2, 1\]"),
    (matrix(offset_scales=halves(2, 1)), "offset_scales must be None"),
    (matrix(sub_scales=codes(2, 1)), "sub_scales must be None"),
    (matrix("q4_1"), "offset_scales must be float16"),
    (matrix("q6_k", 256), "sub_scales must be int8"),
    (matrix("q6_k", 256, sub_scales=codes(2, 8)), r"sub_scales must be int8 \[2, 16\]"),
    (matrix("q6_k", 32, sub_scales=codes(2, 2)), "whole groups of 256"),
    (matrix("q4_k", 256, sub_scales=codes(2, 8), offset_scales=halves(2, 1)), "sub_offsets must be int8"),
    (matrix(ternary_layout(32, planes=2)), "1 planes, and its layout says 2"),
    (LowBit(LAYOUTS["q4_0"], ()), "0 planes"),
    (
        LowBit(LAYOUTS["q4_0"], (Plane(codes(2, 0), halves(2, 0)),)),
        "columns must be an integer of at least 1",
    ),
    (matrix(Layout(4, 8, 48)), "multiple of 32, not 48"),
    (matrix(Layout(4, 8, 0)), "group must be an integer from 32"),
    (matrix(ternary_layout(2**18)), "to 131072"),
    (matrix(Layout(4, 8, 32, inputs="float"), code=3), "float inputs are only added and subtracted"),
    (matrix(Layout(2, 1, 32, inputs="float")), "float inputs are only added and subtracted"),
    (matrix(Layout(9, 8, 32)), "bits must be an integer from 1 to 8"),
    (matrix(Layout(4, 16, 32)), "zero must be an integer from 0 to 15"),
    (matrix(Layout(8, 0, 32)), "zero must be an integer from 128 to 128"),
    (matrix(Layout(4, 8, 32, sub_group=24)), "sub_group must divide"),
    (matrix(Layout(4, 8, 32, kind="trit")), "a trit layout must have bits=2"),
    (matrix(Layout(4, 8, 32, kind="lattice")), "kind must be"),
    (matrix(Layout(4, 8, 32, scale_type="bfloat16")), "scale_type must be"),
    (matrix(Layout(4, 8, 32, inputs="int4")), "inputs must be"),
    (matrix(Layout(2, 1, 32, kind="complex")), "4 planes for each stage"),
    (matrix(Layout(2, 0, 32, table=(1, 2, 3))), "table must be a tuple of 4 values"),
    (matrix(Layout(2, 0, 32, table=())), "table must be a tuple of 4 values"),
    (matrix(Layout(1, 0, 32, table=(0, 128))), "table must be an integer from -128 to 127"),
    (matrix(Layout(1, 0, 32, table=(0, 0.5))), "table must be an integer from -128 to 127"),
    (matrix(Layout(2, 1, 32, table=(1, 2, 3, 4))), "a layout with a table must have .* zero=0"),
    (matrix(Layout(5, 0, 32, table=tuple(range(32)))), "a layout with a table must have .* at most 4 bits"),
    (matrix("iq4_nl", code=16), "a code of this 4-bit layout must be an integer from 0 to 15"),
    (matrix("iq4_nl", code=-1), "a code of this 4-bit layout must be an integer from 0 to 15"),
    (ones(2, 32, dtype=np.float64), "dense weights must be .* not float64"),
    (ones(2, 32, dtype=np.int16), "dense weights must be .* not int16"),
    (ones(2, 32, dtype=np.dtype(np.float32).newbyteorder()), "dense weights must be"),
    (ones(32), "a matrix must be"),
    (ones(2, 0), "columns must be"),
    ([[1.0] * 32], "a matrix must be .* not list"),
]

OUTSIDE = [
    *(("linear", (ones(1, 32), bad), message) for bad, message in BAD_MATRICES),
    *(("embed", (bad, np.int32([0])), message) for bad, message in BAD_MATRICES),
    ("linear", (ones(1, 31), matrix()), r"x must be float32 \[any, 32\]"),
    ("linear", (ones(32), matrix()), r"x must be float32 \[any, 32\]"),
    ("linear", (ones(1, 32, dtype=np.float64), matrix()), "not float64"),
    ("embed", (matrix(), np.int32([2])), "from 0 to 1, not 2"),
    ("embed", (matrix(), np.int32([-1])), "from 0 to 1, not -1"),
    ("embed", (matrix(), np.int64([2**32])), "not 4294967296"),
    ("embed", (matrix(), np.float32([0.5])), "must be an integer"),
    ("embed", (matrix(), np.array([True, False])), "must be an integer"),
    ("embed", (matrix(), [True, False]), "must be an integer"),
    ("embed", (matrix(), np.int32([[0]])), "tokens must be int32"),
    ("embed", (phases(1, 0), np.int32([0])), "cannot be complex"),
    ("quantize_inputs", (ones(1, 32), 0), "group must be an integer from 1"),
    ("quantize_inputs", (ones(1, 32), 32.0), "group must be an integer"),
    ("quantize_inputs", (ones(1, 32), 2**40), "to 131072"),
    ("quantize_inputs", (halves(1, 32), 32), "x must be float32"),
    ("add", (ones(2, 4), ones(1, 4)), r"y must be float32 \[2, 4\]"),
    ("add", (ones(2, 4), ones(1)), r"y must be float32 \[4\]"),
    ("add", (ones(2, 4), ones()), "y must be float32"),
    ("add", (ones(2, 4), 1.0), "not float"),
    ("rms_norm", (ones(2, 4), ones(3), 0.0), "multiple of the gain's, 3"),
    ("rms_norm", (ones(2, 4), ones(0), 0.0), "multiple of the gain's, 0"),
    ("rms_norm", (ones(2, 4), halves(4), 0.0), "gain must be float32"),
    ("rms_norm", (ones(2, 0), ones(0), 0.0), "the width of x"),
    ("rms_norm", (ones(2, 4), ones(4), 1e300), "epsilon must be"),
    ("rms_norm", (ones(2, 4), ones(4), None), "epsilon must be"),
    ("layer_norm", (ones(2, 4), ones(2), ones(4), 0.0), r"gain must be float32 \[4\]"),
    ("layer_norm", (ones(2, 4), ones(4), ones(1), 0.0), r"bias must be float32 \[4\]"),
    ("layer_norm", (ones(2, 4), ones(4), ones(4), np.nan), "epsilon must be"),
    ("rope", (ones(2, 4), ones(1, 2, 2)), r"table must be float32 \[2, 2, any\]"),
    ("rope", (ones(2, 6), ones(2, 2, 2)), "multiple of the head size, 4"),
    ("rope", (ones(2, 4), ones(2, 2, 0)), "multiple of the head size, 0"),
    ("silu_gate", (ones(2, 4), ones(1, 4)), r"up must be float32 \[2, 4\]"),
    ("relu2_gate", (ones(2, 4), ones(4)), r"up must be float32 \[2, 4\]"),
    *(outside_of(formula) for formula in CLAUSES),
    ("multiply", (ones(2, 4), np.inf), "factor must be a finite float32"),
    ("divide", (ones(2, 4), ones(2, 4)), "divisor must be a finite float32"),
    ("hadamard", (ones(64),), "x must be float32"),
    ("attention", attending(View(4)), "prefix must be an integer from 1 to 3, not 4"),
    ("attention", attending(View(2**60)), "prefix must be"),
    ("attention", attending(View(0)), "prefix must be"),
    ("attention", attending(View(-1, (0,))), "prefix must be"),
    ("attention", attending(View(1, (3,))), "from 1 to 2, not 3"),
    ("attention", attending(View(2, (1,))), "from 2 to 2, not 1"),
    ("attention", attending(View(0, (-1,))), "from 0 to 2, not -1"),
    ("attention", attending(View(0, (1, 1))), "must rise"),
    ("attention", attending(View(0, (1.5,))), "must be an integer"),
    ("attention", attending(3), "must be a View"),
    ("attention", attending(View(1), width=6), "multiple of kv_heads"),
    ("attention", attending(View(1), keys=ones(3, 1, 4)), "keys must be float16"),
    ("attention", attending(View(1), keys=halves(2, 1, 4)), "values must be float16"),
    ("attention", attending(View(1), keys=halves(3, 1, 4) * np.inf), "must not be infinite"),
    ("attention", (ones(2, 4), *attending(View(1))[1:]), r"queries must be float32 \[1, any\]"),
    ("product", (ones(2, 4), ones(1, 4)), r"y must be float32 \[2, 4\]"),
    ("columns", (ones(2, 4), -1, 2), "start must be an integer from 0 to 3"),
    ("columns", (ones(2, 4), 1, 5), "stop must be an integer from 2 to 4"),
    ("concatenate", (ones(2, 4), ones(3, 4)), r"y must be float32 \[2, any\]"),
    ("convolve", (ones(2, 3), ones(1, 4), ones(12)), r"history must be float32 \[any, 4\]"),
    ("convolve", (ones(2, 4), ones(1, 4), ones(8)), r"taps must be float32 \[12\]"),
    ("delta_rule", delta_inputs(keys=ones(1, 6)), "multiple of key_dim, 4"),
    ("delta_rule", delta_inputs(values=ones(1, 3)), r"values must be float32 \[1, 6\]"),
    ("delta_rule", delta_inputs(rates=ones(2, 2)), r"rates must be float32 \[1, 2\]"),
    ("routing_weights", (ones(1, 4), np.int32([[4]]), True, 0.0), "from 0 to 3, not 4"),
    ("expert_linear", (ones(1, 32), matrix(), np.int32([[-1]]), 2), "from 0 to 1, not -1"),
    ("expert_linear", (ones(1, 32), matrix(), np.int32([[1, 1]]), 2), "an expert twice"),
    ("expert_linear", (ones(1, 32), matrix(), np.int32([[0]]), 3), "multiple of the number of experts"),
    ("expert_linear", (ones(1, 64), matrix(), np.int32([[0]]), 2), "x must have 32 columns"),
    ("expert_rows", (ones(4), np.int32([[2]]), 2), "from 0 to 1, not 2"),
    ("weighted_sum", (ones(1, 5), ones(1, 2)), "multiple of that of weights"),
    ("top_k", (ones(2, 4), 0), "k must be"),
    ("top_k", (ones(2, 4), -1), "k must be"),
    ("top_k", (ones(2, 0), 1), "the number of logits"),
    ("top_k", (ones(2, 4, dtype=np.float64), 1), "logits must be float32"),
    ("sample", (ones(1, 4), 0), "logits must be float32"),
    ("sample", (ones(0), 0), "the number of logits"),
    ("sample", (ones(4) * np.nan, 0, 1.0), "not finite"),
    ("sample", (ones(4), -1, 1.0), "word must be"),
    ("sample", (ones(4), 2**64, 1.0), "word must be"),
    ("sample", (ones(4), 0, -1.0), "temperature must be"),
    ("sample", (ones(4), 0, 1e39), "temperature must be"),
    ("sample", (ones(4), 0, 1.0, -1), "top_k must be"),
    ("sample", (ones(4), 0, 1.0, 0, np.nan), "top_p must be"),
    ("sample", (ones(4), 0, 1.0, 0, 1.0, np.nan), "min_p must be"),
    ("pack_trits", (ones(4),), "trits must be int8"),
    ("pack_base3", (codes(),), "trits must be int8"),
    ("unpack_trits", (ones(1, dtype=np.uint32), 17), "count must be an integer from 0 to 16"),
    ("unpack_trits", (ones(1, dtype=np.uint8), 4), "words must be uint32"),
    ("unpack_base3", (ones(1, dtype=np.uint8), -1), "count must be an integer from 0 to 5"),
    ("unpack_base3", (codes(1), 5), "packed must be uint8"),
]

NORMAL = np.random.default_rng(0).standard_normal((2, 3, 1100), np.float32)
AT_THE_EDGE = [
    *(("quantize_inputs", (NORMAL[0], group)) for group in (1, 5, 48, 1056, 4096)),
    ("quantize_inputs", (ones(0, 40), 32)),
    ("embed", (matrix(code=-8), np.int32([]))),
    ("embed", (matrix(code=7), [1, 0])),
    ("embed", (matrix(code=7), np.uint64([1, 0]))),
    ("linear", (ones(0, 64), phases(0, -1))),
    ("rope", (ones(0, 4), ones(0, 2, 2))),
    ("hadamard", (ones(0, 64),)),
    ("attention", attending()),
    ("attention", attending(View(np.int64(1), [np.int32(2)]))),
    ("gelu", (NORMAL,)),
    ("gelu", (ones(2, 0),)),
    ("silu_gate", (NORMAL[0, 0], NORMAL[1, 1])),
    ("top_k", (NORMAL, 3)),
    ("top_k", (NORMAL[0, 0, :9], 2**70)),
    ("sample", (NORMAL[0, 0], np.uint64(2**64 - 1), np.float32(1), np.int32(7), 2, 0)),
    ("sample", (NORMAL[0, 0], 2**63, 1.0, 2**70, 1.0, 2.0)),
]


@pytest.fixture(params=["llvm", pytest.param("cuda", marks=needs_halves)])
def kernels(request, monkeypatch):
    if request.param == "cuda":
        StandIn().install(monkeypatch)
    return {**REFERENCE, **get_backend(request.param).kernels}


def test_every_kernel_has_a_case():
    assert {kernel for kernel, _, _ in OUTSIDE} == set(REFERENCE)


@pytest.mark.parametrize(("kernel", "arguments", "message"), OUTSIDE)
def test_a_backend_refuses_in_the_references_words(kernels, kernel, arguments, message):
    with pytest.raises(Error, match=message) as expected:
        REFERENCE[kernel](*arguments)
    with pytest.raises(Error) as got:
        kernels[kernel](*arguments)
    assert str(got.value) == str(expected.value)
    assert "\n" not in str(got.value)


@pytest.mark.parametrize(
    ("kernel", "arguments", "keyword", "value"),
    [
        ("attention", attending(View(2)), "window", -1),
        ("attention", attending(View(2)), "window", 2**40),
        ("attention", attending(View(2)), "scale", np.nan),
        ("rope", (ones(2, 4), ones(2, 2, 3)), "unrotated", -2),
        ("rope", (ones(2, 4), ones(2, 2, 0)), "unrotated", 4),
    ],
)
@pytest.mark.parametrize("backend", ["numpy", "llvm"])
def test_a_keyword_is_checked_too(backend, kernel, arguments, keyword, value):
    with pytest.raises(Error, match=f"{keyword} must be"):
        get_backend(backend).all_kernels[kernel](*arguments, **{keyword: value})


@pytest.mark.parametrize(("kernel", "arguments"), AT_THE_EDGE)
def test_the_edge_of_the_domain_gives_the_references_result(kernels, kernel, arguments):
    got = kernels[kernel](*arguments)
    expected = REFERENCE[kernel](*arguments)
    pairs = zip(got, expected, strict=True) if isinstance(expected, tuple) else [(got, expected)]
    for ours, theirs in pairs:
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_a_layout_that_only_the_reference_covers_is_refused_by_name(kernels):
    wide = matrix(Layout(4, 8, 2048))
    assert REFERENCE["linear"](ones(1, 32), wide).tolist() == [[32, 32]]
    with pytest.raises(Error, match=r"do not cover .*group=2048.*: use the numpy backend"):
        kernels["linear"](ones(1, 32), wide)


@pytest.mark.parametrize(
    "out", [ones(2, 3), halves(2, 4), ones(4, 2).T, np.broadcast_to(ones(2, 4), (2, 4)), [[0.0] * 4] * 2]
)
def test_an_unfit_out_is_refused(out):
    with pytest.raises(Error, match="out must be"):
        get_backend("llvm").kernels["add"](ones(2, 4), ones(4), out=out)
