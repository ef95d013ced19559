from pathlib import Path

import pytest
from fake_sysfs import cpu_files, write_tree

from tritspec import LLM
from tritspec.backends.codegen import arena
from tritspec.backends.codegen.numa import interleave, nodes_to_share

NODES = "sys/devices/system/node"
MAPS = "proc/self/numa_maps"
# Two sockets of four cores with SMT, and a memory expander that has no cores.
SERVER = cpu_files([f"{core},{core + 8}" for core in range(8)] * 2) | {
    f"{NODES}/has_memory": "0-2\n",
    f"{NODES}/node0/cpulist": "0-3,8-11\n",
    f"{NODES}/node1/cpulist": "4-7,12-15\n",
    f"{NODES}/node2/cpulist": "\n",
    MAPS: "400000 default file=/usr/bin/python3\n7f0000 interleave:0-1 anon=512\n",
}


@pytest.mark.parametrize(
    ("threads", "mask", "changes", "expected"),
    [
        (8, range(16), {}, {0, 1}),
        (5, range(16), {}, {0, 1}),
        (4, range(16), {}, set()),
        (4, [2, 3, 4, 5], {}, {0, 1}),
        (8, [0, 1, 2, 3, 8, 9, 10, 11], {}, set()),
        (8, range(16), {MAPS: "400000 bind:0 file=/usr/bin/python3\n"}, set()),
        (8, range(16), {MAPS: "400000 local file=/usr/bin/python3\n"}, set()),
        (8, range(16), {MAPS: ""}, set()),
        (8, range(16), {f"{NODES}/has_memory": "0\n"}, set()),
        (8, range(16), {f"{NODES}/has_memory": "0,2\n"}, set()),
    ],
)
def test_pages_are_spread_only_for_threads_that_span_nodes(tmp_path, threads, mask, changes, expected):
    write_tree(tmp_path, SERVER | changes)
    assert nodes_to_share(threads, set(mask), tmp_path) == expected


def test_a_system_that_lists_no_nodes_is_left_alone(tmp_path):
    assert nodes_to_share(64, set(range(64)), tmp_path) == set()


def interleaved_mappings():
    maps = Path("/", MAPS)
    return maps.read_text().count(" interleave:0 ") if maps.exists() else 0


def test_linux_interleaves_a_models_memory_wherever_it_allows_that(tiny, monkeypatch):
    """A container may forbid the call, and then the model must load all the same."""
    is_allowed = interleave(arena.reserve(1 << 22), {0})
    before = interleaved_mappings()
    monkeypatch.setattr(arena, "nodes_to_share", lambda threads, cpus: {0})
    with LLM(tiny, threads=2):
        assert (interleaved_mappings() > before) == is_allowed


def test_a_node_that_does_not_exist_is_refused_and_harms_nothing():
    memory = arena.reserve(1 << 22)
    assert not interleave(memory, {1000})
    memory[:] = 1
    assert memory.all()
