import numpy as np
import pytest

from tritspec.refimpl.arithmetic import exp, sum_in_order, to_half
from tritspec.refimpl.attention import View, attention
from tritspec.tools.conform.compare import assert_same_bits

VIEWS = [View(1), View(40), View(20, (23, 31, 39)), View(0, (5,))]


def random_case(heads=4, kv_heads=2, head_dim=6):
    rng = np.random.default_rng(0)
    keys, values = rng.standard_normal((2, 40, kv_heads, head_dim)).astype(np.float16)
    return rng.standard_normal((len(VIEWS), heads * head_dim), np.float32), keys, values


def head_by_head(one_head, queries, keys, values):
    """Apply `one_head(query, keys, values)` to float32 copies of what each row and head sees."""
    _, kv_heads, head_dim = keys.shape
    results = []
    for row, view in zip(queries.reshape(len(VIEWS), -1, head_dim), VIEWS, strict=True):
        for head, query in enumerate(row):
            seen = view.slots(), head // (len(row) // kv_heads)
            results.append(one_head(query, keys[seen].astype(np.float32), values[seen].astype(np.float32)))
    return np.reshape(results, queries.shape)


@pytest.mark.parametrize("shape", [(1, 1, 2), (4, 4, 16), (6, 2, 64), (3, 1, 80)])
def test_attention_is_within_two_float16_roundings_of_the_softmax(shape):
    def textbook(query, keys, values):
        weights = np.exp(keys @ query.astype(np.float64) / len(query) ** 0.5)
        return weights @ values / weights.sum()

    case = random_case(*shape)
    assert np.abs(attention(*case, VIEWS) - head_by_head(textbook, *case)).max() <= 2 * 2**-11


@pytest.mark.parametrize("head_dim", [6, 80])
def test_attention_has_the_specs_order(head_dim):
    def by_the_spec(query, keys, values):
        scale = 1 / np.sqrt(np.float32(head_dim))
        scores = np.float32([sum_in_order(to_half(query) * key) * scale for key in keys])
        weights = to_half(exp(scores - scores.max())).astype(np.float32)
        return [sum_in_order(weights * column) / sum_in_order(weights) for column in values.T]

    case = random_case(head_dim=head_dim)
    assert_same_bits(attention(*case, VIEWS), head_by_head(by_the_spec, *case))


def test_values_are_summed_in_the_views_order():
    """With equal weights, 2^-10 is lost if it meets 2^15 before -2^15 does."""
    values = np.float16([2**15, 2**-10, -(2**15), 2**-10]).reshape(4, 1, 1)
    y = attention(np.ones((2, 1), np.float32), np.zeros_like(values), values, [View(3), View(1, (2, 3))])
    assert_same_bits(y, np.float32([[0], [2**-10]]) / 3)


def test_scores_are_summed_in_dimension_order():
    """The first key's products are 2^26, 1, 1 and -2^26, so its score is the second key's 0."""
    keys = np.float16([[[2**13, 1, 1, -(2**13)]], [[0, 0, 0, 0]]])
    values = np.float16([[[1] * 4], [[0] * 4]])
    assert attention(np.float32([[2**13, 1, 1, 2**13]]), keys, values, [View(2)]).tolist() == [[0.5] * 4]


def test_a_branch_gets_the_bits_of_plain_text_whatever_its_siblings_hold():
    queries, keys, values = random_case()
    slots = VIEWS[2].slots()
    plain = attention(queries[:1], keys[slots], values[slots], [View(len(slots))])
    keys[20:23] = values[20:23] = np.nan
    assert_same_bits(attention(queries[:1], keys, values, [VIEWS[2]]), plain)


def test_a_nan_spoils_a_head_from_a_key_and_a_dimension_from_a_value():
    queries, keys, values = random_case(heads=2, kv_heads=2, head_dim=2)
    keys[3, 0, 0] = values[3, 1, 1] = np.nan
    assert np.isnan(attention(queries[:1], keys, values, [View(9)])).tolist() == [[True, True, False, True]]


def test_an_infinite_query_is_clamped_and_picks_one_value():
    keys, values = np.float16([[[65504]], [[-65504]]]), np.float16([[[3]], [[5]]])
    assert attention(np.float32([[np.inf], [-np.inf]]), keys, values, [View(2)] * 2).tolist() == [[3], [5]]


@pytest.mark.parametrize("window", [1, 2, 5, 40, 99])
def test_a_window_keeps_the_last_places_of_each_view_and_a_scale_replaces_the_usual_one(window):
    def textbook(query, keys, values):
        weights = np.exp(keys[-window:] @ query.astype(np.float64) * 0.3)
        return weights @ values[-window:] / weights.sum()

    case = random_case()
    got = attention(*case, VIEWS, window=window, scale=0.3)
    assert np.abs(got - head_by_head(textbook, *case)).max() <= 2 * 2**-11
