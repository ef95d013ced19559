import pytest
from llvm_targets import EVERY_TARGET, RUNNABLE, target_name
from unusual_layouts import UNUSUAL, check_kernels

from tritspec.backends.llvm.backend import backend_for
from tritspec.tools.conform.check import check_contract
from tritspec.tools.conform.contracts import CONTRACTS

# Each differs from another layout only in its constants, so it is not compiled again for every target.
VARIANTS = ("iq4_nl", "iq3_s", "iq3_xxs", "iq2_xxs", "iq1_m", "iq1_s")


def is_variant(contract):
    """The experts' product shares `linear`'s tiles, so one format tries its own code on every target."""
    if contract.name.startswith("expert_linear"):
        return contract.variant != "q4_0"
    return contract.variant in VARIANTS


def contract_name(contract):
    return contract.name


@pytest.mark.parametrize("contract", [c for c in CONTRACTS if not is_variant(c)], ids=contract_name)
@pytest.mark.parametrize("target", EVERY_TARGET, ids=target_name)
def test_kernel_gives_the_references_bits(target, contract):
    check_contract(backend_for(target), contract, examples=5)


@pytest.mark.parametrize("contract", [c for c in CONTRACTS if is_variant(c)], ids=contract_name)
def test_a_variant_gives_the_references_bits(contract):
    check_contract(backend_for(RUNNABLE[0]), contract, examples=5)


@pytest.mark.parametrize("name", UNUSUAL)
@pytest.mark.parametrize("target", RUNNABLE, ids=target_name)
def test_a_layout_that_no_file_has_gives_the_references_bits(target, name):
    check_kernels(backend_for(target), UNUSUAL[name])
