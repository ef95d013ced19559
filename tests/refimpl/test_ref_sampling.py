import numpy as np
import pytest

from tritspec.refimpl.sampling import candidates, penalize, random_word, sample, token_weights, top_k

LAST_WORD = 2**64 - 1
SHARES = np.log(np.float32([0.05, 0.4, 0.15, 0.3, 0.1]))  # ranked: 1, 3, 2, 4, 0


def test_top_k_ranks_ties_by_id_and_nan_as_minus_infinity():
    logits = np.float32([[np.nan, -np.inf, -0.0, 0.0, np.inf, np.nan], [1] * 6])
    assert top_k(logits, 9).tolist() == [[4, 2, 3, 0, 1, 5], [0, 1, 2, 3, 4, 5]]
    assert top_k(logits, 2).tolist() == [[4, 2], [0, 1]]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [8, -8, 8, -8, 8]),
        ({"repetition": 2}, [4, -16, 4, -16, 8]),
        ({"presence": 1.5}, [8, -8, 6.5, -9.5, 8]),
        ({"frequency": 0.5}, [8, -8, 6.5, -8.5, 8]),
        ({"frequency": -1}, [8, -8, 11, -7, 8]),
        ({"bias": {0: -np.inf, 4: 0.25}}, [-np.inf, -8, 8, -8, 8.25]),
        # The bias makes token 2 negative, so the repetition penalty multiplies it.
        ({"bias": {2: -10}, "repetition": 2, "presence": 1, "frequency": 1}, [4, -16, -8, -18, 8]),
    ],
)
def test_penalties(settings, expected):
    logits = np.float32([8, -8, 8, -8, 8])
    assert penalize(logits, prompt=[0, 1, 1, 2], output=[2, 3, 2, 2], **settings).tolist() == expected
    assert logits.tolist() == [8, -8, 8, -8, 8]


def test_penalties_need_no_history():
    assert penalize(np.float32([1, -1]), [], [], repetition=2, presence=1).tolist() == [1, -1]


@pytest.mark.parametrize("temperature", [0.3, 1, 5])
def test_weights_are_within_5e_6_of_the_softmax_or_one_unit(temperature):
    logits = 4 * np.random.default_rng(0).standard_normal(1000, np.float32)
    expected = np.exp((logits.astype(np.float64) - logits.max()) / temperature) * 2**38
    np.testing.assert_allclose(token_weights(logits, temperature), expected, rtol=5e-6, atol=1)


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({}, [0, 1, 2, 3, 4]),
        ({"top_k": 1}, [1]),
        ({"top_k": 3}, [1, 2, 3]),
        ({"top_k": 99}, [0, 1, 2, 3, 4]),
        ({"top_p": 0}, [1]),
        ({"top_p": 0.69}, [1, 3]),
        ({"top_p": 0.71}, [1, 2, 3]),
        ({"min_p": 0.24}, [1, 2, 3, 4]),
        ({"min_p": 0.26}, [1, 2, 3]),
        ({"min_p": 1}, [1]),
        ({"top_k": 2, "top_p": 0.55}, [1]),  # 0.4 is 57% of what top-k leaves
        ({"top_p": 0.55, "min_p": 0.5}, [1, 3]),  # but min-p comes too late to change the shares
    ],
)
def test_filters(filters, expected):
    assert candidates(SHARES, **filters).tolist() == expected


@pytest.mark.parametrize(
    ("filters", "expected"),
    [({"top_k": 3}, [1, 2, 4]), ({"top_p": 0.5}, [1, 2]), ({"min_p": 1}, [1, 2, 4, 5])],
)
def test_filters_at_their_exact_limits_keep_the_lowest_ids(filters, expected):
    assert candidates(np.float32([-np.inf, 7, 7, -np.inf, 7, 7]), **filters).tolist() == expected


def test_each_round_of_random_word_is_splitmix64():
    """From the state 0, SplitMix64 gives `first`. Taking that off lets a known state reach the last round."""
    first, gamma = 0xE220A8397B1DCDAF, 0x9E3779B97F4A7C15
    words = [random_word(0, -first % 2**64, (1234567 + i * gamma - first) % 2**64) for i in range(3)]
    assert words == [6457827717110365317, 3203168211198807973, 9817491932198370423]


def test_random_word_gives_the_specs_example_and_tells_its_arguments_apart():
    assert random_word(seed=1, stream=2, position=3) == 0x6AE515C1C0AC7E37
    assert len({random_word(*numbers) for numbers in np.ndindex(8, 8, 8)}) == 512


@pytest.mark.parametrize("temperature", [0, 1e-50])  # both are 0 in float32
def test_greedy_takes_the_lowest_of_the_best_ids(temperature):
    assert sample(np.float32([-np.inf, 2, 1, 2]), LAST_WORD, temperature) == 1


def test_words_divide_exactly_among_equal_tokens_and_skip_minus_infinity():
    logits = np.float32([-np.inf, 0, -np.inf, 0, -np.inf])
    assert [sample(logits, word, 1) for word in (0, 2**63 - 1, 2**63, LAST_WORD)] == [1, 1, 3, 3]


@pytest.mark.parametrize("temperature", [1e-6, 1e-45])
def test_a_tiny_temperature_leaves_only_the_best(temperature):
    with np.errstate(over="ignore"):
        assert {sample(SHARES, word, temperature) for word in (0, 2**63, LAST_WORD)} == {1}


def test_a_huge_temperature_is_uniform_over_what_the_filters_pass_at_temperature_1():
    words = [2**63 - 1, 2**63, LAST_WORD]
    assert [sample(SHARES, word, 3e38, top_p=0.69) for word in words] == [1, 3, 3]
    assert [sample(np.float32([-50, 50, -np.inf]), word, 3e38) for word in words] == [0, 1, 1]


@pytest.mark.parametrize(("temperature", "k", "limit"), [(0.7, 0, 18.47), (2, 3, 13.82)])
def test_draws_pass_a_chi_square_test_against_the_softmax(temperature, k, limit):
    """Each limit is the 99.9th percentile, for 4 and for 2 degrees of freedom."""
    draws = [sample(SHARES, random_word(7, 0, position), temperature, k) for position in range(3000)]
    kept = np.argsort(-SHARES)[: k or None]
    counts = np.bincount(draws, minlength=5)[kept]

    def chi_square(temperature):
        weights = np.exp(SHARES[kept].astype(np.float64) / temperature)
        expected = 3000 * weights / weights.sum()
        return ((counts - expected) ** 2 / expected).sum()

    assert counts.sum() == 3000
    assert chi_square(temperature) < limit < chi_square(1)
