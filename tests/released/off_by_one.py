"""A backend with a fault in three kernels, whose failures are the samples of the replay file."""

from tritspec.backends.contract import Backend
from tritspec.refimpl.eager import REFERENCE

FAILING = "linear-q4_k", "attention-6", "sample"


def backend():
    names = [contract.partition("-")[0] for contract in FAILING]
    return Backend(
        "off_by_one", {name: lambda *given, name=name: REFERENCE[name](*given) + 1 for name in names}
    )
