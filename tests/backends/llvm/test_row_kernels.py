"""The row kernels of gates and routers, at the sizes where their loops have an edge."""

import numpy as np
import pytest
from llvm_targets import EVERY_TARGET, RUNNABLE, target_name

from tritspec.backends.llvm.standalone import SingleKernels
from tritspec.refimpl.operations import REFERENCE
from tritspec.tools.conform.compare import assert_same_bits


def floats(*shape):
    return np.random.default_rng(shape).normal(0, 8, shape).astype(np.float32)


SCORES = floats(5, 40)
SCORES[1] = np.nan
SCORES[2, 3:] = np.nan
SCORES[3, ::2] = np.inf
CHOSEN = REFERENCE["top_k"](SCORES, 32)

CASES = [
    ("product", floats(3, 70), floats(70)),
    ("product", floats(3, 70), floats(3, 70)[::-1]),
    ("sigmoid", SCORES),
    ("silu", SCORES),
    ("softplus", SCORES),
    ("clamped_gate", SCORES, SCORES[::-1], 7.0, 1.702),
    ("columns", floats(3, 100), 7, 98),
    ("concatenate", floats(3, 37), floats(3, 66)),
    ("top_k", SCORES, 32),
    ("top_k", SCORES, 2),
    ("routing_weights", SCORES, CHOSEN, True, 0.0),
    ("routing_weights", SCORES, CHOSEN[:, :3], False, 1e-6),
    ("expert_rows", floats(40 * 35), CHOSEN, 40),
    ("expert_rows", floats(40), CHOSEN[:, :2], 40),
    ("weighted_sum", floats(3, 4 * 70), floats(3, 4)),
    ("weighted_sum", -np.zeros((2, 5), np.float32), np.ones((2, 1), np.float32)),
]


@pytest.mark.parametrize("target", EVERY_TARGET, ids=target_name)
def test_each_kernel_gives_the_references_bits(target):
    kernels = SingleKernels(target, threads=3).kernels()
    for name, *arguments in CASES:
        with np.errstate(all="ignore"):
            expected = REFERENCE[name](*arguments)
        assert_same_bits(kernels[name](*arguments), expected)


@pytest.mark.parametrize("points", [64, 128, 1024])
def test_a_lone_rows_hadamard_transform_is_cut_between_its_runs(points):
    x = floats(1, 3 * points + 70)
    hadamard = SingleKernels(RUNNABLE[0], threads=3).kernels()["hadamard"]
    assert_same_bits(hadamard(x, points=points), REFERENCE["hadamard"](x, points=points))
