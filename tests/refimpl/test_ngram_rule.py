"""The reference rule, on cases worked by hand from spec/ngram.md."""

import pytest

from tritspec.refimpl import ngram
from tritspec.refimpl.ngram import CONTEXT, DYNAMIC, MAX_COUNT, STATIC, Drafted

HISTORY = [1, 2, 3, 4]
LINES = [  # cache, order, least total, least percentage
    (CONTEXT, 4, 1, 50),
    (CONTEXT, 3, 1, 50),
    (CONTEXT, 2, 2, 50),
    (CONTEXT, 1, 2, 66),
    (DYNAMIC, 4, 2, 66),
    (DYNAMIC, 3, 2, 66),
    (DYNAMIC, 2, 3, 66),
    (DYNAMIC, 1, 4, 75),
    (STATIC, 2, 2, 50),
]


def next_token(*entries):
    caches = [{}, {}, {}]
    for cache, order, followers in entries:
        caches[cache][tuple(HISTORY[-order:])] = followers
    return ngram.next_token(caches, HISTORY)


@pytest.mark.parametrize(("cache", "order", "total", "share"), LINES)
def test_each_threshold_is_met_exactly(cache, order, total, share):
    assert next_token((cache, order, {7: total})) == Drafted(7, cache, order, total, total)
    assert next_token((cache, order, {7: total - 1} if total > 1 else {})) is None
    assert next_token((cache, order, {7: share, 8: 99 - share, 9: 1})) == Drafted(7, cache, order, share, 100)
    assert next_token((cache, order, {7: share - 1, 8: 99 - share, 9: 2})) is None


@pytest.mark.parametrize("first", range(len(LINES)))
def test_lines_are_tried_from_the_top(first):
    drafted = next_token(*((cache, order, {7: 9}) for cache, order, _, _ in LINES[first:]))
    assert (drafted.cache, drafted.order) == LINES[first][:2]


def test_the_static_cache_breaks_a_tie_and_vetoes_a_majority():
    assert next_token((CONTEXT, 4, {8: 1, 7: 1})).token == 7
    assert next_token((CONTEXT, 4, {8: 1, 7: 1}), (STATIC, 2, {8: 1})).token == 8
    assert next_token((CONTEXT, 4, {7: 99, 8: 1}), (STATIC, 2, {8: 1})) is None
    assert next_token((CONTEXT, 4, {7: 100, 8: 1}), (STATIC, 2, {8: 1})).token == 7


def test_one_token_of_history_drafts_nothing():
    caches = [{(4,): {7: 9}}, {}, {}]
    assert ngram.draft(caches, [4], limit=3) == []
    assert ngram.draft(caches, [3, 4], limit=3) == [Drafted(7, CONTEXT, 1, 9, 9)]


def test_counts_and_totals_saturate():
    cache = {(4,): {7: MAX_COUNT - 1}}
    ngram.merge(cache, {(4,): {7: 5, 8: 5}})
    assert cache == {(4,): {7: MAX_COUNT, 8: 5}}
    assert ngram.next_token([cache, {}, {}], HISTORY) == Drafted(7, CONTEXT, 1, MAX_COUNT, MAX_COUNT)


def test_a_replay_counts_drafts_past_the_end_of_the_text():
    assert ngram.replay([{}, {}, {}], [], [5, 5, 5, 5], limit=8) == (8, 1)
