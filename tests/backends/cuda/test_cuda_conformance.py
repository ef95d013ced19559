"""The conformance kit on the `cuda` backend, with its kernels' threads run in turn on this CPU."""

import pytest
from cupy_stand_in import StandIn, needs_halves

from tritspec.backends.registry import get_backend
from tritspec.tools.conform.suite import CHECKS, run_check

pytestmark = [pytest.mark.slow, needs_halves]

ON_THE_HOST = "top_k", "sample", "ngram"
# A step joins the same code as the single kernels, so a few formats show that it joins them rightly.
STEPS_OF_FORMATS = "steps/weights-q4_0", "steps/weights-q4_k", "steps/weights-f16"
# With the stand-in's small blocks, even a small input takes several rounds, so few need to be large.
LARGE = "large/linear-q4_0", "large/attention-64", "large/quantize_inputs", "large/rms_norm", "large/rope"


def is_worth_its_time(check):
    """An optional format differs from the others only in its unpacking, which its golden vectors cover."""
    if check.stage == "large":
        return check.name in LARGE
    if check.subject.startswith("weights-"):
        return check.name in STEPS_OF_FORMATS
    if check.features and check.subject.startswith(("linear-", "embed-")):
        return check.stage == "vector"
    return check.subject not in ON_THE_HOST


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
        if is_worth_its_time(check)
    ],
)
def test_conforms(backend, check):
    run_check(backend, check, examples=7)
