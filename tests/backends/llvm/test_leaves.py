"""The half conversions on every input that matters, and the standalone kernels' checks."""

import numpy as np
import pytest
from llvm_targets import RUNNABLE, target_name

from tritspec.backends.codegen.arithmetic import to_half
from tritspec.backends.codegen.call import Call, FloatPointer, HalfPointer, Int
from tritspec.backends.codegen.jit import bind
from tritspec.refimpl import arithmetic
from tritspec.tools.conform.compare import assert_same_bits

HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16)


def emit_widen(k, halves: HalfPointer, out: FloatPointer, size: Int):
    with k.loop(size, step=8) as i:
        out[i] = k.target.from_half((halves + i).load(8))


def emit_narrow(k, floats: FloatPointer, out: HalfPointer, size: Int):
    with k.loop(size, step=8) as i:
        out[i] = to_half(k, (floats + i).load(8))


@pytest.mark.parametrize("target", RUNNABLE, ids=target_name)
def test_every_half_widens_exactly(target):
    out = np.empty(len(HALVES), np.float32)
    bind(target, Call(emit_widen, HALVES, out, len(out)))()
    assert_same_bits(out, HALVES.astype(np.float32))


@pytest.mark.parametrize("target", RUNNABLE, ids=target_name)
def test_floats_at_and_beside_every_midpoint_round_as_in_the_reference(target):
    with np.errstate(all="ignore"):
        exact = HALVES.astype(np.float32)
        midpoints = (exact + np.roll(exact, 1)) / 2
        floats = np.concatenate(
            [exact, midpoints, np.nextafter(midpoints, np.inf), np.nextafter(midpoints, -np.inf)]
        )
        out = np.empty(len(floats), np.float16)
        bind(target, Call(emit_narrow, floats, out, len(out)))()
        assert_same_bits(out, arithmetic.to_half(floats))
