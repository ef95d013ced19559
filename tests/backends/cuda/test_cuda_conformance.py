"""The conformance kit on the `cuda` backend, with its kernels' threads run in a loop on this CPU."""

import pytest
from cupy_stand_in import StandIn, needs_halves

from tritspec.backends.registry import get_backend
from tritspec.tools.conform.suite import CHECKS, run_check

pytestmark = needs_halves

ON_THE_HOST = "top_k", "sample", "ngram"


@pytest.fixture(scope="module")
def backend():
    with pytest.MonkeyPatch.context() as monkeypatch:
        StandIn().install(monkeypatch)
        yield get_backend("cuda")


@pytest.mark.parametrize(
    "check",
    [
        pytest.param(
            check, id=check.name, marks=[pytest.mark.slow] if check.name.startswith("large/") else []
        )
        for check in CHECKS
        if check.subject not in ON_THE_HOST
    ],
)
def test_conforms(backend, check):
    run_check(backend, check, examples=7)
