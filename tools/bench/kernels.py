"""Times every kernel on every backend: pytest --pyargs tritspec.tools.bench.kernels"""

from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import pytest
from numpy.typing import NDArray

from ...backends.contract import Backend
from ...backends.llvm.runtime.bandwidth import BandwidthMeter
from ...backends.registry import backend_names, get_backend
from ...refimpl.errors import Error
from ...refimpl.operations import REFERENCE
from ..conform.check import assert_results, prepared_arguments
from ..conform.vectors import BY_NAME
from .harness.cases import CASES, Case, case_vector, work

EVICTION_BYTES = 1 << 29  # more than any last-level cache that one core fills


def _available() -> dict[str, Backend]:
    backends = {"numpy": Backend("numpy", REFERENCE)}
    for name in backend_names():
        if name not in ("numpy", "llvm"):  # the second is another name for one of its targets
            with suppress(Error):
                backends[name] = get_backend(name)
    return backends


BACKENDS = _available()


@cache
def _bandwidth() -> float:
    """Measure the bytes a second that one thread reads, since single kernels run on one."""
    meter = BandwidthMeter(threads=1)
    return max(meter.measure() for _ in range(3))


@cache
def _ballast() -> NDArray[np.int64]:
    return np.ones(EVICTION_BYTES // 8, np.int64)


def _evict() -> None:
    """Empty the CPU's caches. A model reads each weight once a step, so it never finds one there."""
    _ballast().max()


@pytest.mark.parametrize(
    ("case", "backend"),
    [
        pytest.param(case, name, id=f"{case.name}-{name}")
        for case in CASES
        for name, backend in BACKENDS.items()
        if BY_NAME[case.contract].kernel in backend.kernels
        and BY_NAME[case.contract].features <= set(backend.supports)
    ],
)
def test_kernel(benchmark: Any, pytestconfig: pytest.Config, case: Case, backend: str) -> None:
    vector = case_vector(case)
    kernel = BACKENDS[backend].kernels[vector.contract.kernel]
    call = partial(vector.contract.call, kernel, prepared_arguments(BACKENDS[backend], vector))
    assert_results(call(), vector)  # which also compiles it

    benchmark.group = case.name
    rounds = pytestconfig.getoption("benchmark_min_rounds")
    benchmark.pedantic(call, setup=_evict if case.size == "full" else None, rounds=rounds)
    if not benchmark.disabled:
        counts = work(vector)
        seconds = benchmark.stats["median"]
        benchmark.extra_info.update(
            counts,
            case=case.name,
            contract=case.contract,
            rows=case.rows,
            backend=backend,
            seconds=seconds,
            gb_per_second=counts["bytes"] / seconds / 1e9,
            read_bandwidth=_bandwidth(),
            bandwidth_share=counts["bytes"] / seconds / _bandwidth(),
        )
