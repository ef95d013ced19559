"""Every LLVM target as this CPU can run it: for real, or at its own widths on portable leaves."""

from tritspec.backends.llvm.jit import why_unavailable
from tritspec.backends.llvm.targets import TARGETS

RUNNABLE = [target for target in TARGETS.values() if not why_unavailable(target)]
EVERY_TARGET = [target.emulated() if why_unavailable(target) else target for target in TARGETS.values()]


def target_name(target):
    return target.name
