"""How many threads this process can keep busy."""

import os
import platform
from pathlib import Path

import psutil

from ..refimpl.errors import Error

MAX_THREADS = 1024


def default_threads() -> int:
    """TRITSPEC_THREADS, or else the least of the physical cores, the affinity mask and the CPU quota."""
    if asked := os.environ.get("TRITSPEC_THREADS"):
        if not (asked.isdecimal() and 1 <= int(asked) <= MAX_THREADS):
            raise Error(f"TRITSPEC_THREADS must be a whole number from 1 to {MAX_THREADS}, not {asked!r}")
        return int(asked)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(
        (limit for limit in (psutil.cpu_count(logical=False), allowed, cpu_quota()) if limit), default=1
    )


def cpu_quota(root: Path = Path("/")) -> int | None:
    """The whole CPUs that Linux's control groups allow, or None where they set no limit."""
    mount = root / "sys/fs/cgroup"
    limits = [_words(mount / "cpu/cpu.cfs_quota_us") + _words(mount / "cpu/cpu.cfs_period_us")]  # version 1
    own = next((line[3:] for line in _words(root / "proc/self/cgroup") if line.startswith("0::")), "/")
    group = Path(own.lstrip("/"))
    limits += [_words(mount / folder / "cpu.max") for folder in (group, *group.parents)]  # version 2
    quotas = [int(limit[0]) // int(limit[1]) for limit in limits if len(limit) == 2 and limit[0].isdecimal()]
    return max(1, min(quotas)) if quotas else None


def cpu_name() -> str:
    for line in _text(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
