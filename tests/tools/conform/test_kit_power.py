"""A seeded sample of tests/trials/kit_power.py."""

import random

import pytest
from trials.kit_power import attempt
from trials.mutants import ROUND
from trials.mutants.indices import along_axis
from trials.mutants.kernels import operands

from tritspec.tools.conform.suite import first_failure
from tritspec.tools.conform.vectors import BY_NAME

SURVIVOR = 8  # docs/conformance.md explains it


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(ROUND)))
def test_every_mutant_but_the_known_survivor_is_caught(number):
    _, description, complaint = attempt(seed=3, number=number)
    assert (complaint is None) == (number == SURVIVOR), description


@pytest.mark.parametrize("name", ["linear-q4_k", "attention-6", "pack_trits", "rope"])
def test_a_mutant_passes_while_its_fault_is_out_of_reach(name):
    """Otherwise the trial would measure faults of its own."""
    for operand in operands(BY_NAME[name]):
        _, backend, _ = along_axis(
            random.Random(0), BY_NAME[name], operand, "offset", "", lambda i, n: i % 2**31
        )
        assert first_failure(backend, f"contract/{name}", f"calls/{name}", examples=3) is None
