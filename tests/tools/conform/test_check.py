"""The checker passes right kernels, and says how a result differs."""

import re
from pathlib import Path

import numpy as np
import pytest

from tritspec.backends.contract import Backend
from tritspec.refimpl.linear import linear
from tritspec.tools.conform.calls import check_calls
from tritspec.tools.conform.check import check_contract, check_vector
from tritspec.tools.conform.compare import assert_same_bits
from tritspec.tools.conform.suite import matching, run_check
from tritspec.tools.conform.vectors import BY_NAME, golden_vector


def check(name, kernel, prepare=None, examples=3):
    backend = Backend("candidate", {BY_NAME[name].kernel: kernel}, prepare)
    check_contract(backend, BY_NAME[name], examples)
    check_calls(backend, BY_NAME[name], examples)


@pytest.mark.slow
@pytest.mark.parametrize("name", BY_NAME)
def test_the_reference_passes(name):
    check(name, BY_NAME[name].reference)


@pytest.mark.parametrize("name", ["rms_norm", "linear-q4_0", "linear-complex_float", "top_k"])
def test_a_kernel_of_the_head_is_tried_with_no_rows(name):
    rows = []

    def kernel(first, *rest):
        rows.append(len(first))
        return BY_NAME[name].reference(first, *rest)

    check(name, kernel)
    assert 0 in rows


def test_a_format_that_is_handed_back_is_unsupported_and_still_compared():
    def only_dense(x, matrix):
        if not isinstance(matrix, np.ndarray):
            return linear(x, matrix)
        return sum((np.outer(*pair) for pair in zip(x.T, matrix.T, strict=True)), np.float32(0))

    def status(kernel, name):
        return run_check(Backend("candidate", {"linear": kernel}), *matching(name), examples=3).status

    for stage in "contract", "calls", "vector":
        assert status(only_dense, f"{stage}/linear-f32") == "pass"
        assert status(only_dense, f"{stage}/linear-q4_0") == "unsupported"
    assert status(linear, "model/llama") == "unsupported"
    with pytest.raises(AssertionError, match="LINEAR-1: element"):
        status(lambda x, matrix: -linear(x, matrix), "vector/linear-q4_0")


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
        (np.float32([2, 3]), ".*; 2 of 2 elements differ, in columns 0-1"),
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
