"""The recurrent kernels alone, where their own design has edges that the conformance kit does not know."""

import numpy as np
import pytest
from llvm_targets import EVERY_TARGET, target_name

from tritspec.backends.llvm.standalone import SingleKernels
from tritspec.backends.llvm.state.layout import STRIP
from tritspec.backends.llvm.state.walk import Version, _depth_first
from tritspec.refimpl.recurrence import delta_rule
from tritspec.tools.conform.compare import assert_same_bits

KEY_DIM = 4


@pytest.mark.parametrize("target", EVERY_TARGET, ids=target_name)
def test_a_tiny_decay_is_dropped_only_where_no_bit_shows_it(target):
    """Each head has its own magnitudes, on either side of every bound that the shortcut checks."""
    heads = 4000
    random = np.random.default_rng(0)

    def floats(exponents, *shape):
        scales = 2.0 ** random.choice(exponents, (heads, *[1] * len(shape)))
        signs = random.choice([-1, 1], (heads, *shape))
        return (scales * signs * random.uniform(1, 2, (heads, *shape))).astype(np.float32)

    memory = floats([-10, 9, 9, 30, 100], KEY_DIM, STRIP)
    queries = floats([0], KEY_DIM)
    keys = floats([-200, -50, -25, -25, -3, 0, 40], KEY_DIM)
    values = floats([-200, -70, -40, -38, 0], STRIP)
    rates = floats([-200, -38, 0, 2, 40])
    log_decays = random.choice([-100, -80, -69.4, -69.2, -50], heads).astype(np.float32)
    rows = [each.reshape(1, -1) for each in (queries, keys, values, log_decays, rates)]

    with np.errstate(all="ignore"):
        expected = delta_rule(memory, *rows, False)
    for got, wanted in zip(SingleKernels(target).delta_rule(memory, *rows, False), expected, strict=True):
        assert_same_bits(got, wanted)


@pytest.mark.parametrize(
    "parent_of", [lambda row: row // 2, lambda row: row - 1 - row % 2], ids=["full", "comb"]
)
def test_no_tree_needs_more_levels_of_scratch_than_are_planned(parent_of):
    versions = [Version(block=np.zeros(1, np.float32))]
    for row in range(1, 129):
        versions.append(Version(parent=versions[max(0, parent_of(row))]))
    levels = dict(_depth_first(versions[1:]))
    assert levels.keys() == set(versions)
    assert max(levels.values()) < (128).bit_length()
