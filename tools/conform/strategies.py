"""Valid inputs for each kernel, with odd shapes and extreme values.

Hypothesis draws the shapes, a mood and a seed, and NumPy fills the arrays. Drawing every element would
keep the arrays too small to leave a kernel's first vector.
"""

from typing import Any

import ml_dtypes
import numpy as np
from hypothesis import strategies as st
from numpy.typing import NDArray

from ...refimpl.arithmetic import Floats, to_half
from ...refimpl.attention import View
from ...refimpl.weights import LAYOUTS, Layout, LowBit, Matrix, Plane, complex_layout, ternary_layout
from ...refimpl.widely_linear import PARTS, from_signs

Arguments = tuple[Any, ...]

FORMATS: dict[str, Layout | np.dtype[Any]] = {
    **LAYOUTS,
    "two_planes": ternary_layout(64, planes=2),
    "bitnet": ternary_layout(1056, scale_type="float32"),  # a whole row, of several 16-bit runs
    "complex": complex_layout(96, stages=2),
    "two_planes_float": ternary_layout(96, planes=2, scale_type="float32", inputs="float"),
    "complex_float": complex_layout(96, stages=2, inputs="float"),
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
}
HEAD_DIMS = (6, 64, 80)  # under one vector, whole passes, and a pass with a remainder
FINITE_EDGES = (
    0.0,
    -0.0,
    1e-45,
    1e-39,
    2.0**-126,
    6e-8,
    6.1e-5,
    0.5,
    1.0,
    87.5,
    65504.0,
    65520.0,
    1e19,
    3e38,
)

_generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)
_rows = st.integers(1, 14)
_widths = st.integers(1, 150)


@st.composite
def floats(draw: st.DrawFn, *shape: int) -> Floats:
    mood = draw(st.sampled_from(["plain", "ties", "flat", "wide", "tiny", "edges", "not finite"]))
    rng = draw(_generators)
    x = rng.standard_normal(shape)
    if mood == "ties":  # the scale is a whole number, and half of these lie midway between two codes
        x = np.clip(np.rint(x * 200), -254, 254) / 2 * rng.integers(1, 64)
    elif mood == "flat":  # every code is as large as it can be, and of one sign
        x = np.full(shape, x.flat[0])
    elif mood == "wide":
        x *= 10.0 ** rng.uniform(-8, 5, shape)
    elif mood == "tiny":
        x *= 10.0 ** rng.uniform(-44, -35)
    elif mood == "edges":
        x = np.where(rng.random(shape) < 0.3, np.copysign(rng.choice(FINITE_EDGES, shape), x), x)
    elif mood == "not finite":
        x.flat[rng.integers(x.size)] = rng.choice([np.inf, -np.inf, np.nan])
    return x.astype(np.float32)


@st.composite
def integers(draw: st.DrawFn, low: int, high: int, *shape: int) -> NDArray[np.int8]:
    """Random, or all at one end of the range, where sums overflow if they can."""
    low, high = draw(st.sampled_from([(low, high), (low, high), (low, low), (high, high)]))
    return draw(_generators).integers(low, high + 1, shape).astype(np.int8)


@st.composite
def matrices(draw: st.DrawFn, format: Layout | np.dtype[Any]) -> Matrix:
    outputs = draw(st.integers(1, 70))
    if not isinstance(format, Layout):
        weights = draw(floats(outputs, draw(_widths)))
        return to_half(weights) if format == np.float16 else weights.astype(format)

    groups = draw(st.integers(1, 4))
    columns = groups * format.group - (0 if format.sub_group else draw(st.integers(0, format.group - 1)))
    halves = floats(outputs, groups).map(to_half)
    scales: st.SearchStrategy[Any] = halves if format.scale_type == "float16" else floats(outputs, groups)
    if format.kind == "complex":
        signs = st.tuples(*[integers(0, 1, outputs, columns)] * PARTS).map(lambda bits: np.stack(bits) > 0)
        stages = [from_signs(draw(signs)) for _ in range(format.planes // PARTS)]
        return LowBit(format, tuple(Plane(codes, draw(scales)) for stage in stages for codes in stage))

    highest = 2**format.bits - 1 - format.zero if format.kind == "integer" else 1
    codes = integers(-format.zero, highest, outputs, columns)
    small = integers(-128, 127, outputs, columns // format.sub_group) if format.sub_group else st.none()
    planes = st.builds(
        Plane,
        codes=codes.map(lambda trits: trits | 1) if format.kind == "sign" else codes,
        scales=scales,
        sub_scales=small,
        offset_scales=halves if format.offset else st.none(),
        sub_offsets=small if format.offset else st.none(),
    )
    return LowBit(format, tuple(draw(planes) for _ in range(format.planes)))


@st.composite
def embed_arguments(draw: st.DrawFn, format: Layout | np.dtype[Any]) -> Arguments:
    table = draw(matrices(format))
    return table, np.array(
        draw(st.lists(st.integers(0, table.shape[0] - 1), min_size=1, max_size=5)), np.int32
    )


@st.composite
def linear_arguments(draw: st.DrawFn, format: Layout | np.dtype[Any]) -> Arguments:
    matrix = draw(matrices(format))
    return draw(floats(draw(_rows), matrix.shape[1])), matrix


@st.composite
def quantize_inputs_arguments(draw: st.DrawFn) -> Arguments:
    return draw(floats(draw(_rows), draw(st.integers(1, 600)))), draw(st.sampled_from([32, 256]))


@st.composite
def add_arguments(draw: st.DrawFn) -> Arguments:
    shape = draw(_rows), draw(_widths)
    return draw(floats(*shape)), draw(floats(*shape) | floats(shape[1]))


@st.composite
def rms_norm_arguments(draw: st.DrawFn) -> Arguments:
    width = draw(_widths)
    x = draw(floats(draw(_rows), draw(st.integers(1, 3)) * width))
    return x, draw(floats(width)), draw(st.sampled_from([1e-5, 1e-6, 0.0]))


@st.composite
def layer_norm_arguments(draw: st.DrawFn) -> Arguments:
    width = draw(_widths)
    gain, bias = draw(floats(width)), draw(floats(width))
    return draw(floats(draw(_rows), width)), gain, bias, draw(st.sampled_from([1e-5, 1e-12, 0.0]))


@st.composite
def rope_arguments(draw: st.DrawFn) -> Arguments:
    rows, heads, pairs = draw(_rows), draw(st.integers(1, 3)), draw(st.integers(1, 40))
    return draw(floats(rows, heads * 2 * pairs)), draw(floats(rows, 2, pairs))


@st.composite
def gate_arguments(draw: st.DrawFn) -> Arguments:
    shape = draw(_rows), draw(_widths)
    return draw(floats(*shape)), draw(floats(*shape))


@st.composite
def gelu_arguments(draw: st.DrawFn) -> Arguments:
    return (draw(floats(draw(_rows), draw(_widths))),)


@st.composite
def hadamard_arguments(draw: st.DrawFn) -> Arguments:
    return (draw(floats(draw(_rows), draw(st.integers(1, 200) | st.just(128)))),)


@st.composite
def top_k_arguments(draw: st.DrawFn) -> Arguments:
    logits, rng = draw(floats(draw(_rows), draw(st.integers(1, 400)))), draw(_generators)
    banned = rng.random(logits.shape) < draw(st.sampled_from([0, 0.99]))  # so that some must be among the k
    logits[banned] = rng.choice([-np.inf, np.nan], banned.sum())
    return logits, draw(st.integers(1, 10))


@st.composite
def sample_arguments(draw: st.DrawFn) -> Arguments:
    """Often with few distinct logits, so that a filter's edge falls among equals."""
    vocabulary, rng = draw(st.integers(1, 900)), draw(_generators)
    logits = rng.standard_normal(vocabulary, np.float32) * np.float32(
        draw(st.sampled_from([1e-6, 1, 4, 1e30]))
    )
    if draw(st.booleans()):
        logits = np.rint(logits)
    logits[1:][rng.random(vocabulary - 1) < draw(st.sampled_from([0, 0.3, 0.99]))] = -np.inf
    word = draw(st.sampled_from([int(rng.integers(2**64, dtype=np.uint64))] * 4 + [0, 2**64 - 1]))
    temperature = draw(st.sampled_from([0.7, 1.0, 50.0, 1e-40, 0.0]))
    top_k = draw(st.sampled_from([0, 1, 40, vocabulary - 1, 10**6]))
    top_p, min_p = draw(st.sampled_from([1.0, 0.9, 0.5, 0.0])), draw(st.sampled_from([0.0, 0.05, 1.0]))
    return rng.permutation(logits), word, temperature, top_k, top_p, min_p


@st.composite
def views(draw: st.DrawFn, slots: int) -> View:
    """A prefix that is often near the end of the cache, and often has a branch after it."""
    prefix = draw(st.integers(max(0, slots - 8), slots) | st.integers(0, slots))
    if prefix == slots:
        return View(prefix)
    branch = draw(st.sets(st.integers(prefix, slots - 1), min_size=0 if prefix else 1, max_size=5))
    return View(prefix, tuple(sorted(branch)))


@st.composite
def attention_arguments(draw: st.DrawFn, head_dim: int) -> Arguments:
    slots, kv_heads, sharers = draw(st.integers(1, 200)), draw(st.integers(1, 2)), draw(st.integers(1, 5))
    seen = draw(st.lists(views(slots), min_size=1, max_size=5))
    keys, values = (to_half(draw(floats(slots, kv_heads, head_dim))) for _ in range(2))
    return draw(floats(len(seen), kv_heads * sharers * head_dim)), keys, values, seen
