from itertools import product

import pytest
from llvm_targets import EMULATED, RUNNABLE, is_product, is_variant, target_name
from unusual_layouts import UNUSUAL, check_kernels

from tritspec.backends.llvm.backend import backend_for
from tritspec.tools.conform.check import check_contract
from tritspec.tools.conform.contracts import CONTRACTS
from tritspec.tools.conform.vectors import BY_NAME

SAMPLE = (
    *("linear-q4_0", "linear-q4_k", "linear-q8_0", "linear-bitnet", "expert_linear-q4_0"),
    *("attention-64", "rms_norm", "rope", "delta_rule", "top_k", "sample"),
)


def cases():
    """The default target gets only a sample, since CI runs the whole conformance kit on it."""
    best, *others = RUNNABLE + EMULATED
    for name in SAMPLE:
        yield pytest.param(best, BY_NAME[name], id=f"{best.name}-{name}")
    for target, contract in product(others, CONTRACTS):
        is_as_on_avx2 = target.name.startswith("avxvnni") and not is_product(contract)
        if not (is_variant(contract) or is_as_on_avx2):
            yield pytest.param(target, contract, marks=pytest.mark.slow, id=f"{target.name}-{contract.name}")


@pytest.mark.parametrize(("target", "contract"), list(cases()))
def test_kernel_gives_the_references_bits(target, contract):
    check_contract(backend_for(target), contract, examples=5)


@pytest.mark.slow
@pytest.mark.parametrize("name", UNUSUAL)
@pytest.mark.parametrize("target", RUNNABLE, ids=target_name)
def test_a_layout_that_no_file_has_gives_the_references_bits(target, name):
    check_kernels(backend_for(target), UNUSUAL[name])
