"""The checker passes right kernels, and catches the mistakes that fast ones tend to make."""

from functools import partial

import numpy as np
import pytest
from hypothesis import Phase, settings
from numpy.lib.stride_tricks import as_strided

from tritspec.backends.contract import Backend
from tritspec.refimpl.arithmetic import split, sum_in_order
from tritspec.refimpl.eager import REFERENCE
from tritspec.refimpl.inputs import quantize_inputs
from tritspec.refimpl.linear import linear
from tritspec.refimpl.weights import dequantize
from tritspec.tools.conform.check import assert_same_bits, check_contract
from tritspec.tools.conform.contracts import CONTRACTS

BY_NAME = {contract.name: contract for contract in CONTRACTS}


@pytest.fixture(autouse=True)
def without_shrinking(monkeypatch):
    """Finding a failure is quick, and finding the simplest one takes seconds."""
    monkeypatch.setattr("tritspec.tools.conform.check.settings", partial(settings, phases=[Phase.generate]))


def check(name, kernel, prepare=None, examples=200):
    contract = BY_NAME[name]
    check_contract(Backend("candidate", {contract.kernel: kernel}, prepare), contract, examples)


def drops_the_tail(x, matrix):
    x = x.copy()
    x[:, max(32, x.shape[1] // 32 * 32) :] = 0
    return linear(x, matrix)


def sums_backwards(x, matrix):
    return linear(x[:, ::-1], matrix[:, ::-1])


def fuses_multiply_and_add(x, matrix):
    y = np.zeros((len(x), len(matrix)), np.float32)
    for inputs, weights in zip(x.T, matrix.T, strict=True):
        y = (y + np.outer(inputs.astype(np.float64), weights)).astype(np.float32)
    return y


def sums_squares_in_index_order(x, gain, epsilon):
    runs = split(x, len(gain))
    mean_square = sum_in_order(np.moveaxis(runs * runs, -1, 0)) / len(gain)
    return (runs * (1 / np.sqrt(mean_square + epsilon))[..., None] * gain).reshape(x.shape)


def gives_negative_zero(table, tokens):
    values = dequantize(table[tokens])
    return np.where(values == 0, np.float32(-0.0), values)


def flushes_subnormals(x, y):
    return np.where(np.abs(x + y) < 2.0**-126, 0 * (x + y), x + y)


def rounds_ties_up(x, group):
    scales = quantize_inputs(x, group)[1]
    codes = np.floor((split(x, group) / scales[..., None]).astype(np.float64) + 0.5)
    return np.nan_to_num(codes).astype(np.int8), scales


def gives_ties_to_the_highest_id(logits, k):
    return logits.shape[1] - 1 - REFERENCE["top_k"](logits[:, ::-1], k)


def ignores_the_branch(queries, keys, values, views):
    views = [view._replace(prefix=len(view.slots()), branch=()) for view in views]
    return REFERENCE["attention"](queries, keys, values, views)


def skips_the_last_element(x, y, out):
    out.flat[:-1] = (x + y).flat[:-1]
    return out


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("linear-q4_0", drops_the_tail),
        ("linear-f32", sums_backwards),
        ("linear-f32", fuses_multiply_and_add),
        ("rms_norm", sums_squares_in_index_order),
        ("embed-q4_0", gives_negative_zero),
        ("add", flushes_subnormals),
        ("add", skips_the_last_element),
        ("quantize_inputs", rounds_ties_up),
        ("top_k", gives_ties_to_the_highest_id),
        ("attention-6", ignores_the_branch),
    ],
)
def test_a_subtly_wrong_kernel_fails_under_its_clause(name, kernel):
    with pytest.raises(AssertionError, match=rf"{BY_NAME[name].clause}: element \["):
        check(name, kernel)


@pytest.mark.parametrize("direction", [1, -1])
def test_a_write_just_outside_out_fails(direction):
    def add(x, y, out):
        np.add(x, y, out=out)
        as_strided(out.reshape(-1)[::direction], (out.size + 1,))[-1] = 0
        return out

    with pytest.raises(AssertionError, match="wrote outside its output"):
        check("add", add)


@pytest.mark.parametrize("name", BY_NAME)
def test_the_reference_passes(name):
    check(name, BY_NAME[name].reference, examples=3)


def test_a_right_kernel_with_out_passes():
    check("add", lambda x, y, out=None: np.add(y, x, out=out), examples=10)


def test_linear_is_checked_on_prepared_matrices():
    check("linear-q8_0", lambda x, box: linear(x, box["matrix"]), lambda matrix: {"matrix": matrix}, 5)


def test_any_nan_equals_any_nan():
    assert_same_bits(np.uint32([0x7FC00000]).view(np.float32), np.uint32([0xFFC00123]).view(np.float32))


@pytest.mark.parametrize(
    ("got", "message"),
    [
        (np.float32([1, -0.0]), r"element \[1\] is .*-0\.0"),
        (np.float32([np.nan, 0]), r"element \[0\] is .*nan"),
        (np.float64([1, 0]), r"got float64 \(2,\), not float32 \(2,\)"),
        (np.float32([[1, 0]]), r"got float32 \(1, 2\), not float32 \(2,\)"),
    ],
)
def test_a_difference_is_described(got, message):
    with pytest.raises(AssertionError, match=f"ARITH-1: {message}"):
        assert_same_bits(got, np.float32([1, 0]))
