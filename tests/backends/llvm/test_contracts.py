import pytest
from llvm_targets import EMULATED, RUNNABLE, is_product, is_variant, target_name
from unusual_layouts import UNUSUAL, check_kernels

from tritspec.backends.llvm.backend import backend_for
from tritspec.tools.conform.check import check_contract
from tritspec.tools.conform.contracts import CONTRACTS


def cases():
    for target in RUNNABLE + EMULATED:
        is_best = target is RUNNABLE[0]
        marks = () if is_best else pytest.mark.slow
        for contract in CONTRACTS:
            is_as_on_avx2 = target.name.startswith("avxvnni") and not is_product(contract)
            if is_best or not (is_variant(contract) or is_as_on_avx2):
                yield pytest.param(target, contract, marks=marks, id=f"{target.name}-{contract.name}")


@pytest.mark.parametrize(("target", "contract"), list(cases()))
def test_kernel_gives_the_references_bits(target, contract):
    check_contract(backend_for(target), contract, examples=5)


@pytest.mark.parametrize("name", UNUSUAL)
@pytest.mark.parametrize("target", RUNNABLE, ids=target_name)
def test_a_layout_that_no_file_has_gives_the_references_bits(target, name):
    check_kernels(backend_for(target), UNUSUAL[name])
