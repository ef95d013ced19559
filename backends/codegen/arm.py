"""What a 64-bit Arm CPU can do. LLVM's own list leaves out the dot product, so the system is asked."""

import ctypes
import sys
from pathlib import Path

_WINDOWS_DOT_PRODUCT = 43  # PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE


def arm_features() -> dict[str, bool]:
    """By LLVM's names. Every system that Python runs on requires NEON."""
    if sys.platform == "darwin":
        dot_product = _sysctl(b"hw.optional.arm.FEAT_DotProd") == 1
    elif sys.platform == "win32":
        dot_product = bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(_WINDOWS_DOT_PRODUCT))
    else:
        dot_product = every_core_has("asimddp")
    return {"neon": True, "dotprod": dot_product}


def every_core_has(feature: str, cpuinfo: Path = Path("/proc/cpuinfo")) -> bool:
    """A thread may be moved to any core, and cores may be of different designs."""
    try:
        lines = cpuinfo.read_text(errors="replace").splitlines()
    except OSError:
        return False
    cores = [line.split() for line in lines if line.startswith("Features")]
    return bool(cores) and all(feature in core for core in cores)


def _sysctl(name: bytes) -> int:
    """0 if the system does not know the name."""
    value, size = ctypes.c_int32(0), ctypes.c_size_t(4)
    ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value
