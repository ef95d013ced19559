"""Hold a backend's kernel to its contract."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis.stateful import RuleBasedStateMachine, run_state_machine_as_test
from numpy.typing import NDArray

from ...backends.contract import Backend
from ...refimpl.weights import LowBit
from .contracts import Contract
from .strategies import Arguments
from .vectors import Vector, as_results, golden_vector, reference_vector

EXAMPLES = 50
GUARD, GUARD_BYTES = 0xA5, 256
# The kernels of a head, in a step that wants no logits (spec BACKEND-2).
TAKE_NO_ROWS = ("rms_norm", "layer_norm", "gelu", "add", "linear", "top_k")

Watch = Callable[[Vector | None], None]  # told as each example starts, with its call if it is a single one


def unwatched(vector: Vector | None) -> None:
    """The `Watch` of a caller who does not outlive a crash."""


def _effort(examples: int, shrink: bool) -> settings:
    """Hypothesis's settings for a search that goes the same way each time."""
    return settings(
        max_examples=examples,
        stateful_step_count=20,
        phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
        derandomize=True,
        database=None,
        deadline=None,  # the first example compiles the kernels
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
        print_blob=False,
    )


def check_contract(
    backend: Backend,
    contract: Contract,
    examples: int = EXAMPLES,
    shrink: bool = True,
    watch: Watch = unwatched,
) -> None:
    """Raise an AssertionError if the kernel and the reference differ. `watch` sees the simplest case last."""

    @_effort(examples, shrink)
    @given(contract.arguments)
    def check(arguments: Arguments) -> None:
        check_vector(backend, reference_vector(contract, arguments), watch)

    with np.errstate(all="ignore"):
        check()


def check_machine(
    make: Callable[[], RuleBasedStateMachine], examples: int, shrink: bool, watch: Watch
) -> None:
    def start() -> RuleBasedStateMachine:
        watch(None)
        return make()

    run_state_machine_as_test(start, settings=_effort(examples, shrink))  # type: ignore[arg-type]


def check_vector(backend: Backend, vector: Vector, watch: Watch = unwatched) -> None:
    """Make one call, and before it one with a guarded `out` if the kernel takes that."""
    watch(vector)
    if len(vector.results) == 1 and _takes_out(backend.kernels[vector.contract.kernel]):
        with guarded(vector.results[0]) as out:
            _call(backend, vector, out=out)
        assert_results(out, vector)
    assert_results(_call(backend, vector), vector)


def _takes_out(kernel: Callable[..., Any]) -> bool:
    try:
        return "out" in inspect.signature(kernel).parameters
    except ValueError:  # a function from a C extension may have no signature
        return False


def check_calls(backend: Backend, contract: Contract, watch: Watch = unwatched) -> None:
    """Call the kernel in each way that the decoder may (spec BACKEND-2)."""
    golden = golden_vector(contract)
    first, *rest = golden.arguments
    if contract.kernel in TAKE_NO_ROWS:
        others = [rest[0][0]] if contract.kernel == "add" else rest  # a head adds only biases
        check_vector(backend, reference_vector(contract, (first[:0], *others)), watch)

    watch(None)  # a file would not keep the strides
    strided = Vector(contract, tuple(map(_strided, golden.arguments)), golden.results)
    assert_results(_call(backend, strided), golden, "BACKEND-2: with arguments that are not contiguous")

    earlier = _call(backend, golden)
    _call(backend, reference_vector(contract, (first[::-1], *rest)))
    assert_results(earlier, golden, "BACKEND-2: after a later call")


def _strided(argument: Any) -> Any:
    return np.stack([argument] * 2, axis=-1)[..., 0] if isinstance(argument, np.ndarray) else argument


def prepared_arguments(backend: Backend, vector: Vector) -> Arguments:
    if vector.contract.kernel == "linear" and backend.prepare:
        return vector.arguments[0], backend.prepare(vector.arguments[1])
    return vector.arguments


def _call(backend: Backend, vector: Vector, **keywords: Any) -> Any:
    before = copy.deepcopy(vector.arguments)  # native code takes no notice of a read-only flag
    with np.errstate(all="ignore"):
        result = backend.kernels[vector.contract.kernel](*prepared_arguments(backend, vector), **keywords)
    for (name, now), then in zip(vector.named_arguments.items(), before, strict=True):
        if _bytes(now) != _bytes(then):
            raise AssertionError(f"BACKEND-2: the kernel changed its argument {name}")
    return result


def _bytes(argument: Any) -> object:
    if isinstance(argument, LowBit):
        return [_bytes(part) for plane in argument.planes for part in vars(plane).values()]
    return argument.tobytes() if isinstance(argument, np.ndarray) else argument


def assert_results(got: Any, vector: Vector, clause: str = "") -> None:
    clause, results = clause or vector.contract.clause, as_results(got)
    if len(results) != len(vector.results):
        raise AssertionError(f"{clause}: got {len(results)} results, not {len(vector.results)}")
    for result, expected in zip(results, vector.results, strict=True):
        assert_same_bits(result, expected, clause)


def assert_same_bits(got: object, expected: NDArray[Any], clause: str = "ARITH-1") -> None:
    """Compare bytes, since `==` takes -0 for 0. Any NaN equals any NaN."""
    if not isinstance(got, np.ndarray):
        raise AssertionError(f"{clause}: got {type(got).__name__}, not a NumPy array")
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        raise AssertionError(f"{clause}: got {got.dtype} {got.shape}, not {expected.dtype} {expected.shape}")
    bits = f"u{got.itemsize}"
    differs = (got.view(bits) != expected.view(bits)) & ~(np.isnan(got) & np.isnan(expected))
    if differs.any():
        first = tuple(int(index) for index in np.argwhere(differs)[0])
        ours, theirs = (f"{side[first]!s} ({side[first].view(bits):#x})" for side in (got, expected))
        raise AssertionError(f"{clause}: element {list(first)} is {ours}, not {theirs}")


@contextmanager
def guarded(like: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """An output array that notices a write just outside it."""
    memory = np.full(like.nbytes + 2 * GUARD_BYTES, GUARD, np.uint8)
    yield memory[GUARD_BYTES:-GUARD_BYTES].view(like.dtype).reshape(like.shape)
    if (memory[:GUARD_BYTES] != GUARD).any() or (memory[-GUARD_BYTES:] != GUARD).any():
        raise AssertionError("BACKEND-2: the kernel wrote outside its output")
