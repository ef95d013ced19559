"""Every LLVM target as this CPU can run it: for real, or at its own widths on portable leaves."""

import pytest

from tritspec.backends.codegen.jit import why_unavailable
from tritspec.backends.codegen.targets import TARGETS, Neon

RUNNABLE = [target for target in TARGETS.values() if not why_unavailable(target)]
EMULATED = [
    target.emulated()
    for target in TARGETS.values()
    if target not in RUNNABLE and not isinstance(target, Neon)  # those run for real, under qemu
]
# Each target compiles every kernel anew, so the quick tests take only the one that this CPU uses.
EVERY_TARGET = [
    RUNNABLE[0],
    *(pytest.param(target, marks=pytest.mark.slow) for target in RUNNABLE[1:] + EMULATED),
]


def target_name(target):
    return target.name


# Each differs from another layout only in its constants, so it is not compiled again for every target.
VARIANTS = ("iq4_nl", "iq3_s", "iq3_xxs", "iq2_xxs", "iq1_m", "iq1_s")


def is_variant(contract):
    """The experts' product shares `linear`'s tiles, so one format tries its own code on every target."""
    if contract.name.startswith("expert_linear"):
        return contract.variant != "q4_0"
    return contract.variant in VARIANTS


def is_product(contract):
    """Only these kernels differ between a target with a dot product and the same one without."""
    return contract.kernel in ("linear", "expert_linear")
