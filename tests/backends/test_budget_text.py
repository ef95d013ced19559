import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tritspec import Error
from tritspec.backends.budget import budget_bytes, budget_text

SIZES = {
    "600MB": 600_000_000,
    " 600 mb\n": 600_000_000,
    "600M": 600_000_000,
    "1.5GiB": 3 << 29,
    ".5Gi": 1 << 29,
    "4.35GB": 4_350_000_000,
    "2kB": 2000,
    "1TB": 10**12,
    "4096": 4096,
    "4096B": 4096,
    4096: 4096,
    np.int64(7): 7,
}


@pytest.mark.parametrize("given", SIZES)
def test_sizes_are_read(given):
    assert budget_bytes(given) == SIZES[given]


@pytest.mark.parametrize("given", ["", "MB", "-1GB", "1,5GB", "5iB", "50%", "9" * 5000, "٣GB", -1, 0.5, True])
def test_anything_else_is_refused(given):
    with pytest.raises(Error, match="such as 600MB"):
        budget_bytes(given)


@given(st.integers(0, 10**12))
def test_a_size_that_is_named_is_enough_and_little_more(size):
    assert size <= budget_bytes(budget_text(size)) < size * 1.1 + 1000
