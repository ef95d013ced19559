import pytest
from llvm_targets import EVERY_TARGET, target_name
from unusual_layouts import UNUSUAL, check_kernels

from tritspec.backends.llvm.backend import backend_for
from tritspec.tools.conform.check import check_contract
from tritspec.tools.conform.contracts import CONTRACTS


@pytest.mark.parametrize("contract", CONTRACTS, ids=lambda contract: contract.name)
@pytest.mark.parametrize("target", EVERY_TARGET, ids=target_name)
def test_kernel_gives_the_references_bits(target, contract):
    check_contract(backend_for(target), contract, examples=5)


@pytest.mark.parametrize("name", UNUSUAL)
@pytest.mark.parametrize("target", EVERY_TARGET, ids=target_name)
def test_a_layout_that_no_file_has_gives_the_references_bits(target, name):
    check_kernels(backend_for(target), UNUSUAL[name])
