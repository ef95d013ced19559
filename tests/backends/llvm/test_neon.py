"""Both Arm targets, on emulated CPUs that have just what each needs."""

from contextlib import closing

import pytest
from arm_cpu import ArmCpu, needs_arm_tools

from tritspec.tools.conform.check import check_contract
from tritspec.tools.conform.contracts import CONTRACTS
from tritspec.tools.conform.ngram import check_ngram

pytestmark = [pytest.mark.slow, needs_arm_tools]

CPUS = {"neon": "cortex-a53", "neondot": "cortex-a76"}


@pytest.fixture(scope="module", params=CPUS)
def machine(request, tmp_path_factory):
    with closing(ArmCpu(CPUS[request.param], tmp_path_factory.mktemp("arm"))) as cpu:
        yield request.param, cpu


@pytest.fixture
def backend(machine, monkeypatch):
    name, cpu = machine
    return cpu.backend(name, monkeypatch)


@pytest.mark.parametrize("contract", CONTRACTS, ids=lambda contract: contract.name)
def test_kernel_gives_the_references_bits(backend, contract):
    check_contract(backend, contract, examples=10)


def test_ngram_caches(backend):
    check_ngram(backend, examples=3)
