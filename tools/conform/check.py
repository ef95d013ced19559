"""Hold a backend's kernel to its contract."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from hypothesis import HealthCheck, given, settings
from numpy.typing import NDArray

from ...backends.contract import Backend
from .contracts import Contract
from .strategies import Arguments

GUARD, GUARD_BYTES = 0xA5, 256


def check_contract(backend: Backend, contract: Contract, examples: int = 50) -> None:
    """Raise an AssertionError, with the simplest inputs found, if the kernel and the reference differ."""

    @settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,  # the first example compiles the kernel
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    @given(contract.arguments)
    def check(arguments: Arguments) -> None:
        check_example(backend, contract, arguments)

    with np.errstate(all="ignore"):
        check()


def check_example(backend: Backend, contract: Contract, arguments: Arguments) -> None:
    kernel, expected = backend.kernels[contract.kernel], contract.reference(*arguments)
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            argument.flags.writeable = False  # the decoder goes on using them
    if contract.kernel == "linear" and backend.prepare:
        arguments = arguments[0], backend.prepare(arguments[1])

    if isinstance(expected, tuple):
        for got, part in zip(kernel(*arguments), expected, strict=True):
            assert_same_bits(got, part, contract.clause)
        return
    if "out" in inspect.signature(kernel).parameters:
        with guarded(expected) as out:
            kernel(*arguments, out=out)
        assert_same_bits(out, expected, contract.clause)
    assert_same_bits(kernel(*arguments), expected, contract.clause)


def assert_same_bits(got: NDArray[Any], expected: NDArray[Any], clause: str = "ARITH-1") -> None:
    """Compare bytes, since `==` takes -0 for 0. Any NaN equals any NaN."""
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        raise AssertionError(f"{clause}: got {got.dtype} {got.shape}, not {expected.dtype} {expected.shape}")
    bits = f"u{got.itemsize}"
    differs = (got.view(bits) != expected.view(bits)) & ~(np.isnan(got) & np.isnan(expected))
    if differs.any():
        first = tuple(int(index) for index in np.argwhere(differs)[0])
        raise AssertionError(f"{clause}: element {list(first)} is {got[first]!r}, not {expected[first]!r}")


@contextmanager
def guarded(like: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """An output array that notices a write just outside it."""
    memory = np.full(like.nbytes + 2 * GUARD_BYTES, GUARD, np.uint8)
    yield memory[GUARD_BYTES:-GUARD_BYTES].view(like.dtype).reshape(like.shape)
    if (memory[:GUARD_BYTES] != GUARD).any() or (memory[-GUARD_BYTES:] != GUARD).any():
        raise AssertionError("the kernel wrote outside its output")
