"""Trees, the planner, lookup and AdaPLD, on inputs small enough to check by brute force."""

import itertools
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tritspec.refimpl import adapld
from tritspec.refimpl.acceptance import Guess, chances, learn
from tritspec.refimpl.costs import StepCosts
from tritspec.refimpl.lookup import align, best_alignment
from tritspec.refimpl.planner import Candidate, best_first, choose
from tritspec.refimpl.tree import accepted_path, merge

paths = st.lists(st.integers(0, 2), max_size=4).map(tuple)


@given(st.lists(paths, max_size=6), st.lists(st.integers(0, 2), min_size=5, max_size=5))
def test_a_tree_holds_each_beginning_once_and_accepts_the_longest_true_one(drafts, truth):
    tree = merge(9, drafts)
    beginnings = {draft[:size] for draft in [(), *drafts] for size in range(len(draft) + 1)}
    assert sorted(tree.paths) == sorted(beginnings)
    for node in range(1, len(tree.paths)):
        assert tree.parents[node] < node
        assert tree.paths[node] == (*tree.paths[tree.parents[node]], tree.tokens[node])
    if drafts:
        assert tree.paths[len(drafts[0])] == drafts[0]

    walk = accepted_path(tree, lambda node: truth[len(tree.paths[node])])
    assert tree.paths[walk[-1]] == max(
        (path for path in beginnings if list(path) == truth[: len(path)]), key=len
    )


@given(st.integers(0, 999))
def test_the_planner_finds_the_best_of_all_trees(seed):
    rng = random.Random(seed)
    table = {path: {0: (p := rng.random()), 1: (1 - p) * rng.random()} for path in [(), (0,), (1,)]}
    chance = {(a,): p for a, p in table[()].items()}
    chance |= {(a, b): chance[(a,)] * q for a in (0, 1) for b, q in table[(a,)].items()}
    slope = rng.random() / 2

    def seconds(size):
        return 1 + slope * size

    subsets = (set(nodes) for size in range(7) for nodes in itertools.combinations(chance, size))
    trees = [nodes for nodes in subsets if all(len(path) == 1 or path[:1] in nodes for path in nodes)]
    best = max((1 + sum(map(chance.get, nodes))) / seconds(len(nodes)) for nodes in trees)
    _, rate = choose(best_first([0], lambda _, path: table.get(path, {})), 1, seconds, limit=9)
    assert rate == pytest.approx(best)


def test_the_planner_climbs_a_stair_and_respects_its_limit():
    nodes = [Candidate(0.4, 0, (token,)) for token in range(8)]
    stairs = [1, 1.5, 1.5, 1.5, *[3] * 9].__getitem__
    assert [len(choose(nodes, 1, stairs, limit)[0]) for limit in (8, 2, 1, 0)] == [3, 2, 0, 0]


def test_chances_come_to_match_how_often_guesses_are_right():
    rng, weights, guesses, estimates = random.Random(0), {}, [Guess(1, "good"), Guess(2, "poor")], []
    for _ in range(6000):
        learn(guesses, rng.choices([1, 2, 3], [0.7, 0.1, 0.2])[0], weights)
        estimates.append(list(chances(guesses, weights).values()))
    assert np.mean(estimates[1000:], axis=0) == pytest.approx([0.7, 0.1], abs=0.02)


def test_costs_follow_a_machine_that_slows_down_and_shrug_off_one_stall():
    costs = StepCosts()
    for slowdown in 1, 1.7:
        for rows in [1, 2, 4, 1, 8] * 40:
            costs.observe(rows, slowdown * max(0.04, 0.012 * rows))
        assert [costs.seconds(1), costs.seconds(8)] == pytest.approx(
            [0.04 * slowdown, 0.096 * slowdown], rel=0.08
        )
    before = costs.seconds(4)
    costs.observe(4, 100.0)
    assert costs.seconds(4) < 1.15 * before


@given(st.lists(st.integers(0, 2), min_size=1, max_size=9), st.lists(st.integers(0, 2), max_size=6))
def test_alignment_scores_are_those_of_each_diagonal(text, output):
    scores = np.zeros(len(text), np.float32)
    for token in output:
        scores = align(scores, np.int32(text), token)
    for j in range(len(text)):
        expected = 0.0
        for back in range(min(j, len(output)), 0, -1):
            expected = expected * 0.9 + 1 if text[j - back] == output[-back] else expected / 4
        assert scores[j] == pytest.approx(expected)
    assert scores[best_alignment(scores, cursor=3)] == scores.max()


class Memory:
    """Tokens 10 apart mean nearly the same, and a state is an angle."""

    def __init__(self, tokens, angles):
        self.tokens, self.angles = np.int32(tokens), np.float32(angles)

    def token_cosines(self, token):
        return np.where(self.tokens[:-1] % 10 == token % 10, 0.8, 0.0)

    def state_cosines(self, positions, other):
        return np.cos(self.angles[positions] - self.angles[other])

    def top(self, position):
        return [int(self.tokens[position + 1]), 4, 9]


@pytest.mark.parametrize(("now", "anchor", "copy"), [(0.1, 1, (2, 3, 1)), (0.9, 4, (4, 5, 1))])
def test_states_choose_between_lexical_anchors(now, anchor, copy):
    found = adapld.draft(
        Memory([0, 1, 2, 3, 1, 4, 5, 1], [0, 0, 0, 1, 0, 0, now]), adapld.Settings(copy_length=3)
    )
    assert (found.anchor.position, found.anchor.lexical, found.copy) == (anchor, True, copy)


def test_a_semantic_anchor_gives_branches_but_no_copy():
    memory = Memory([0, 1, 2, 4, 5, 11], [0, 0, 0, 0, 0])
    found = adapld.draft(memory, adapld.Settings(threshold=0.7, branches=2))
    assert (found.anchor.position, found.anchor.lexical, found.copy, found.branches) == (1, False, (), [2, 4])
    assert [found.successor(branch) for branch in (4, 9)] == [5, None]
    assert adapld.draft(memory, adapld.Settings(threshold=0.9)) is None


def test_a_successor_needs_a_confident_anchor():
    memory = Memory([0, 1, 2, 4, 5, 1], [0, 0, 1.2, 0, 0])
    assert [adapld.draft(memory, adapld.Settings(confident=c)).successor(4) for c in (0.3, 0.4)] == [5, None]
