import numpy as np
import pytest

from tritspec import Error
from tritspec.refimpl.attention import View
from tritspec.refimpl.kv import KVCache, Ledger, Row, chain
from tritspec.tools.conform.compare import assert_same_bits

# Rows 0 and 2 are roots. Row 0 has the children 1 and 3, and row 3 has the child 4.
TREE = [Row(0, parent=parent) for parent in (-1, 0, -1, 0, 3)]


@pytest.fixture
def ledger():
    """Two committed positions, in a context of 8."""
    ledger = Ledger(context=8)
    ledger.place(chain([1, 2]))
    ledger.commit(0, [0, 1])
    return ledger


def test_a_chain_needs_no_branches_and_no_moves(ledger):
    assert ledger.place(chain([1, 2, 3])) == [(0, slot, slot, View(slot + 1)) for slot in (2, 3, 4)]
    assert ledger.commit(0, [0, 1, 2]) == []
    assert ledger.length(0) == 5


@pytest.mark.parametrize("first_step", [5, 2])
def test_a_trees_rows_see_their_ancestors_however_it_is_cut_into_steps(ledger, first_step):
    places = ledger.place(TREE[:first_step]) + ledger.place(TREE[first_step:])
    assert [(place.slot, place.position, place.view.slots()) for place in places] == [
        (2, 2, [0, 1, 2]),
        (3, 3, [0, 1, 2, 3]),
        (4, 2, [0, 1, 4]),
        (5, 3, [0, 1, 2, 5]),
        (6, 4, [0, 1, 2, 5, 6]),
    ]
    assert (ledger.length(0), ledger.used(0)) == (2, 7)


def test_parents_are_counted_within_a_sequence(ledger):
    places = ledger.place([Row(0, 1), Row(0, 0), Row(0, 1, parent=0), Row(0, 0, parent=0)])
    assert [(place.sequence, place.slot) for place in places] == [(1, 0), (0, 2), (1, 1), (0, 3)]
    ledger.rollback(1)
    assert (ledger.used(0), ledger.used(1)) == (4, 0)


def test_visible_reaches_later_rows_and_leaves_the_position(ledger):
    places = ledger.place([row._replace(visible=4) for row in chain([1, 2])])
    assert [(place.position, place.view) for place in places] == [(2, View(4)), (3, View(4))]


@pytest.mark.parametrize(("path", "moves"), [([], []), ([2], [(4, 2)]), ([0, 3, 4], [(5, 3), (6, 4)])])
def test_commit_keeps_one_path(ledger, path, moves):
    ledger.place(TREE)
    assert ledger.commit(0, path) == moves
    assert ledger.length(0) == ledger.used(0) == 2 + len(path)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (chain([0] * 7), "the context of 8 tokens is full"),
        ([Row(0, parent=0)], "parent is 0, but only 0 rows"),
        ([Row(0), Row(0, parent=-2)], "parent is -2, but only 1 rows"),
        ([Row(0), Row(0, sequence=1, parent=0)], "parent is 0, but only 0 rows"),
        ([Row(0, visible=4)], "cannot see 4 slots: its sequence has 3"),
        ([Row(0, visible=-1)], "cannot see -1 slots"),
    ],
)
def test_bad_rows_are_refused(ledger, rows, message):
    with pytest.raises(Error, match=message):
        ledger.place(rows)
    ledger.rollback(0)
    assert ledger.place(chain([0] * 6))[-1].slot == 7


@pytest.mark.parametrize("path", [[1], [0, 2], [0, 4], [0, 0], [5], [-5]])
def test_a_bad_path_changes_nothing(ledger, path):
    ledger.place(TREE)
    with pytest.raises(Error, match="not a path"):
        ledger.commit(0, path)
    assert (ledger.length(0), ledger.used(0)) == (2, 7)


@pytest.mark.parametrize("length", [-1, 3])
def test_truncate_cannot_keep_pending_rows(ledger, length):
    ledger.place(TREE)
    with pytest.raises(Error, match=f"cannot keep {length} positions of a sequence that has 2"):
        ledger.truncate(0, length)


def test_the_cache_moves_and_drops_slots_in_every_layer():
    cache = KVCache(context=8)

    def stored():
        return [[part.ravel().tolist() for part in cache.read(0, layer)] for layer in (0, 1)]

    for place in cache.place(TREE):
        for layer in 0, 1:
            cache.write(0, layer, np.float32([10 * layer + place.slot]), np.float32([-place.slot]))
    cache.commit(0, [0, 3, 4])
    assert stored() == [[[0, 3, 4], [0, -3, -4]], [[10, 13, 14], [0, -3, -4]]]
    cache.truncate(0, 2)
    assert stored() == [[[0, 3], [0, -3]], [[10, 13], [0, -3]]]


def test_the_cache_stores_clamped_float16():
    cache = KVCache(context=1)
    cache.write(0, 0, np.float32([2049, 1e9]), np.float32([-np.inf, 1e-9]))
    assert_same_bits(np.concatenate(cache.read(0, 0)), np.float16([[2048, 65504], [-65504, 0]]))


@pytest.mark.parametrize(
    ("positions", "message"),
    [([2], "cannot rewrite position 2 of 2"), ([-1], "cannot rewrite"), ([1, 1], "the same position")],
)
def test_only_a_committed_position_is_rewritten_and_only_once(ledger, positions, message):
    with pytest.raises(Error, match=message):
        ledger.place([Row(0, rewrites=position) for position in positions])
