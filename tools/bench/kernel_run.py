"""Run the pytest-benchmark suite in this process, and collect its figures."""

import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec
from typing import Any

from ...refimpl.errors import Error

_SUITE = f"{__package__}.kernels"
# The settings of whatever project is in the current folder, or holds the package, do not apply.
_ISOLATED = "-c", os.devnull, f"--rootdir={os.path.dirname(__file__)}", "--noconftest", "-pno:cacheprovider"
_BRIEF = "-q", "--tb=short", "--benchmark-columns=median,min,iqr,rounds", "--disable-warnings"

Figures = dict[str, Any]  # the `extra_info` of one benchmark


def require(module: str, extra: str) -> None:
    if not find_spec(module):
        raise Error(f"this needs {module.replace('_', '-')}: pip install 'tritspec[{extra}]'")


def time_kernels(backend: str | None, pytest_arguments: Sequence[str]) -> list[Figures]:
    """With no backend, all that run here. pytest's own report goes to standard error."""
    require("pytest_benchmark", "test")
    import pytest
    from pytest_benchmark.session import PerformanceRegression

    collector = _Collector(backend)
    try:
        with redirect_stdout(sys.stderr):
            status = pytest.main([*_ISOLATED, *_BRIEF, "--pyargs", _SUITE, *pytest_arguments], [collector])
    except PerformanceRegression:
        raise Error("a kernel is slower than --benchmark-compare-fail allows: see the report above") from None
    if status == pytest.ExitCode.INTERRUPTED:
        raise KeyboardInterrupt
    if status == pytest.ExitCode.NO_TESTS_COLLECTED:
        raise Error("no benchmark matches: `-- --collect-only` lists them")
    if status != pytest.ExitCode.OK:
        raise Error("the benchmarks failed: see pytest's report above")
    return collector.figures


class _Collector:
    """A pytest plugin."""

    def __init__(self, backend: str | None) -> None:
        self._backend = backend
        self.figures: list[Figures] = []

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = [item for item in items if self._backend in (None, item.callspec.params["backend"])]

    def pytest_runtest_teardown(self, item: Any) -> None:
        if (benchmark := item.funcargs.get("benchmark")) and benchmark.extra_info:
            self.figures.append(benchmark.extra_info)
