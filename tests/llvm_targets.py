"""Every LLVM target as this CPU can run it: for real, or at its own widths on portable leaves."""

import pytest

from tritspec.backends.codegen.jit import why_unavailable
from tritspec.backends.codegen.targets import TARGETS, Neon

RUNNABLE = [target for target in TARGETS.values() if not why_unavailable(target)]
EVERY_TARGET = [
    target if target in RUNNABLE else pytest.param(target.emulated(), marks=pytest.mark.slow)
    for target in TARGETS.values()
    if target in RUNNABLE or not isinstance(target, Neon)  # those run for real, under qemu
]


def target_name(target):
    return target.name
