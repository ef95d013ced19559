"""Spreads pages over the memory nodes of a Linux machine that has several.

Linux puts a page on the node of the thread that touches it first. A model that one thread fills would then be
read through one node's memory channels alone.
"""

import ctypes
import platform
from contextlib import suppress
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ..cpu import count_cores, read_list

_MBIND = {"x86_64": 237, "aarch64": 235}  # the system call's number, since only libnuma wraps it
_MPOL_INTERLEAVE = 3


def nodes_to_share(threads: int, cpus: set[int], root: Path = Path("/")) -> set[int]:
    """Find the memory nodes of these CPUs, or none if the placement of pages is best left alone.

    It is left to a user who has set a policy, as `numactl` does, and to Linux if one node has cores for all
    the threads.
    """
    folder = root / "sys/devices/system/node"
    nodes = read_list(folder / "has_memory")
    if len(nodes) < 2 or not _has_default_policy(root):
        return set()
    cores = {node: count_cores(cpus & read_list(folder / f"node{node}/cpulist"), root) for node in nodes}
    used = {node for node in nodes if cores[node]}
    return used if len(used) > 1 and threads > max(cores.values()) else set()


def _has_default_policy(root: Path) -> bool:
    """The first mapping is the interpreter's own, which shows the policy of the whole process."""
    with suppress(OSError), (root / "proc/self/numa_maps").open("rb") as mappings:
        return mappings.readline().split()[1:2] == [b"default"]
    return False


def interleave(reserved: NDArray[Any], nodes: set[int]) -> bool:
    """Have the untouched pages of a `reserve` go to these nodes in turn, and say whether Linux agreed.

    Linux leaves out the nodes that a container forbids, and takes pages from others when one is full.
    """
    if not nodes or platform.machine() not in _MBIND:
        return False
    mask = (ctypes.c_uint64 * (max(nodes) // 64 + 1))()
    for node in nodes:
        mask[node // 64] |= 1 << node % 64
    bits = 64 * len(mask) + 1  # the call reads one fewer than it is told
    arguments = reserved.ctypes.data, reserved.nbytes, _MPOL_INTERLEAVE, ctypes.addressof(mask), bits, 0
    return not ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_MBIND[platform.machine()], *arguments)))
