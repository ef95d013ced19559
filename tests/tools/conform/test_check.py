"""The checker passes right kernels, and says how a result differs."""

import re
from pathlib import Path

import numpy as np
import pytest

from tritspec.backends.contract import Backend
from tritspec.backends.registry import get_backend
from tritspec.refimpl.linear import linear
from tritspec.tools.conform.check import assert_same_bits, check_calls, check_contract, check_vector
from tritspec.tools.conform.vectors import BY_NAME, golden_vector


def check(name, kernel, prepare=None, examples=3):
    backend = Backend("candidate", {BY_NAME[name].kernel: kernel}, prepare)
    check_contract(backend, BY_NAME[name], examples)
    check_calls(backend, BY_NAME[name])


@pytest.mark.parametrize("name", BY_NAME)
def test_the_reference_passes(name):
    check(name, BY_NAME[name].reference)


@pytest.mark.parametrize("name", ["rms_norm", "linear-q4_0", "linear-complex_float", "top_k"])
def test_a_kernel_of_the_head_is_tried_with_no_rows(name):
    seen = []
    check_calls(get_backend("llvm"), BY_NAME[name], seen.append)
    assert len(seen[0].arguments[0]) == 0


def test_a_right_kernel_with_out_passes():
    check("add", lambda x, y, out=None: np.add(y, x, out=out), examples=10)


def test_a_kernel_needs_no_signature():
    with pytest.raises(ValueError, match="truth value"):  # from the call, since `max` has no signature
        check_vector(Backend("builtin", {"add": max}), golden_vector(BY_NAME["add"]))


def test_linear_is_checked_on_prepared_matrices():
    check("linear-q8_0", lambda x, box: linear(x, box["matrix"]), lambda matrix: {"matrix": matrix}, 5)


def test_any_nan_equals_any_nan():
    assert_same_bits(np.uint32([0x7FC00000]).view(np.float32), np.uint32([0xFFC00123]).view(np.float32))


@pytest.mark.parametrize(
    ("got", "message"),
    [
        (np.float32([1, -0.0]), r"element \[1\] is .*-0\.0"),
        (np.float32([np.nan, 0]), r"element \[0\] is .*nan"),
        ([1.0, 0.0], "got list, not a NumPy array"),
        (np.float64([1, 0]), r"got float64 \(2,\), not float32 \(2,\)"),
        (np.float32([[1, 0]]), r"got float32 \(1, 2\), not float32 \(2,\)"),
    ],
)
def test_a_difference_is_described(got, message):
    with pytest.raises(AssertionError, match=f"ARITH-1: {message}"):
        assert_same_bits(got, np.float32([1, 0]))


def test_the_manuals_example_runs():
    page = (Path(__file__).parents[3] / "docs" / "conformance.md").read_text("utf-8")
    [example] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(example, {})
